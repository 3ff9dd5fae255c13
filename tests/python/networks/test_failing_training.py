"""Training that would do nothing, or freeze weights, either goes on or says why it cannot."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

import smalt
from networks.support import config, error, grid, mlp, uniform

X, Y = uniform(6, 2), uniform(6, 1, seed=1)
SGD = {"otype": "SGD"}


def linear_model(device, loss="L2", optimizer=None):
    return smalt.Model(2, 1, config(mlp(16, 0), loss=loss, optimizer=optimizer), device, "float32")


def spoilt(array, row, value):
    array = array.copy()
    array[row:, -1] = value
    return array


def train(model, steps, x=X, y=Y):
    """Only the last step is waited for."""
    return float([model.train_step(x, y) for _ in range(steps)][-1])


def saved_state(model, tmp_path):
    model.save(tmp_path / "model")
    return safetensors.numpy.load_file(tmp_path / "model")


@pytest.mark.parametrize(
    ("loss", "x", "y", "cause"),
    [
        ("L2", spoilt(X, 2, np.inf), Y, "row 2 of x holds NaN or"),
        ("L1", X, spoilt(Y, 4, np.nan), "row 4 of y holds NaN or"),
        ("L2", X, spoilt(Y, 0, -1e30), "the data reach 1e+30"),
        ("CrossEntropy", np.float32([[900, 0], [-900, 0]]), Y[:2], "needs positive outputs"),
    ],
    ids=["x", "y", "scale", "domain"],
)
def test_the_hundredth_skipped_step_in_a_row_raises(loss, x, y, cause, device):
    model = linear_model(device, loss)
    before = model.params
    train(model, 99, x, y)
    with pytest.raises(FloatingPointError, match=f"100 steps in a row .*{re.escape(cause)}"):
        train(model, 1, x, y)
    assert (model.steps, model.skipped_steps) == (0, 100)
    assert np.array_equal(model.params, before)


def test_a_good_step_starts_the_count_again_and_so_does_the_error(device):
    model, twin, bad = linear_model(device), linear_model(device), Y * np.nan
    for _ in range(2):
        train(model, 70, y=bad)
        train(model, 1)
    for _ in range(2):
        train(model, 99, y=bad)
        with pytest.raises(FloatingPointError):
            train(model, 1, y=bad)
    assert train(model, 3) == train(twin, 5)


def test_divergence_raises_in_a_loop_that_never_waits(device):
    model = linear_model(device, optimizer=SGD | {"learning_rate": 1e30})

    def loop():
        for _ in range(100_000):
            model.train_step(X, Y)

    with pytest.raises(FloatingPointError, match="lower learning_rate"):
        loop()
    assert model.skipped_steps < 5000
    assert np.isfinite(model.params).all()


@pytest.mark.parametrize("kind", ["Adam", "Novograd"])
@pytest.mark.parametrize("warm_up", [0, 3])
def test_one_huge_gradient_freezes_no_weight(kind, warm_up, device, tmp_path):
    model = linear_model(device, optimizer={"otype": kind, "learning_rate": 1e-2})
    for _ in range(warm_up):
        model.train_step(X, Y)
    model.train_step(X * 1e16, Y * 1e16)
    assert model.steps == warm_up + 1
    assert all(np.isfinite(array).all() for array in saved_state(model, tmp_path).values())
    before, loss = model.params, train(model, 1)
    assert train(model, 20) < loss
    assert abs(model.params - before)[:2].min() > 1e-3


@pytest.mark.parametrize("kind", ["Adam", "Novograd"])
def test_gradients_that_are_always_huge_still_train(kind, device):
    model = linear_model(device, optimizer={"otype": kind, "learning_rate": 2e-2})
    assert train(model, 1, X * 1e16, Y * 1e16) > 1.5 * train(model, 20, X * 1e16, Y * 1e16)


@pytest.mark.parametrize(
    "optimizer",
    [
        SGD | {"learning_rate": 3e38},
        {"epsilon": 0, "l2_reg": 0},
        {"learning_rate": 3e38, "relative_decay": 3e38},
        {"otype": "Novograd", "learning_rate": 3e38, "absolute_decay": 3e38, "epsilon": 0},
        {"otype": "Average", "n_samples": 4, "nested": SGD | {"learning_rate": 3e38}},
        {"otype": "EMA", "nested": {"otype": "Lookahead", "nested": SGD | {"l2_reg": 3e38}}},
    ],
)
@pytest.mark.parametrize("scale", [1e-25, 1e3])
def test_no_setting_makes_any_state_infinite(optimizer, scale, device, tmp_path):
    model = linear_model(device, optimizer=optimizer)
    train(model, 4, X * scale, Y)
    assert model.steps > 0
    assert all(np.isfinite(array).all() for array in saved_state(model, tmp_path).values())


def rewrite(path, tensors=None, **metadata):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    del metadata["checksum"]
    safetensors.numpy.save_file(tensors or safetensors.numpy.load_file(path), path, metadata)


@pytest.mark.parametrize(
    "optimizer",
    [
        {"otype": "EMA"},
        {"otype": "Average", "n_samples": 1, "nested": {"otype": "Novograd"}},
        {"otype": "Batched", "batch_size_multiplier": 2},
        {"otype": "Composite", "nested": [{"otype": "Lookahead", "n_params_to_optimize": 16}]},
    ],
    ids=lambda optimizer: optimizer["otype"],
)
def test_state_that_a_file_holds_as_infinite_starts_afresh(optimizer, device, tmp_path):
    model = linear_model(device, optimizer=optimizer)
    train(model, 3)
    state = saved_state(model, tmp_path)
    for name, array in state.items():
        if name.startswith("optimizer") and array.dtype == np.float32:
            array[:: 1 if len(array) == 2 else 256] = np.inf
    rewrite(tmp_path / "model", state)
    loaded = smalt.Model.load(tmp_path / "model", device)
    assert all(np.isfinite(array).all() for array in saved_state(loaded, tmp_path).values())
    assert error(loaded(X), model(X)) < 0.2
    train(loaded, 2)
    assert 0 < abs(loaded.params[0] - model.params[0]) < 1e-2


def test_a_snapshot_s_infinite_moments_start_afresh(device):
    model = linear_model(device)
    before, huge = model.params, np.full(model.n_params, 1e30, np.float32)
    moments = {"first_moments_binary": huge, "second_moments_binary": huge * np.inf}
    model.import_tcnn(
        {
            "params_type": "float",
            "params_binary": before,
            "optimizer": moments | {"current_step": 9},
        }
    )
    train(model, 1)
    assert np.allclose(abs(model.params - before)[:16], 1e-3, rtol=1e-3)


def composite(*entries):
    return {"otype": "Composite", "nested": entries}


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"learning_rate": 0}, "optimizer.learning_rate is 0, so no weight"),
        ({"otype": "EMA", "nested": SGD | {"learning_rate": 1e-60}}, "nested.learning_rate is"),
        ({"otype": "Novograd", "learning_rate": 0}, "learning_rate is 0, so no weight"),
        ({"optimize_matrix_params": False, "optimize_non_matrix_params": False}, "so no weight"),
        ({"optimize_matrix_params": 0, "non_matrix_learning_rate_factor": 0}, "so no weight"),
        ({"otype": "Lookahead", "alpha": 0}, "alpha is 0, so no weight"),
        ({"otype": "ExponentialDecay", "decay_base": 0, "decay_start": 0}, "decay_base is 0, so"),
        (composite({"n_params_to_optimize": 0}), "n_params_to_optimize is 0, so no weight"),
        (composite({"n_params_to_optimize": 9, "optimize_matrix_params": 0}), "so no weight"),
        (composite({"n_params_to_optimize": 9}, SGD), "nested[1].n_params_to_optimize is missing"),
    ],
)
def test_a_config_that_trains_nothing_is_refused(optimizer, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        smalt.Model(2, 1, config(mlp(16, 1), grid(), optimizer=optimizer), "cpu")


def test_a_file_that_trains_nothing_opens_for_inference(tmp_path):
    model = linear_model("cpu", optimizer=SGD)
    model.save(tmp_path / "model")
    frozen = config(mlp(16, 0), optimizer=SGD | {"learning_rate": 0})
    rewrite(tmp_path / "model", config=json.dumps(frozen))
    loaded = smalt.Model.load(tmp_path / "model", "cpu")
    assert np.array_equal(loaded(X), model(X))
    with pytest.raises(ValueError, match="learning_rate is 0, so no weight"):
        loaded.train_step(X, Y)
