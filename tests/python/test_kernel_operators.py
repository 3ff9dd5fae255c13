"""Kernels as PyTorch operators."""

from pathlib import Path

import pytest

import smalt

torch = pytest.importorskip("torch", minversion="2.4")

EXAMPLES = Path(__file__).parents[2] / "examples"
forward = smalt.load_kernel(EXAMPLES / "convolve.hpp", "Convolve")
backward = smalt.load_kernel(EXAMPLES / "convolve.hpp", "ConvolveBackward")
convolve = forward.torch_operator(
    "tests::convolve", backward, shapes=lambda x, f: {"y": (x.shape[0], x.shape[1] - 2)}, Taps=3
)

SCALE = """
using namespace smalt;
struct Scale {
  View<const float> x;
  float factor;
  int offset;
  View<const float> bias;
  Output<float> y;
  View<i64> positive;
  void operator()(Group& group) const {
    for (auto i : group.items(x.size())) {
      y[i] = exp(factor * x[i]) + offset + bias[i];
      if (x[i] > 0) positive[i] = 1;
    }
  }
};
struct ScaleBackward {
  Output<float> grad_x;
  View<const float> y, bias, grad_y;
  int offset;
  float factor;
  void operator()(Group& group) const {
    for (auto i : group.items(y.size())) grad_x[i] = grad_y[i] * factor * (y[i] - offset - bias[i]);
  }
};"""
scale = smalt.Kernel.from_source(SCALE, "Scale").torch_operator(
    "tests::scale", smalt.Kernel.from_source(SCALE, "ScaleBackward")
)


def reference(x, weights):
    return torch.nn.functional.conv1d(x[:, None], weights[None, None])[:, 0]


def assert_same_gradients(ours, theirs, inputs):
    upstream = torch.randn_like(theirs)
    gradients = (torch.autograd.grad(y, inputs, upstream) for y in (ours, theirs))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*gradients)


def test_values_and_gradients_are_pytorch_s(device):
    place = device if device.startswith("cuda") and torch.cuda.is_available() else "cpu"
    x, weights = (torch.randn(n, device=place, requires_grad=True) for n in ((9, 4), 3))
    with smalt.use_device(device), torch.backends.cudnn.flags(enabled=False):
        assert_same_gradients(convolve(x.T, weights), reference(x.T, weights), (x, weights))


def test_it_compiles_whole_for_any_length():
    compiled = torch.compile(
        lambda x, weights: convolve(x * 2, weights),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    for length in 7, 11:
        x, weights = torch.randn(2, length, requires_grad=True), torch.randn(3, requires_grad=True)
        assert_same_gradients(compiled(x, weights), reference(x * 2, weights), (x, weights))
    torch.library.opcheck(convolve, (x, weights))


def test_numbers_several_results_and_a_missing_gradient():
    x, bias = torch.randn(5, 3, requires_grad=True), torch.randn(3, 5)
    y, positive = scale(x.T, 0.5, 2, bias)
    assert_same_gradients(y, torch.exp(0.5 * x.T) + 2 + bias, x)
    assert torch.equal(positive, (x.T > 0).long())
    with pytest.raises(RuntimeError, match=r"bias requires a gradient.* no grad_bias"):
        scale(x.T, 0.5, 2, bias.requires_grad_())[0].sum().backward()
    with pytest.raises(ValueError, match=r"shapes \(5, 3\) and \(3, 5\)"):
        scale(x, 0.5, 2, bias)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: forward.torch_operator("convolve"), ValueError, "give a namespace"),
        (lambda: forward.torch_operator("a::b", taps=3), TypeError, "taps is neither"),
        (lambda: forward.torch_operator("a::b", forward), ValueError, "'y' is unknown.* grad_x"),
        (
            lambda: smalt.load_kernel(EXAMPLES / "vincr.hpp").torch_operator("a::b"),
            ValueError,
            "must read a view of const",
        ),
    ],
)
def test_kernels_that_make_no_operator_say_why(call, error, message):
    with pytest.raises(error, match=message):
        call()
