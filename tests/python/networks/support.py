"""Configs and comparisons that the networks' tests share."""

from pathlib import Path

import numpy as np
import torch

import smalt
from networks import reference
from smalt import _core
from smalt._config import config_bytes
from smalt._interop import to_device, to_numpy

DATA = Path(__file__).parents[2] / "data"

# Relative L2 errors, against a reference that rounds weights and activations as the kernels do.
# What remains for 16 bits is the rounding of deltas: a few times the type's unit roundoff.
TOLERANCE = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
PRECISIONS = list(TOLERANCE)

IDENTITY = {"otype": "Identity"}


def mlp(width=64, depth=2, **keys):
    return {"otype": "FullyFusedMLP", "n_neurons": width, "n_hidden_layers": depth} | keys


def grid(levels=4, **keys):
    sizes = {"log2_hashmap_size": 9, "base_resolution": 4, "per_level_scale": 1.7}
    return {"otype": "HashGrid", "n_levels": levels} | sizes | keys


def config(network=None, encoding=IDENTITY, loss="L2", optimizer=None):
    return {
        "encoding": encoding,
        "network": network or mlp(),
        "loss": {"otype": loss},
        "optimizer": optimizer or {"otype": "Adam"},
    }


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def is_emulated(device):
    return _core.find_device(device).kind == "emulator"


def error(actual, expected):
    """The relative L2 error, which is NaN if either holds one."""
    actual, expected = (
        torch.as_tensor(values).detach().cpu().double().numpy() for values in (actual, expected)
    )
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)


def make_model(inputs, outputs, settings, device, precision="float32", **options):
    """A model whose grid entries and biases are large enough to matter, and its reference."""
    model = smalt.Model(inputs, outputs, settings, device, precision, **options)
    expected = reference.Network(
        inputs, outputs, settings["encoding"], settings["network"], precision
    )
    assert model.n_params == expected.n_params
    params, first = model.params.copy(), sum(rows * columns for rows, columns in expected.shapes)
    params[first:] = uniform(len(params) - first, seed=5) - 0.5
    model.params = params
    return model, expected


def expected_results(network, loss, params, x, y):
    """The reference's outputs, loss and gradient."""
    params = torch.tensor(params).double().requires_grad_()
    outputs = network(torch.from_numpy(x).double(), params)
    value = reference.loss(loss, outputs, torch.from_numpy(y).double())
    return outputs, value.item(), torch.autograd.grad(value, params)[0]


def off_the_kinks(network, params, x):
    """Draws again each row with a sum so near ReLU's kink that rounding picks the slope."""
    sums = []
    network(torch.from_numpy(x).double(), torch.tensor(params).double(), sums.append)
    for each in sums:
        is_close = (each != 0) & (each.abs() < 2**-22 * each.abs().amax(1, keepdim=True))
        x = np.where(is_close.any(1, keepdim=True).numpy(), uniform(*x.shape, seed=2), x)
    return x


def check_model(inputs, outputs, settings, device, precision, rows, target_scale=1.0):
    model, network = make_model(inputs, outputs, settings, device, precision)
    x, y = uniform(rows, inputs), uniform(rows, outputs, seed=1) * np.float32(target_scale)
    if precision == "float32":
        x = off_the_kinks(network, model.params, x)
    predicted, loss, gradient = expected_results(
        network, settings["loss"]["otype"], model.params, x, y
    )
    tolerance = TOLERANCE[precision]
    assert error(model(x), predicted) < tolerance
    # Each matrix on its own, so that one with a large gradient cannot hide another.
    ends = np.cumsum(network.sizes)
    parts = zip(
        np.split(model.gradients(x, y), ends), np.split(gradient.numpy(), ends), strict=True
    )
    errors = [error(*pair) for pair in parts]
    assert all(each < tolerance for each in errors), errors
    assert abs(float(model.train_step(x, y)) - loss) < tolerance * abs(loss)
    assert model.skipped_steps == 0


class NativeModule:
    """The layer under smalt.tcnn, on NumPy arrays, so that devices without PyTorch run it too."""

    def __init__(self, device, inputs, outputs, encoding, network, precision, max_level=None):
        self.device, self.max_level = _core.find_device(device), max_level
        texts = [part and config_bytes(part).decode() for part in (encoding, network)]
        self.native = _core.Module(self.device, inputs, outputs, *texts, precision)

    def forward(self, x, params, directions=()):
        y = self._poisoned(len(x), self.native.n_output_dims)
        arrays = self._put(x), self._put(params), y
        self.native.forward(*arrays, self._directions(directions), None, self.max_level)
        return to_numpy(y)

    def backward(self, x, params, upstream, directions=(), deterministic=False):
        dx, dp = self._poisoned(*x.shape), self._poisoned(len(params))
        arrays = map(self._put, (x, params, upstream))
        self.native.backward(
            *arrays, dx, dp, self._directions(directions), None, deterministic, self.max_level
        )
        return to_numpy(dx), to_numpy(dp)

    def _put(self, array):
        return None if array is None else to_device(np.asarray(array, np.float32), self.device)

    def _directions(self, directions):
        return [(self._put(x), self._put(params)) for x, params in directions]

    def _poisoned(self, *shape):
        return self._put(np.full(shape, np.nan))
