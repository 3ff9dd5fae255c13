"""Twenty steps of every optimizer against float64, and the steps that must be skipped."""

import numpy as np
import pytest
import torch

import smalt
from networks.reference_optimizers import Optimizer
from networks.support import PRECISIONS, config, error, grid, make_model, mlp, uniform

ADAM = {"otype": "Adam", "learning_rate": 1e-2}
SGD = {"otype": "SGD", "learning_rate": 0.1, "l2_reg": 1e-2}
DECAY = {"otype": "ExponentialDecay", "decay_start": 3, "decay_interval": 2, "decay_base": 0.7}
EMA = {"otype": "EMA", "decay": 0.8}

OPTIMIZERS = {
    "sgd": SGD,
    "adam": ADAM | {"beta2": 0.99, "epsilon": 1e-15, "l2_reg": 1e-6},
    "adam_defaults": {},
    "adam_decays": ADAM | {"relative_decay": 0.3, "absolute_decay": 0.01, "beta1": 0.0},
    "adam_clips": ADAM | {"clipping_magnitude": 0.4, "gradient_clipping_magnitude": 1e-2},
    "adabound": ADAM | {"adabound": True, "beta2": 0.9},
    "adam_grid": ADAM | {
        "non_matrix_learning_rate_factor": 3.0, "non_matrix_l2_reg": 1e-3,
        "skip_zero_grad_non_matrix_params": False, "optimize_matrix_params": False,
    },
    "adam_frozen_grid": ADAM | {"optimize_non_matrix_params": False},
    "novograd": {"otype": "Novograd", "learning_rate": 0.05, "relative_decay": 0.1},
    "decay": DECAY | {"decay_end": 12, "nested": ADAM},
    "ema": EMA | {"nested": DECAY | {"nested": ADAM}},
    "average": {"otype": "Average", "n_samples": 6, "nested": SGD},
    "batched": {"otype": "Batched", "batch_size_multiplier": 3, "nested": DECAY | {"nested": ADAM}},
    "lookahead": EMA | {"nested": {"otype": "Lookahead", "n_steps": 3, "nested": SGD}},
    "composite": DECAY | {"nested": {"otype": "Composite", "nested": [
        SGD | {"n_params_to_optimize": 100},
        EMA | {"n_params_to_optimize": 480, "nested": ADAM},
    ]}},
}  # fmt: skip


def small_model(optimizer, device, precision="float32", **options):
    settings = config(mlp(16, 1, activation="Tanh"), grid(3), optimizer=optimizer)
    return make_model(2, 3, settings, device, precision, deterministic=True, **options)


def batch(step):
    return uniform(12, 2, seed=step), uniform(12, 3, seed=100 + step)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps(name, device):
    model, network = small_model(OPTIMIZERS[name], device)
    start = model.params.astype(np.float64)
    weights = start.copy()
    matrix = np.repeat([0, 1, -1], [*network.sizes, network.encoding.n_params])
    optimizer = Optimizer(OPTIMIZERS[name], weights, matrix)
    for step in range(20):
        x, y = batch(step)
        if step == 7:  # A skipped step must not advance any schedule.
            model.train_step(x, y * np.nan)
        optimizer.step(weights, model.gradients(x, y).astype(np.float64))
        model.train_step(x, y)
    assert (model.steps, model.skipped_steps) == (20, 1)
    assert error(model.params - start, weights - start) < 5e-5
    averaged = torch.from_numpy(optimizer.inference(weights))
    assert error(model(x), network(torch.from_numpy(x).double(), averaged)) < 2e-5
    assert error(model.inference_params, averaged) < 1e-5
    twin, _ = small_model(ADAM, device)
    twin.params = model.inference_params
    assert np.array_equal(twin(x), model(x))


@pytest.mark.parametrize("name", ["ema", "average", "lookahead", "composite"])
def test_averages_start_from_assigned_weights(name, device):
    model, _ = small_model(OPTIMIZERS[name], device)
    for step in range(2):
        model.train_step(*batch(step))
    model.params = start = model.params[::-1].copy()
    assert np.array_equal(model.inference_params, start)
    model.train_step(*batch(2))
    assert error(model.inference_params, start) <= error(model.params, start)


@pytest.mark.parametrize("name", ["adam", "novograd", "average", "batched", "composite"])
def test_training_resumes_exactly(name, device, tmp_path):
    model, _ = small_model(OPTIMIZERS[name], device, "float16")
    for step in range(4):
        model.train_step(*batch(step))
    model.save(tmp_path / "model.safetensors")
    resumed = smalt.Model.load(tmp_path / "model.safetensors", device)
    for step in range(4, 9):
        assert float(model.train_step(*batch(step))) == float(resumed.train_step(*batch(step)))
    assert model.params.tobytes() == resumed.params.tobytes()
    assert model(batch(0)[0]).tobytes() == resumed(batch(0)[0]).tobytes()


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("which", "poison"), [(1, np.nan), (1, np.inf), (0, np.nan)])
def test_a_non_finite_step_changes_nothing(which, poison, precision, device):
    model, _ = small_model(ADAM, device, precision)
    twin, _ = small_model(ADAM, device, precision)
    arrays = batch(1)
    arrays[which][-1, 0] = poison
    model.train_step(*batch(0))
    assert not np.isfinite(float(model.train_step(*arrays)))
    model.train_step(*batch(2))
    twin.train_step(*batch(0))
    twin.train_step(*batch(2))
    assert (model.skipped_steps, twin.skipped_steps) == (1, 0)
    assert model.params.tobytes() == twin.params.tobytes()


def test_an_infinite_target_is_skipped_even_where_its_gradient_is_finite(device):
    model = smalt.Model(2, 3, config(mlp(16, 1), loss="L1"), device)
    before, (x, y) = model.params, batch(0)
    y[3, 1] = np.inf
    model.train_step(x, y)
    assert model.skipped_steps == 1
    assert np.array_equal(model.params, before)
