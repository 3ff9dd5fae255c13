"""Other libraries, unmodified, on the device. Each is imported here after smalt.torch."""

import importlib
import sys
from types import ModuleType

import pytest
import torch
from torch.testing import assert_close

import smalt.torch
from programs import fit_with_lightning, lora_trainer, losses_of, tiny_gpt2
from smalt.torch import _adapters
from support import is_emulated, run_python


@pytest.fixture
def place(device):
    """The device, as the current one: that is the one that libraries take."""
    if is_emulated(device):
        pytest.skip("whole programs take the emulator too long")
    with torch.smalt.device(device):
        yield torch.device(device)
    if "accelerate" in sys.modules:
        sys.modules["accelerate"].state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("options", "dtype", "tolerance"),
    [
        ({}, torch.float32, 1e-4),
        ({"bf16": True, "gradient_checkpointing": True}, torch.bfloat16, 3e-2),
        pytest.param({"fp16": True}, torch.float16, 1e-2, marks=pytest.mark.slow),
    ],
    ids=["float32", "bfloat16", "float16"],
)
def test_trainer_fine_tunes_with_lora_as_on_the_cpu(options, dtype, tolerance, place, tmp_path):
    with smalt.profile() as report:
        expected = losses_of(lora_trainer(tmp_path, use_cpu=True))
    assert not report.kernels
    trainer, seen = lora_trainer(tmp_path, **options), set()
    head = trainer.model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, scores: seen.add((scores.device, scores.dtype)))
    assert_close(losses_of(trainer), expected, rtol=tolerance, atol=0)
    assert trainer.evaluate()["eval_loss"] < expected[0] * 0.95
    assert seen == {(place, dtype)}


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler", "place")
def test_a_trainer_compiles(tmp_path):
    expected = losses_of(lora_trainer(tmp_path, use_cpu=True))
    with smalt.profile() as report:
        found = losses_of(lora_trainer(tmp_path, torch_compile=True))
    assert_close(found, expected, rtol=1e-4, atol=0)
    assert any(kernel.name.startswith("Fused") for kernel in report.kernels)


def test_a_resumed_trainer_repeats_its_dropout(place, tmp_path):
    whole = losses_of(lora_trainer(tmp_path, dropout=0.3))
    resumed = lora_trainer(tmp_path, dropout=0.3)
    assert_close(losses_of(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)


def test_peft_loads_an_adapter_to_where_the_model_is(place, tmp_path):
    import peft

    config = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True)
    saved, tokens = peft.get_peft_model(tiny_gpt2(), config), torch.arange(8)[None]
    saved.save_pretrained(tmp_path)
    for where in ("cpu", place):
        model = peft.PeftModel.from_pretrained(tiny_gpt2().to(where), tmp_path).merge_and_unload()
        scores = model(tokens.to(where)).logits
        assert_close(scores.cpu(), saved(tokens).logits, rtol=1e-4, atol=1e-4)


def test_accelerate_trains_and_restores_its_state(place, tmp_path):
    accelerate = pytest.importorskip("accelerate", "1.16")  # Earlier ones list their devices.
    accelerator, layer = accelerate.Accelerator(mixed_precision="fp16"), torch.nn.Linear(4, 1)
    batches = torch.utils.data.DataLoader(torch.randn(8, 4) / 100, batch_size=4)
    before = layer.weight.detach().clone()
    layer, optimizer, batches = accelerator.prepare(
        layer, torch.optim.SGD(layer.parameters(), 1.0), batches
    )
    accelerator.save_state(tmp_path)
    draw = torch.rand(3, device=place)
    for x in batches:
        optimizer.zero_grad()
        accelerator.backward(layer(x).mean() / 4)
        optimizer.step()
    assert x.device == layer.weight.device == place
    moved = before - batches.dataset.mean(0) / 2
    assert_close(layer.weight.cpu(), moved, rtol=0, atol=1e-5)
    accelerator.load_state(tmp_path)
    assert_close([layer.weight.cpu(), torch.rand(3, device=place)], [before, draw])


@pytest.mark.parametrize("kind", ["named", "auto", "offloaded"])
def test_a_device_map_loads_a_model_that_generates(kind, place, tmp_path):
    saved, prompt = tiny_gpt2().eval(), torch.tensor([[1, 2, 3]])
    saved.save_pretrained(tmp_path)
    ours = dict.fromkeys(("transformer.wte", "transformer.wpe", "lm_head"), place.index)
    spread = ours | {"transformer.h": "disk", "transformer.ln_f": "cpu", "transformer.drop": "cpu"}
    auto = {"device_map": "auto", "max_memory": {place.index: "1MB", "cpu": "1MB"}}
    options = {"named": {"device_map": str(place)}, "auto": auto}.get(
        kind, {"device_map": spread, "offload_folder": tmp_path / "offloaded"}
    )
    model = type(saved).from_pretrained(tmp_path, **options)
    assert model.device == place
    tokens = model.generate(prompt.to(place), max_new_tokens=5, min_new_tokens=5)
    assert_close(tokens.cpu(), saved.generate(prompt, max_new_tokens=5, min_new_tokens=5))


@pytest.mark.slow
def test_a_pipeline_stays_with_its_model(place):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: i for i, word in enumerate("abcdefghijklmnop")})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))

    def complete(model, **options):
        pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, **options)
        return model.device, pipeline("c", max_new_tokens=4, do_sample=False)

    expected = place, complete(tiny_gpt2(), device="cpu")[1]
    assert complete(tiny_gpt2().to(place)) == complete(tiny_gpt2(), device=place.index) == expected


def test_whisper_transcribes_and_trains_without_a_fallback(place):
    import transformers

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        vocab_size=32,
        num_mel_bins=8,
        d_model=16,
        max_source_positions=10,
        decoder_start_token_id=1,
        suppress_tokens=[2],
        begin_suppress_tokens=[0],
        init_std=0.5,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    sound, labels = torch.randn(2, 8, 20), torch.randint(3, 32, (2, 5))

    def results(where):
        model.to(where).zero_grad()
        loss = model(sound.to(where), labels=labels.to(where)).loss
        loss.backward()
        tokens = [model.generate(sound.to(where), max_new_tokens=5, num_beams=n) for n in (1, 2)]
        return [x.cpu() for x in (loss, model.model.encoder.conv1.weight.grad, *tokens)]

    assert_close(results(place), results("cpu"), rtol=1e-3, atol=1e-3)


def test_safetensors_reads_to_the_device(device, tmp_path):
    import safetensors.torch

    values, file = torch.arange(6.0).view(2, 3), tmp_path / "file.safetensors"
    safetensors.torch.save_file({"a": values.to(device)}, file, {"note": "kept"})
    for where in (device, torch.device(device), "cpu"):
        assert_close(safetensors.torch.load_file(file, str(where)), {"a": values.to(where)})
        with safetensors.safe_open(file, "pt", device=where) as opened:
            assert isinstance(opened, safetensors.safe_open)
            assert (opened.keys(), opened.metadata()) == (["a"], {"note": "kept"})
            assert opened.get_slice("a").get_shape() == [2, 3]
            assert_close(opened.get_slice("a")[:, 1:], values[:, 1:].to(where))
            with pytest.raises(safetensors.SafetensorError, match="does not contain"):
                opened.get_tensor("b")


@pytest.mark.filterwarnings("ignore:.*(many workers|not used|not empty|LeafSpec)")
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("32", torch.float32, 1e-5), ("bf16-mixed", torch.bfloat16, 3e-2)],
)
def test_a_lightning_module_trains_as_on_the_cpu(precision, dtype, tolerance, place, tmp_path):
    import pytorch_lightning as lightning

    with smalt.profile() as report:
        expected = fit_with_lightning(lightning, tmp_path, accelerator="cpu")
    assert not report.kernels
    module = fit_with_lightning(lightning, tmp_path, devices=[place.index], precision=precision)
    assert (module.scores.device, module.scores.dtype) == (place, dtype)
    assert module.losses == pytest.approx(expected.losses, rel=tolerance)
    assert module.losses[-1] < 0.95 * module.losses[0]
    with pytest.raises(ValueError, match=r"devices is 99, but the smalt devices are \[0"):
        lightning.Trainer(accelerator="smalt", devices=99)


def test_fabric_scales_float16(place):
    fabric = importlib.import_module("lightning_fabric").Fabric(
        accelerator="smalt", devices=f"{place.index},", precision="16-mixed"
    )
    layer = torch.nn.Linear(2, 1, bias=False)
    before = layer.weight.detach().clone()
    model, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters(), 1.0))
    fabric.backward(model(fabric.to_device(torch.ones(2))).sum() / 8)
    assert layer.weight.grad.tolist() == [[2.0**16 / 8] * 2]
    optimizer.step()
    assert_close(layer.weight.detach(), (before - 1 / 8).to(place))


def test_an_unknown_release_of_a_library_still_imports(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate.state", ModuleType("accelerate.state"))
    with pytest.warns(RuntimeWarning, match="this release of accelerate.state may not work"):
        _adapters._adapt("accelerate.state")


@pytest.mark.slow
def test_libraries_that_were_imported_first_are_adapted(tmp_path):
    script = """if True:
        import sys, pytorch_lightning, torch, torchvision
        from safetensors import safe_open
        from safetensors.torch import save_file
        from transformers import Trainer, TrainingArguments
        import smalt.torch
        save_file({"a": torch.ones(1, 4)}, file := sys.argv[1] + "/file")
        box = safe_open(file, "pt", "smalt").get_tensor("a")
        print(torchvision.ops.nms(box, box[:, 0], 0.5).device, TrainingArguments(bf16=True).device)
        print(pytorch_lightning.Trainer(logger=False).strategy.root_device)"""
    assert run_python("-c", script, tmp_path).stdout.split() == ["smalt:0"] * 3
