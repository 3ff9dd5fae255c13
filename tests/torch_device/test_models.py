"""Whole models, unmodified, against PyTorch's CPU."""

import copy
import itertools
import re
import runpy

import pytest
import torch
import transformers
from sklearn.datasets import load_sample_image
from torch import nn

import smalt.torch
from support import EXAMPLES, assert_matches, is_emulated, run_python


def assert_trains_alike(model, loss_of, device, *batch):
    def losses_on(place):
        trained, inputs = copy.deepcopy(model).to(place), [x.to(place) for x in batch]
        optimizer = torch.optim.SGD(trained.parameters(), 0.03, momentum=0.5)
        for _ in range(2 if is_emulated(device) else 5):
            optimizer.zero_grad()
            (loss := loss_of(trained, *inputs)).backward()
            nn.utils.clip_grad_norm_(trained.parameters(), 1)
            optimizer.step()
            yield loss.item()

    expected = list(losses_on("cpu"))
    assert list(losses_on(device)) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < expected[0] * 0.999


@pytest.mark.quick
def test_a_small_resnet_trains(device):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config)
    batch = torch.randn(3, 3, 16, 16), torch.tensor([0, 1, 1])
    assert_trains_alike(model, lambda net, x, y: net(x, labels=y).loss, device, *batch)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["GPT2", "Bert"])
def test_a_small_transformer_trains(kind, device):
    sizes = {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, kind + "Config")(
        **sizes, max_position_embeddings=8, intermediate_size=16
    )
    model = (transformers.GPT2LMHeadModel if kind == "GPT2" else transformers.BertForMaskedLM)(
        config
    )
    batch = torch.randint(50, [2, 6]), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    assert_trains_alike(
        model.eval(),
        lambda net, x, mask: net(x, attention_mask=mask, labels=x).loss,
        device,
        *batch,
    )


def test_an_encoder_infers_on_padded_sequences(device):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()

    def work(x, padding):
        moved = copy.deepcopy(encoder).to(x.device)
        with torch.inference_mode():
            return moved(x, src_key_padding_mask=padding)

    assert_matches(work, device, torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]]))


@pytest.mark.quick
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_network_trains(kind, device):
    model = kind(3, 5, 2, bidirectional=True)
    assert_trains_alike(
        model, lambda net, x: (net(x)[0] - 1).square().mean(), device, torch.randn(4, 2, 3)
    )


@pytest.mark.quick
def test_a_recommender_trains(device):
    def loss_of(net, items, offsets, clicks):
        features = torch.cat([bag(items, offsets) for bag in net[:3]], 1)
        return nn.functional.binary_cross_entropy_with_logits(net[3](features)[:, 0], clicks)

    bags = [nn.EmbeddingBag(30, 4, mode=mode) for mode in ("sum", "mean", "max")]
    batch = torch.randint(30, [20]), torch.tensor([0, 3, 3, 11]), torch.tensor([1.0, 0, 1, 0])
    assert_trains_alike(nn.ModuleList([*bags, nn.Linear(12, 1)]), loss_of, device, *batch)


def test_the_digits_example(device):
    name = smalt.torch.get_device_properties(device).name
    if not is_emulated(device):
        output = run_python(EXAMPLES / "train_digits.py", SMALT_DEVICE=name).stdout
        assert float(re.fullmatch(rf"{name}: .* accuracy (.*)%\n", output)[1]) > 95
    example = runpy.run_path(str(EXAMPLES / "train_digits.py"))

    def first_losses(place):
        steps = example["train"](example["make_model"](place), *example["load"](place)[:2], 1, 4)
        return [loss.item() for loss in itertools.islice(steps, 3)]

    assert first_losses(device) == pytest.approx(first_losses("cpu"), rel=1e-3)


@pytest.mark.huge
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("ImageClassification", "microsoft/resnet-50"),
        ("MaskedLM", "google-bert/bert-base-uncased"),
        ("CausalLM", "openai-community/gpt2"),
    ],
)
def test_published_weights(kind, name):
    """Downloads them."""
    model = getattr(transformers, "AutoModelFor" + kind).from_pretrained(name).eval()
    if kind == "ImageClassification":
        picture = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 128 - 1
        inputs = {"pixel_values": nn.functional.interpolate(picture, 224, mode="bilinear")}
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(name)(
            "Cobalt glass is", return_tensors="pt"
        )

    def results_on(place):
        moved = {key: value.to(place) for key, value in inputs.items()}
        with torch.inference_mode():
            yield model(**moved).logits.cpu()
            if kind == "CausalLM":
                yield model.generate(**moved, max_new_tokens=30, do_sample=False).cpu()

    expected = list(results_on("cpu"))
    model.to("smalt")
    torch.testing.assert_close(list(results_on("smalt")), expected, rtol=1e-4, atol=1e-4)
