"""float16 networks have float32's range, and an input that is not finite shows in its own row."""

import numpy as np
import pytest
import torch

import smalt
import smalt.tcnn
from networks import reference
from networks.support import (
    IDENTITY,
    PRECISIONS,
    TOLERANCE,
    NativeModule,
    config,
    error,
    expected_results,
    is_emulated,
    mlp,
    uniform,
)
from networks.test_derivatives import ENCODINGS, composite, gradients, part

pytestmark = pytest.mark.usefixtures("variant")

# The reference here rounds nothing, so this also covers the rounding of weights and activations.
UNROUNDED = 2 * TOLERANCE["float16"]
FREQUENCY = {"otype": "Frequency", "n_frequencies": 2}
NETWORKS = {
    "padded": (3, 2, IDENTITY, mlp(32, 2)),
    "full": (16, 16, IDENTITY, mlp(64, 1, use_biases=True)),
    "linear": (16, 3, IDENTITY, mlp(0, 0)),
    "split": (32, 3, IDENTITY, mlp(128, 4)),
    "composite": (3, 2, composite(part(IDENTITY, 2), {"otype": "OneBlob"}), mlp(24, 1)),
}


class Case:
    """A float16 module, and float64's results without any rounding."""

    def __init__(self, device, inputs, outputs, encoding, network):
        self.module = NativeModule(device, inputs, outputs, encoding, network, "float16")
        self.exact = reference.Network(inputs, outputs, encoding, network)
        self.params = np.array(self.module.native.initial_params(1))
        self.x = uniform(24 if is_emulated(device) else 700, inputs) - 0.5

    def weights(self, layer):
        first = sum(self.exact.sizes[:layer])
        return self.params[first : first + self.exact.sizes[layer]].reshape(
            self.exact.shapes[layer]
        )

    def avoid_kinks(self):
        """A row's gradient jumps where a ReLU's sum crosses zero, so rounding would decide it."""
        hidden = []
        self.exact(*(torch.from_numpy(a).double() for a in (self.x, self.params)), hidden.append)
        clear = np.ones(len(self.x), bool)
        for sums in hidden:
            clear &= (sums.abs().amin(1) > 2e-3 * sums.square().mean(1).sqrt()).numpy()
        assert clear.mean() > 0.1
        self.x = self.x[clear]

    def check(self, upstream_scale=1.0, order=0):
        self.avoid_kinks()
        x, params = self.x, self.params
        upstream = (uniform(len(x), self.exact.outputs, seed=3) + 0.2) * np.float32(upstream_scale)
        directions = [(uniform(*x.shape, seed=4 + i), None) for i in range(order)]
        leaves = [torch.from_numpy(a).double().requires_grad_() for a in (x, params, upstream)]
        total = (self.exact(*leaves[:2]) * leaves[2]).sum()
        for move, _ in directions:
            total = (gradients(total, leaves)[0] * torch.from_numpy(move)).sum()
        dx, dp, y = (each.detach().numpy() for each in gradients(total, leaves))
        found_dx, found_dp = self.module.backward(x, params, upstream, directions)
        found_y = self.module.forward(x, params, directions)
        size = np.abs(x).max(1, keepdims=True).astype(np.float64)  # So that every row counts.
        ends = np.cumsum(self.exact.sizes)
        pairs = [(found_y, y), (found_y / size, y / size), (found_dx, dx)]
        pairs += zip(np.split(found_dp, ends), np.split(dp, ends), strict=True)
        errors = [error(*pair) for pair in pairs]
        assert all(each < UNROUNDED for each in errors), errors
        return found_dp, dp


@pytest.mark.parametrize("scale", [1e-20, 1e-7, 1.3e5, 3e9, 1e30])
@pytest.mark.parametrize("name", NETWORKS)
def test_inputs_of_any_magnitude(name, scale, device):
    case = Case(device, *NETWORKS[name])
    case.x *= np.float32(scale)
    found, wanted = case.check()
    if name != "composite":  # The inputs' own weights, which the padding's might hide.
        shape, given = case.exact.shapes[0], case.x.shape[1]
        pair = (each[: np.prod(shape)].reshape(shape)[:, :given] for each in (found, wanted))
        assert error(*pair) < UNROUNDED


@pytest.mark.parametrize("name", ["full", "split"])
def test_rows_of_every_magnitude_in_one_batch(name, device):
    case = Case(device, *NETWORKS[name])
    ordinary = case.module.forward(case.x, case.params)
    case.x[::3] *= np.geomspace(1e-15, 1e15, len(case.x[::3]), dtype=np.float32)[:, None]
    assert np.array_equal(case.module.forward(case.x, case.params)[1::3], ordinary[1::3])
    case.check()


@pytest.mark.parametrize("activation", ["ReLU", "Tanh", "Sigmoid", "Sine"])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_weights_that_make_up_for_the_inputs(scale, activation, device):
    case = Case(device, 3, 2, IDENTITY, mlp(32, 1, activation=activation))
    case.x *= np.float32(scale)
    case.weights(0)[:, :3] /= np.float32(scale * (10 if activation == "Sine" else 1))
    case.check()


@pytest.mark.parametrize(
    ("name", "layer", "factor"),
    [("padded", 0, 1e3), ("split", 2, 1e4), ("split", 1, 1e9), ("full", 1, 1e9)],
)
def test_overflow_after_the_inputs(name, layer, factor, device):
    """In hidden activations, or in one row of weights."""
    case = Case(device, *NETWORKS[name])
    case.x *= np.float32(1e3)
    case.weights(layer)[5 if factor > 1e6 else slice(None)] *= np.float32(factor)
    if factor > 1e6:
        y = case.exact(*(torch.from_numpy(a).double() for a in (case.x, case.params)))
        assert error(case.module.forward(case.x, case.params), y) < UNROUNDED
    else:
        case.check()


@pytest.mark.parametrize("name", ["padded", "split"])
def test_deltas_that_grow_past_any_one_scale(name, device):
    """The first layer's small weights keep the activations in range."""
    case = Case(device, *NETWORKS[name])
    case.weights(0)[:] *= np.float32(2e-3)
    case.weights(len(case.exact.shapes) - 1)[:] *= np.float32(1e5)
    case.weights(1)[:] *= np.float32(1e5)
    case.check()


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e8, 1e25])
@pytest.mark.parametrize("encoding", [IDENTITY, FREQUENCY], ids=["Identity", "Frequency"])
def test_output_gradients_of_any_magnitude(encoding, scale, order, device):
    Case(device, 3, 2, encoding, mlp(32, 2, activation="Tanh")).check(scale, order)


@pytest.mark.parametrize("scale", [1e-12, 1e8])
def test_output_gradients_of_any_magnitude_in_a_split_model(scale, device):
    Case(device, *NETWORKS["split"]).check(scale)


def test_higher_derivatives_at_large_inputs(device):
    case = Case(device, *NETWORKS["padded"])
    case.x *= np.float32(1e9)
    case.check(order=1)


@pytest.mark.parametrize("precision", ["auto", "float16"])
@pytest.mark.parametrize("name", ["padded", "split"])
def test_a_model_trains_on_map_coordinates(name, precision, device):
    inputs, outputs, encoding, network = NETWORKS[name]
    case = Case(device, inputs, outputs, encoding, network)
    model = smalt.Model(inputs, outputs, config(network), device, precision)
    model.params = case.params
    case.x = (case.x + 1) * np.float32(4e6)
    case.avoid_kinks()
    x, y = case.x, np.ascontiguousarray(case.x[:, :outputs])
    predicted, loss, gradient = expected_results(case.exact, "L2", case.params, x, y)
    assert error(model(x), predicted) < UNROUNDED
    assert error(model.gradients(x, y), gradient) < UNROUNDED
    losses = [float(model.train_step(x, y)) for _ in range(3)]
    assert losses[0] == pytest.approx(loss, rel=UNROUNDED)
    assert losses[2] < losses[0]
    assert model.skipped_steps == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch for CUDA")
@pytest.mark.parametrize("name", ["padded", "split"])
def test_a_cuda_graph_follows_its_inputs_out_of_range_and_back(name):
    inputs, outputs, _, network = NETWORKS[name]
    case = Case("cuda", *NETWORKS[name])
    module = smalt.tcnn.Network(inputs, outputs, network, output_dtype=torch.float32).cuda()
    module.params.data.copy_(torch.from_numpy(case.params))
    x = torch.from_numpy(case.x).cuda()

    def step():
        y = module(x)
        return y.detach(), *torch.autograd.grad(y.sum(), module.params)

    with torch.cuda.stream(torch.cuda.Stream()):
        ordinary = step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    x *= 2**30
    graph.replay()
    params = torch.from_numpy(case.params).double().requires_grad_()
    y = case.exact(x.cpu().double(), params)
    for pair in zip(replayed, (y, *torch.autograd.grad(y.sum(), params)), strict=True):
        assert error(*pair) < UNROUNDED
    x /= 2**30
    graph.replay()
    assert all(map(torch.equal, replayed, ordinary))


def test_auto_is_at_least_as_accurate_as_float16(device):
    model = smalt.Model(1, 1, config(mlp(16, 1, activation="Sine")), device)
    assert model.precision in ("float16", "float32")
    x = np.linspace(0.5, 1, 1024, endpoint=False, dtype=np.float32)[:, None]
    assert len(np.unique(model(x))) > 1000


@pytest.mark.parametrize("name", ["frequency", "triangle", "blob", "grid", "nearest_grid"])
def test_bounded_encodings_take_the_largest_inputs(name, device):
    inputs, encoding = ENCODINGS[name]
    module = NativeModule(device, inputs, None, encoding, None, "float32")
    x = np.finfo(np.float32).max * np.float32([[1], [-1], [1e-3]]).repeat(inputs, 1)
    assert np.abs(module.forward(x, uniform(module.native.n_params))).max() <= 1


def spoiled(x):
    """Each kind of value in each column, with ordinary rows between."""
    rows, inputs = 2 * np.arange(3 * x.shape[1]), x.shape[1]
    x = x.copy()
    x[rows, rows // 2 % inputs] = np.repeat([np.inf, -np.inf, np.nan], inputs)
    return x, rows


def check_spoiled_rows(device, inputs, settings, precision):
    model = smalt.Model(inputs, 3, settings, device, precision)
    clean = uniform(6 * inputs, inputs)
    x, rows = spoiled(clean)
    y = model(x)
    assert np.isnan(y[rows]).all()
    assert np.array_equal(y[rows + 1], model(clean)[rows + 1])
    before = model.params
    for row in rows[:: inputs + 1]:
        model.train_step(x[row : row + 2], uniform(2, 3))
    assert (model.steps, model.skipped_steps > 1) == (0, True)
    assert np.array_equal(model.params, before)


WITH_UNUSED_INPUTS = ENCODINGS | {
    "constant_harmonic": (3, {"otype": "SphericalHarmonics", "degree": 1}),
    "gap": (3, composite(part(FREQUENCY, 1, 0), part(FREQUENCY, 1, 2))),
    "empty_part": (2, composite(part({"otype": "Empty"}, 1), IDENTITY)),
}


@pytest.mark.parametrize("name", WITH_UNUSED_INPUTS)
def test_every_encoding_shows_inputs_that_are_not_finite(name, device):
    inputs, encoding = WITH_UNUSED_INPUTS[name]
    check_spoiled_rows(device, inputs, config(mlp(16, 1, activation="Tanh"), encoding), "auto")

    module = NativeModule(device, inputs, None, encoding, None, "float32")
    params, clean = uniform(module.native.n_params), uniform(6 * inputs, inputs)
    x, rows = spoiled(clean)
    y = module.forward(x, params)
    assert np.isnan(y[rows]).all()
    assert np.array_equal(y[rows + 1], module.forward(clean, params)[rows + 1])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", reference.ACTIVATIONS)
def test_no_activation_hides_inputs_that_are_not_finite(name, precision, device):
    network = mlp(2, 1, activation=name, output_activation=name)
    check_spoiled_rows(device, 2, config(network), precision)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("network", [mlp(0, 0, output_activation="Sigmoid"), mlp(256, 3)], ids=str)
def test_no_depth_hides_inputs_that_are_not_finite(network, precision, device):
    check_spoiled_rows(device, 1, config(network), precision)


@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_show_inputs_that_are_not_finite(order, device):
    case = Case(device, *NETWORKS["padded"])
    x, rows = spoiled(case.x[:18])
    slopes = case.module.forward(x, case.params, [(np.ones_like(x), None)] * order)
    assert np.isnan(slopes[rows]).all()
    assert np.isfinite(slopes[rows + 1]).all()


def test_other_rows_keep_their_input_gradients(device):
    case = Case(device, *NETWORKS["padded"])
    case.avoid_kinks()
    upstream = uniform(len(case.x), 2)
    wanted, _ = case.module.backward(case.x, case.params, upstream)
    case.x[0] = np.inf
    found, of_params = case.module.backward(case.x, case.params, upstream)
    assert error(found[1:], wanted[1:]) < UNROUNDED
    assert np.isnan(of_params).any()


@pytest.mark.parametrize("name", ["padded", "split"])
def test_each_row_has_an_accurate_input_gradient_beside_much_larger_ones(name, device):
    case = Case(device, *NETWORKS[name])
    case.avoid_kinks()
    sizes = np.resize(np.float32([1, 1e-6, 1e-12, 1e-25]), (len(case.x), 1))
    upstream = uniform(len(case.x), case.exact.outputs) + 0.2
    leaves = [torch.from_numpy(a).double().requires_grad_() for a in (case.x, case.params)]
    dx, dp = torch.autograd.grad(case.exact(*leaves), leaves, torch.from_numpy(upstream * sizes))
    found_dx, found_dp = case.module.backward(case.x, case.params, upstream * sizes)
    assert error(found_dx / sizes, dx.numpy() / sizes) < UNROUNDED
    assert error(found_dp, dp) < UNROUNDED


@pytest.mark.huge
@pytest.mark.parametrize("network", [mlp(64, 4), mlp(128, 3)], ids=["whole", "split"])
def test_strays_in_a_long_pass(network, device):
    """A GPU gives those to a kernel of their own."""
    case = Case(device, 16, 3, IDENTITY, network)
    case.x[::3] *= np.float32(1e9)
    case.avoid_kinks()
    copies = 2**34 // len(case.params) // len(case.x)
    upstream = uniform(len(case.x), case.exact.outputs) + 0.2
    leaves = [torch.from_numpy(a).double().requires_grad_() for a in (case.x, case.params)]
    y = case.exact(*leaves)
    dx, dp = torch.autograd.grad(y, leaves, torch.from_numpy(upstream))
    x, upstream = (np.tile(each, (copies, 1)) for each in (case.x, upstream))
    with smalt.profile() as report:
        found_y = case.module.forward(x, case.params)[-len(y) :]
        found_dx, found_dp = case.module.backward(x, case.params, upstream)
    errors = error(found_y, y), error(found_dx[-len(y) :], dx), error(found_dp / copies, dp)
    assert all(each < UNROUNDED for each in errors), errors
    if any("MlpForward" in k.name and k.variant in ("wgmma", "mma.sync") for k in report.kernels):
        assert sum(k.launches for k in report.kernels if k.name == "nn::RedoStrays") == 2
