"""A grid's levels and bounds, as `Model` has them."""

import copy

import numpy as np
import pytest
import torch

import smalt
from networks import reference
from networks.support import (
    IDENTITY,
    TOLERANCE,
    NativeModule,
    config,
    error,
    expected_results,
    grid,
    make_model,
    mlp,
    uniform,
)
from smalt import _core

SMALL = mlp(16, 1)


def listed(*resolutions, **keys):
    return {"otype": "HashGrid", "level_resolutions": list(resolutions)} | keys


@pytest.mark.parametrize("kind", ["HashGrid", "DenseGrid", "TiledGrid"])
def test_a_listed_progression_is_the_same_grid(kind, device):
    keys = {"otype": kind, "log2_hashmap_size": 7}
    usual, same = (
        smalt.Model(2, 1, config(SMALL, each), device)
        for each in (
            grid(3, per_level_scale=2, **keys),
            listed(4, [8, 8], 16, input_bounds=np.float32([[0, 0], [1, 1]]), **keys),
        )
    )
    assert np.array_equal(usual.params, same.params)
    assert np.array_equal(usual(uniform(50, 2)), same(uniform(50, 2)))
    assert "input_bounds" not in usual.config["encoding"]
    assert copy.copy(same).config == same.config


def test_bounds_far_from_zero_lose_no_digits(device):
    """The points and their images in the unit square are both exact."""
    unit, far = (
        NativeModule(device, 2, None, listed(1000, **keys), None, "float32")
        for keys in ({}, {"input_bounds": [[4096, -8], [4100, 8]]})
    )
    x, params = np.floor(uniform(50, 2) * 2048) / 2048, uniform(unit.native.n_params)
    assert np.array_equal(far.forward(x * [4, 16] + [4096, -8], params), unit.forward(x, params))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"level_resolutions": []}, "level_resolutions .* 1 to 128"),
        ({"level_resolutions": [2] * 129}, "level_resolutions .* 1 to 128"),
        ({"level_resolutions": 16}, "level_resolutions is 16; give a list"),
        ({"level_resolutions": [4, [8, 8]]}, "level_resolutions .* a list of 3"),
        ({"level_resolutions": [4, 0]}, "level_resolutions .* whole numbers"),
        ({"level_resolutions": [4.5]}, "level_resolutions .* whole numbers"),
        ({"level_resolutions": [4, 8], "n_levels": 3}, "level_resolutions .* n_levels is 3"),
        ({"input_bounds": [[0, 0, 0], [1, 0, 1]]}, "input_bounds .* input 1"),
        ({"input_bounds": [1, -1]}, "input_bounds .* input 0"),
        ({"input_bounds": [1e9, 1e9 + 1]}, "input_bounds .* float32"),
        ({"input_bounds": [[0, 1]] * 3}, "input_bounds .* a list of 3"),
        ({"input_bounds": [0, 1, 2]}, "input_bounds .* two items"),
        ({"input_bounds": [0, np.inf]}, "input_bounds .* finite"),
        ({"input_bounds": [0, 1e39]}, "input_bounds .* between"),
        ({"input_bounds": [-1, 1], "otype": "OneBlob"}, "input_bounds .* only a grid"),
    ],
)
def test_a_grid_that_cannot_work_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        smalt.Model(3, 1, config(SMALL, {"otype": "HashGrid"} | keys), "cpu")


@pytest.mark.parametrize("deterministic", [False, True])
def test_max_level_changes_between_calls(deterministic, device):
    settings = config(SMALL, grid())
    model, _ = make_model(3, 2, settings, device, deterministic=deterministic)
    x, y = uniform(70, 3), uniform(70, 2, seed=1)
    for levels in (2, None, 0, 9):
        model.max_level = levels
        limited = grid() if levels is None else grid(max_level=levels)
        network = reference.Network(3, 2, limited, SMALL)
        outputs, _, gradient = expected_results(network, "L2", model.params, x, y)
        assert model.max_level == levels
        assert error(model(x), outputs) < TOLERANCE["float32"]
        assert error(model.gradients(x, y), gradient) < TOLERANCE["float32"]


def test_a_new_max_level_compiles_nothing(device):
    model = smalt.Model(3, 2, config(SMALL, grid()), device)
    x, y = uniform(70, 3), uniform(70, 2)

    def kernels_at(levels):
        model.max_level = levels
        with smalt.profile() as report:
            model.train_step(x, y)
        return {(kernel.name, kernel.variant) for kernel in report.kernels}

    kernels_at(None)
    compiling = _core.compile_stats().seconds
    assert kernels_at(1) == kernels_at(3)
    assert _core.compile_stats().seconds == compiling
    assert not [name for name, _ in kernels_at(0) if "Grid" in name]
    assert np.isnan(model(np.full((1, 3), np.nan))).all()


@pytest.mark.parametrize("batched", [False, True])
def test_adam_leaves_unused_levels_alone(batched, device):
    """Even with momentum from before. A gradient that was already summed is still applied."""
    optimizer = {"otype": "Batched", "batch_size_multiplier": 2} if batched else None
    model, _ = make_model(2, 1, config(SMALL, grid(2), optimizer=optimizer), device)
    x, y, finest = uniform(70, 2), uniform(70, 1), slice(-56 * 2, None)
    history = []
    for levels in (None, 1, 1, 1):
        before, model.max_level = model.params, levels
        model.train_step(x, y)
        history.append(bool((model.params != before)[finest].any()))
    assert history == [not batched, batched, False, False]


def test_max_level_is_checked():
    model = smalt.Model(2, 1, config(SMALL, grid()), "cpu")
    model.max_level = np.int64(2)
    for value, kind in ((-1, ValueError), (0.5, TypeError), (True, TypeError)):
        with pytest.raises(kind, match="max_level is"):
            model.max_level = value
    assert model.max_level == 2
    with pytest.raises(ValueError, match="max_level is 1, but the encoding has no grid"):
        smalt.Model(2, 1, config(SMALL, IDENTITY), "cpu").max_level = 1


@pytest.mark.huge
@pytest.mark.parametrize(("features", "shuffled"), [(1, True), (2, False), (2, True), (8, True)])
def test_many_rows(features, shuffled, device):
    """Enough for a GPU to keep the coarse levels in shared memory, unless the rows follow rays."""
    encoding = grid(4, n_features_per_level=features, log2_hashmap_size=17, per_level_scale=3)
    module = NativeModule(device, 3, None, encoding, None, "float32")
    x = np.linspace(uniform(701, 3), uniform(701, 3, seed=1), 101, axis=1, dtype="f").reshape(-1, 3)
    x = np.random.default_rng(0).permutation(x) if shuffled else x
    params, upstream = uniform(module.native.n_params), uniform(len(x), 4 * features) - 0.5
    leaves = [torch.from_numpy(a).double().requires_grad_() for a in (x, params, upstream)]
    total = (reference.Network(3, None, encoding, None)(*leaves[:2]) * leaves[2]).sum()
    for directions in ([], [(x, None)]):
        dx, dparams, y = torch.autograd.grad(total, leaves, create_graph=True)
        assert error(module.forward(x, params, directions), y) < TOLERANCE["float32"]
        actual = module.backward(x, params, upstream, directions)
        assert error(actual[0], dx) < TOLERANCE["float32"]
        assert error(actual[1], dparams) < TOLERANCE["float32"]
        total = (dx * leaves[0].detach()).sum()


@pytest.mark.huge
def test_a_rows_input_gradient_does_not_depend_on_its_batch(device):
    """A GPU takes a large batch through a large table in several launches."""
    encoding = grid(15, log2_hashmap_size=19, base_resolution=32)
    module = NativeModule(device, 3, None, encoding, None, "float32")
    x, params, upstream = uniform(1 << 17, 3), uniform(module.native.n_params), uniform(1 << 17, 30)
    whole, part = (module.backward(x[:n], params, upstream[:n])[0] for n in (len(x), 1000))
    assert np.array_equal(whole[:1000], part)


@pytest.mark.parametrize("reduction", [None, "Concatenation", "Sum"])
def test_a_table_may_pass_the_range_of_float16(reduction, device):
    """Only some rows meet the large entries."""
    encoding = grid(2)
    if reduction:
        nested = [{"otype": "OneBlob", "n_bins": 4, "n_dims_to_encode": 1}, encoding]
        encoding = {"otype": "Composite", "nested": nested, "reduction": reduction}
    exact, _ = make_model(3, 2, config(SMALL, encoding), device)
    model = smalt.Model(3, 2, config(SMALL, encoding), device, "float16")
    params = exact.params.copy()
    params[-60::7] = 1e7
    model.params = exact.params = params
    x, y = uniform(300, 3), uniform(300, 2)
    assert abs(exact(x)).max() > 1e5
    assert error(model(x), exact(x)) < TOLERANCE["float16"]
    assert error(model.gradients(x, y), exact.gradients(x, y)) < TOLERANCE["float16"]
