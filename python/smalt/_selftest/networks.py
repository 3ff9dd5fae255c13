"""A Model's outputs and gradients, in the shapes that take different kernels."""

from functools import partial
from typing import Any

import numpy as np

from smalt._core import Device
from smalt._model import Model, Precision
from smalt._selftest import Case

_ROWS = {"gpu": 65_537, "cpu": 1025, "emulator": 5}  # Not a whole number of tiles.
_TOLERANCE = {"float32": 1e-4, "auto": 1e-2, "float16": 1e-2, "bfloat16": 6e-2}
_GRID = {"otype": "HashGrid", "n_levels": 16, "log2_hashmap_size": 14, "per_level_scale": 1.4}
_ONE_BLOB = {"otype": "OneBlob", "n_bins": 16}


def _differentiate(
    inputs: int, config: dict[str, Any], precision: Precision, device: Device
) -> list[Any]:
    random, model = np.random.default_rng(0), Model(inputs, 3, config, device, precision)
    # A grid starts near zero, which would hide its errors.
    model.params = np.where(abs(start := model.params) <= 1e-4, start * 5e3, start)
    x, y = (random.random((_ROWS[device.kind], n), np.float32) for n in (inputs, 3))
    return [model(x), model.gradients(x, y)]


def _case(width: int, precision: Precision, encoding: dict[str, Any] | None = None) -> Case:
    # ReLU's gradient jumps, so two right kernels could differ by more than their rounding.
    network = {"n_neurons": width, "n_hidden_layers": 3, "activation": "SiLU"}
    config = {"network": network, "encoding": encoding or {"otype": "Identity"}}
    name = f"{encoding['otype']} and " if encoding else ""
    run = partial(_differentiate, 3 if encoding else 32, config, precision)
    return Case(f"{name}MLP of {width}, {precision}", run, _TOLERANCE[precision])


CASES = [
    _case(16, "float16"),
    _case(64, "auto"),
    _case(64, "bfloat16"),
    _case(64, "float32"),
    _case(128, "float16"),
    _case(256, "float16"),
    _case(512, "bfloat16"),
    _case(64, "auto", _GRID),
    _case(64, "auto", _ONE_BLOB),
]
