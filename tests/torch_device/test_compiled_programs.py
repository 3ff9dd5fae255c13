"""Whole programs under torch.compile on the device, against PyTorch's CPU in eager mode."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import smalt.tcnn as tcnn
import smalt.torch
from support import EXAMPLES, assert_matches, run_python, values

pytestmark = pytest.mark.usefixtures("fresh_compiler")
all_recorded = pytest.mark.filterwarnings("error:a compiled graph runs without")
slow = pytest.mark.slow
MODES = pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    batch = {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 1, 1])}
    return transformers.ResNetForImageClassification(config), batch


def vit():
    config = transformers.ViTConfig(**SIZES, intermediate_size=16, image_size=8, patch_size=4)
    batch = {"pixel_values": torch.randn(3, 3, 8, 8), "labels": torch.tensor([0, 1, 1])}
    return transformers.ViTForImageClassification(config), batch


def sentences():
    tokens, mask = torch.randint(50, [2, 6]), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens}


def gpt2():
    config = transformers.GPT2Config(**SIZES, vocab_size=50, n_positions=8, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.loss_type = (
        "ForCausalLM"  # Or else it logs a guess, which breaks the graph on any device.
    )
    return model, sentences()


def llama():
    config = transformers.LlamaConfig(
        **SIZES, vocab_size=50, intermediate_size=16, num_key_value_heads=1, initializer_range=0.3
    )
    return transformers.LlamaForCausalLM(config), sentences()


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(30, 4, mode=m) for m in ("sum", "mean", "max"))
        self.top = nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, items, offsets, clicks):
        scores = self.top(torch.cat([bag(items, offsets) for bag in self.bags], 1))[:, 0]
        return {"loss": nn.functional.binary_cross_entropy_with_logits(scores, clicks)}


def recommender():
    batch = {"items": torch.randint(30, [20]), "offsets": torch.tensor([0, 3, 3, 11])}
    return Recommender(), batch | {"clicks": torch.tensor([1.0, 0, 1, 0])}


def losses(model, batch, device, mode=None, autocast=False):
    model = copy.deepcopy(model).to(device)
    batch = {name: x.to(device) for name, x in batch.items()}
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    if mode:
        model.compile(fullgraph=True, mode=mode)
    for _ in range(4):
        optimizer.zero_grad()
        with torch.autocast(torch.device(device).type, torch.bfloat16, autocast):
            loss = model(**batch)["loss"]
        assert (loss.grad_fn.name() == "CompiledFunctionBackward") == bool(mode)
        loss.backward()
        optimizer.step()
        yield loss.item()


@all_recorded
@MODES
@pytest.mark.parametrize(
    "make", [recommender, *(pytest.param(make, marks=slow) for make in (resnet, vit, gpt2, llama))]
)
def test_a_model_compiles_whole_and_trains(make, mode, device):
    model, batch = make()
    expected = list(losses(model, batch, "cpu"))
    assert list(losses(model, batch, device, mode)) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < expected[0] * 0.999


@all_recorded
@pytest.mark.parametrize("make", [recommender, llama])
@slow
def test_autocast(make, device):
    model, batch = make()
    expected = list(losses(model, batch, "cpu"))
    found = list(losses(model, batch, device, "reduce-overhead", autocast=True))
    assert found == pytest.approx(expected, rel=2e-2)
    assert found != pytest.approx(expected, rel=1e-6)


@all_recorded
@slow
def test_generate_replays_with_each_new_static_cache(device, monkeypatch):
    model, prompts = llama()[0].eval(), torch.randint(3, 50, [3, 1, 4])
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    expected = [model.generate(prompt, **options) for prompt in prompts]
    monkeypatch.setattr("smalt.torch._adapters.transformers._is_gpu", lambda _: True)
    model.to(device)
    held = []
    for prompt, tokens in zip(prompts, expected, strict=True):
        found = model.generate(prompt.to(device), cache_implementation="static", **options)
        assert found.tolist() == tokens.tolist()
        held.append(torch.smalt.memory_allocated(device))
    assert hasattr(model, "_compiled_call")
    assert held[2] == held[1]


@all_recorded
@MODES
def test_a_tcnn_module(mode, device):
    grid = {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 6, "base_resolution": 3}
    network = {"n_neurons": 16, "n_hidden_layers": 1}
    with smalt.use_device("cpu"):
        theirs = tcnn.NetworkWithInputEncoding(2, 3, grid, network, dtype=torch.float32).cpu()
        theirs.params.data.normal_()
        ours = copy.deepcopy(theirs).to(device)
        compiled = torch.compile(lambda x: ours(x).sin(), fullgraph=True, mode=mode)

        def work(x):
            y = theirs(x).sin() if x.is_cpu else compiled(x)
            params = (theirs if x.is_cpu else ours).params
            return y, torch.autograd.grad(y.sum(), params, retain_graph=True)

        for level in 2, 2, 2, 1, 1, 1:
            ours.max_level = theirs.max_level = level
            theirs.params.data.mul_(0.9)
            ours.params.data.copy_(theirs.params)
            assert_matches(work, device, torch.rand(20, 2, requires_grad=True))


@pytest.fixture(scope="module")
def operators():
    convolve = smalt.load_kernel(EXAMPLES / "convolve.hpp", "Convolve").torch_operator(
        "test_compiled::convolve",
        smalt.load_kernel(EXAMPLES / "convolve.hpp", "ConvolveBackward"),
        shapes=lambda x, weights: {"y": (x.shape[0], x.shape[1] - 2)},
        Taps=3,
    )
    vincr = smalt.load_kernel(EXAMPLES / "vincr.hpp")

    @torch.library.custom_op("test_compiled::increment", mutates_args=["x"])
    def increment(x: torch.Tensor) -> None:
        vincr(x)

    return convolve, increment


@all_recorded
@MODES
def test_custom_operators(operators, mode, device):
    convolve, increment = operators

    def ours(x, weights, counts):
        increment(counts)
        return convolve(x, weights) * counts

    def theirs(x, weights, counts):
        return x.unfold(1, 3, 1) @ weights * counts.add_(1)

    compiled = torch.compile(ours, fullgraph=True, mode=mode)
    for _ in range(4):
        arguments = values(2, 6), values(3), torch.randn(4)
        assert_matches(lambda x, *r: (theirs if x.is_cpu else compiled)(x, *r), device, *arguments)


@pytest.mark.filterwarnings("ignore:a compiled graph runs without")
@MODES
def test_checkpointing_draws_the_same_dropout_again(mode, device):
    def block(x):
        return nn.functional.dropout(x @ x, 0.5).exp()

    compiled = torch.compile(
        lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True, mode=mode
    )
    masks = []
    for _ in range(4):
        ours, weights = (torch.rand(8, 8) / 4 + 0.01).to(device).requires_grad_(), torch.rand(8, 8)
        (y := compiled(ours)).backward(weights.to(device))
        masks.append((y != 1).cpu())
        theirs = ours.detach().cpu().requires_grad_()
        (2 * masks[-1] * (theirs @ theirs)).exp().backward(weights)
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)
    assert len(torch.stack(masks).unique(dim=0)) == 4


@pytest.mark.filterwarnings("ignore:a compiled graph runs without")
@MODES
def test_cond_follows_its_predicate(mode, device):
    def work(x, choice):
        return torch.cond(choice, lambda x: x @ x, lambda x: x.t() @ x, (x,))

    compiled = torch.compile(work, fullgraph=True, mode=mode)
    for choice in True, True, False, True:
        x = torch.randn(3, 3)
        ours, theirs = x.to(device).requires_grad_(), x.requires_grad_()
        compiled(ours, torch.tensor(choice).to(device)).sum().backward()
        (theirs @ theirs if choice else theirs.t() @ theirs).sum().backward()
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)


@pytest.mark.parametrize("trains", [False, True])
def test_equal_products_are_merged_but_equal_draws_are_not(trains, device):
    def work(x):
        draws = [torch.randn_like(x) for _ in range(2)]
        draws += [torch.empty_like(x).exponential_() for _ in range(2)]
        draws += [torch.empty_like(x).uniform_(2, 3) + 1, torch.empty_like(x).random_(1, 9)]
        return [x @ x @ draw for draw in draws]

    x, compiled = torch.randn(3, 3).to(device).requires_grad_(trains), torch.compile(work)
    compiled(x)
    torch.manual_seed(1)
    expected = work(x)
    torch.manual_seed(1)
    with torch.profiler.profile() as operators:
        found = compiled(x)
    torch.testing.assert_close(found, expected)
    assert [event.name for event in operators.events()].count("aten::mm") == 1 + 6


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_batch_norm_in_evaluation_is_fused(is_frozen, device):
    theirs = nn.Sequential(nn.BatchNorm2d(3), nn.SiLU())
    theirs(torch.randn(2, 3, 4, 4) * 3 + 1)
    theirs.eval().requires_grad_(not is_frozen)
    ours = torch.compile(copy.deepcopy(theirs).to(device), fullgraph=True)
    x = values(2, 3, 4, 4).detach().requires_grad_(not is_frozen)
    assert_matches(lambda x: (theirs if x.is_cpu else ours)(x), device, x)
    x = x.to(device)
    with smalt.profile() as report:
        ours(x)
    assert {kernel.variant for kernel in report.kernels} == {"fused"}


def test_a_recurrent_layer_within_a_compiled_step(device):
    def step(model, x):
        with torch.autograd.set_multithreading_enabled(False):
            model(x)[0].backward(x)
        return model.weight_hh_l0.grad

    model, x = nn.LSTM(4, 4), torch.randn(3, 2, 4)
    found = torch.compile(step)(copy.deepcopy(model).to(device), x.to(device))
    torch.testing.assert_close(found.cpu(), step(model, x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_reads_shared_heads_where_they_are(dynamic, device):
    def work(query, key, value):
        repeated = (x.repeat_interleave(3, 1) for x in (key, value))
        tiled = (x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2) for x in (key, value))
        return [nn.functional.scaled_dot_product_attention(query, *x) for x in (repeated, tiled)]

    shapes = (5, 6, 1, 16), (5, 2, 7, 16), (5, 2, 7, 16)
    arguments = [torch.randn(shape).bfloat16() for shape in shapes]
    compiled = torch.compile(work, fullgraph=True, dynamic=dynamic)
    assert_matches(lambda x, *r: (work if x.is_cpu else compiled)(x, *r), device, *arguments)
    with torch.profiler.profile(record_shapes=True) as operators:
        compiled(*(x.to(device) for x in arguments))
    calls = [event for event in operators.events() if "fused_attention" in event.name]
    assert [call.input_shapes[1][1] for call in calls] == [2, 6]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.GELU("tanh"), nn.GELU()], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_a_bias_and_an_activation_are_folded_into_their_product(activation, dtype, device):
    def work(x, weights, bias):
        return activation(bias + x @ weights)

    arguments = [(torch.randn(shape) / 2).to(dtype) for shape in [(2, 8, 16), (16, 24), (24,)]]
    compiled = torch.compile(work, fullgraph=True)
    assert_matches(lambda x, *r: (work if x.is_cpu else compiled)(x, *r), device, *arguments)
    arguments = [x.to(device) for x in arguments]
    with torch.profiler.profile() as operators, smalt.profile() as report:
        compiled(*arguments)
    folds = getattr(activation, "approximate", "") != "none"
    assert ("aten::_addmm_activation" in {event.name for event in operators.events()}) == folds
    if folds and smalt.torch.get_device_properties(device).name.startswith("cuda"):
        assert len(report.kernels) == 1


@slow
def test_each_way_to_ask_reaches_the_right_compiler():
    run_python(
        "-c",
        """if True:
        import sys, torch
        import smalt.torch
        assert not {"torch._dynamo", "torch._inductor"} & set(sys.modules)
        assert torch.compile(lambda x: x.t())(torch.ones(2, 3)).shape == (3, 2)
        assert "smalt.torch._compiler" not in sys.modules
        x = torch.ones(2, 2, device="smalt")
        for options in ({"backend": "smalt", "mode": "max-autotune"}, {"dynamic": True},
                        {"options": {"triton.cudagraphs": True, "epilogue_fusion": False}}):
            assert torch.compile(lambda x: x @ x, **options)(x).tolist() == [[2, 2], [2, 2]]
        assert torch._dynamo.optimize("inductor")(lambda x: x @ x)(x).sum() == 8
        assert torch.compile(lambda: torch.ones(3, device="smalt"))().tolist() == [1, 1, 1]
        """,
    )
    run_python(
        "-c",
        "import torch; square = torch.compile(lambda x: x @ x); import smalt.torch\n"
        "assert square(torch.ones(2, 2, device='smalt')).sum() == 8",
    )
