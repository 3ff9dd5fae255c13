"""The learning rate, weighted losses, and backward passes from the caller's gradient."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import smalt
from networks import reference
from networks.support import (
    DATA,
    IDENTITY,
    PRECISIONS,
    TOLERANCE,
    config,
    error,
    grid,
    make_model,
    mlp,
    uniform,
)

SMALL = mlp(16, 1)
ROWS = 24
X, Y = uniform(ROWS, 2), uniform(ROWS, 3, seed=1)
SGD = {"otype": "SGD", "learning_rate": 1, "l2_reg": 0}


def adam(rate, **keys):
    return {"otype": "Adam", "learning_rate": rate} | keys


def small_model(device, optimizer=None, encoding=None):
    settings = config(SMALL, encoding or grid(3), optimizer=optimizer or adam(1e-2))
    return make_model(2, 3, settings, device, deterministic=True)[0]


def gradient_of_step(model, scale=1):
    """What the optimizer, which must be SGD, was given."""
    before = model.params.astype(np.float64)
    model.learning_rate = 1 / scale
    model.step()
    return (before - model.params) * scale


def float64(values):
    return torch.tensor(values).double().requires_grad_()


def decaying(rate):
    schedule = {"decay_start": 1, "decay_interval": 1, "decay_base": 0.5}
    nested = adam(rate, non_matrix_learning_rate_factor=3)
    return {"otype": "EMA", "nested": {"otype": "ExponentialDecay", "nested": nested} | schedule}


def composite(rate):
    parts = [adam(0), SGD | {"learning_rate": rate}, adam(rate / 4)]
    return {"otype": "Composite", "nested": [p | {"n_params_to_optimize": 200} for p in parts]}


@pytest.mark.parametrize(
    "optimizer", [decaying, composite, lambda rate: {"otype": "Novograd", "learning_rate": rate}]
)
def test_a_new_learning_rate_acts_as_the_config_s_would(optimizer, device):
    changed, configured = (small_model(device, optimizer(rate)) for rate in (0.004, 0.008))
    assert changed.learning_rate == 0.004
    changed.learning_rate *= 2
    for model in (changed, configured) * 2:
        model.train_step(X, Y)
    assert_array_equal(changed.params, configured.params)
    changed.learning_rate = 0
    changed.train_step(X, Y)
    assert_array_equal(changed.params, configured.params)


@pytest.mark.parametrize("loss", ["L1", "RelativeL2Luminance"])
@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 3)])
def test_weights(loss, shape, device):
    model, network = make_model(2, 3, config(SMALL, grid(2), loss), device)
    weights = np.floor(3 * uniform(*shape, seed=2))
    each = np.broadcast_to(weights.reshape(ROWS, -1), Y.shape)
    params = float64(model.params)
    outputs = network(torch.tensor(X).double(), params)
    floor = (outputs.detach() @ outputs.new_tensor([0.299, 0.587, 0.114]))[:, None] ** 2 + 0.01
    errors = outputs - torch.tensor(Y)
    expected = (torch.tensor(each) * (errors.abs() if loss == "L1" else errors**2 / floor)).mean()
    y = np.where(each == 0, np.nan, Y)
    assert error(model.gradients(X, y, weights), torch.autograd.grad(expected, params)[0]) < 2e-5
    given = weights.astype(np.int64) if loss == "L1" else smalt.array(weights, device=device)
    assert float(model.train_step(X, y, weights=given)) == pytest.approx(expected.item(), 2e-5)
    assert (model.steps, model.skipped_steps) == (1, 0)


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("scale", [1e-25, 1, 1e18])
@pytest.mark.parametrize(
    "parts",
    [
        pytest.param((SMALL, grid(2)), id="grid"),
        pytest.param((SMALL, IDENTITY), id="identity", marks=pytest.mark.slow),
        pytest.param((mlp(128, 3), IDENTITY), id="split", marks=pytest.mark.slow),
        pytest.param((mlp(256, 2), IDENTITY), id="wide", marks=pytest.mark.slow),
    ],
)
def test_backward_adds_up_gradients_of_any_size(parts, scale, precision, device):
    model, network = make_model(2, 3, config(*parts, optimizer=SGD), device, precision)
    x, params, dy = float64(X), float64(model.params), (Y - 0.5) * np.float32(scale)
    expected = torch.autograd.grad(network(x, params), (x, params), torch.tensor(dy).double())
    dx = np.full_like(X, np.nan)
    for part in (slice(9), slice(9, None)):
        model.backward(X[part], dy[part], dx[part])
    assert error(dx, expected[0]) < TOLERANCE[precision]
    assert error(gradient_of_step(model, scale), expected[1]) < TOLERANCE[precision]
    assert (model.steps, model.skipped_steps) == (1, 0)


def test_two_models_chain_into_one_field(device):
    first, inner = make_model(2, 4, config(SMALL, grid(2), optimizer=SGD), device)
    second, outer = make_model(3, 3, config(SMALL, optimizer=SGD), device)
    params = float64(first.params), float64(second.params)
    outputs = outer(inner(torch.tensor(X).double(), params[0])[:, 1:], params[1])
    expected = torch.autograd.grad(reference.loss("L2", outputs, torch.tensor(Y).double()), params)

    features = first.forward(smalt.array(X, device=device))
    gradients = smalt.zeros(features.shape, device=device)
    dy = 2 * (second.forward(features[:, 1:]).numpy() - Y) / Y.size
    second.backward(features[:, 1:], dy, gradients[:, 1:])
    first.backward(X, gradients)
    assert error(gradient_of_step(first, 0.01), expected[0]) < 2e-5
    assert error(gradient_of_step(second, 0.01), expected[1]) < 2e-5


def test_dx_may_be_narrow_or_overlap_the_other_arrays(device):
    model = make_model(3, 3, config(SMALL, grid(2)), device)[0]
    expected = np.empty_like(Y)
    model.backward(Y, 1 - Y, expected)
    for which in range(3):
        arrays = [smalt.array(values, device=device) for values in (Y, 1 - Y, np.float16(Y))]
        model.backward(*arrays[:2], arrays[which])
        assert_array_equal(arrays[which].numpy(), expected.astype(arrays[which].dtype))


def test_forward_uses_the_trained_weights_and_a_call_their_average(device):
    model, plain = small_model(device, decaying(0.1)), small_model(device)
    for _ in range(2):
        model.train_step(X, Y)
    plain.params = model.params
    assert_array_equal(model.forward(X), plain(X))
    assert error(model(X), plain(X)) > 1e-3


def test_a_step_takes_the_sum_once_and_train_step_takes_it_too(device):
    model = small_model(device, SGD)
    start, own = model.params, model.gradients(X, Y)
    model.backward(X[:0], Y[:0])
    model.step()
    assert model.steps == 0
    model.backward(X, 2 * (model(X) - Y) / Y.size)
    assert_array_equal(model.gradients(X, Y), own)
    model.train_step(X, Y)
    model.step()
    assert model.steps == 1
    assert error(start - model.params, 2 * own) < 2e-5


def test_levels_that_were_in_use_for_part_of_a_sum_are_stepped_and_cleared(device):
    model = small_model(device)
    history = [model.params[-100:]]
    model.backward(X, Y)
    for levels in (1, None):
        model.max_level = levels
        model.backward(X, 0 * Y)
        model.step()
        history.append(model.params[-100:])
    assert (history[0] != history[1]).any()
    assert_array_equal(history[1], history[2])


def test_one_bad_gradient_skips_the_whole_step_and_no_other(device):
    model, clean = small_model(device), small_model(device)
    for dy in (Y, Y * np.float32([1, np.nan, 1]), Y):
        model.backward(X, dy)
    model.step()
    for each in (model, clean):
        each.backward(X, Y)
        each.step()
    assert (model.steps, model.skipped_steps) == (1, 1)
    assert_array_equal(model.params, clean.params)


@pytest.mark.parametrize("cause", ["x or dy", "row 1 of weights"])
def test_a_stall_names_its_cause(cause, device):
    model = smalt.Model(1, 1, config(mlp(16, 0)), device)
    x, y, weights = np.float32([[[0], [1]], [[np.nan], [0]], [[0], [np.inf]]])

    def train():
        for _ in range(102):
            if "weights" in cause:
                model.train_step(x, y, weights)
            else:
                model.backward(x, y)
                model.step()
            model.device.synchronize()

    with pytest.raises(FloatingPointError, match=cause):
        train()


SUMMED = {
    "otype": "Composite",
    "reduction": "Sum",
    "nested": [
        part | {"dims_to_encode_begin": 0, "n_dims_to_encode": 2}
        for part in (grid(4, n_features_per_level=1), grid(2))
    ],
}


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("encoding", [grid(3), SUMMED], ids=["grid", "summed"])
def test_replays_follow_the_settings_and_give_the_bits_of_calls(encoding, device):
    x, y, weights = (smalt.array(values, device=device) for values in (X, Y, X[:, 0]))
    results = []
    for record in (smalt.record, lambda call: (call(), call(), call)[2]):
        model, dx = (
            small_model(device, decaying(0.1), encoding),
            smalt.zeros(X.shape, device=device),
        )
        model.max_level = 1
        add = record(lambda model=model, dx=dx: model.backward(x, y, dx))
        step = record(model.step)
        train = record(lambda model=model: (model.train_step(x, y, weights), model(x)))
        for levels, rate in ((None, 0.3), (0, 0.2), (2, 0.5)):
            model.max_level, model.learning_rate = levels, rate
            add()
            step()
            add()
            loss, outputs = train()
        results.append([model.steps, float(loss), outputs.numpy(), dx.numpy(), model.params])
    assert results[0][0] == 9
    for replayed, called in zip(*results, strict=True):
        assert_array_equal(replayed, called)


def test_a_setting_that_a_step_makes_is_replayed(device):
    model = small_model(device)
    graph = smalt.record(lambda: setattr(model, "learning_rate", 0))
    model.learning_rate = 1
    graph()
    before = model.params
    model.train_step(X, Y)
    assert model.learning_rate == 0
    assert_array_equal(model.params, before)


def test_a_copy_resumes_in_the_middle_of_a_sum(device, tmp_path):
    model = small_model(device, decaying(0.1))
    size = len(pickle.dumps(model))
    model.learning_rate = 0.0123
    model.backward(X, Y)
    model.save(tmp_path / "all")
    model.save(tmp_path / "weights", weights_only=True)
    assert smalt.Model.load(tmp_path / "weights", device).learning_rate == 0.1
    copies = [smalt.Model.load(tmp_path / "all", device), copy.deepcopy(model)]
    for each in (model, *copies):
        each.step()
        assert (each.steps, each.learning_rate) == (1, 0.0123)
        assert_array_equal(each.params, model.params)
    assert len(pickle.dumps(model)) == size


def test_a_file_of_version_3_keeps_its_rate_and_its_sum(device):
    """It is one matrix of zeros under SGD, after backward([[1, 2]], [[3]])."""
    model = smalt.Model.load(DATA / "models" / "version3.safetensors", device)
    model.step()
    assert model.learning_rate == 0.25
    assert model.params[:3].tolist() == [-0.75, -1.5, -0.75]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda m: setattr(m, "learning_rate", -1), ValueError, "learning_rate is -1"),
        (lambda m: setattr(m, "learning_rate", np.nan), ValueError, "learning_rate is nan"),
        (lambda m: setattr(m, "learning_rate", 1e39), ValueError, "give a finite number"),
        (lambda m: setattr(m, "learning_rate", "1"), TypeError, "learning_rate is a str"),
        (lambda m: m.train_step(X, Y, weights=X), ValueError, r"24 rows of 2; give shape \(24,\)"),
        (lambda m: m.train_step(X, Y, weights=Y[1:, 0]), ValueError, "weights has 23 rows"),
        (lambda m: m.backward(X, X), ValueError, r"dy has shape \(24, 2\)"),
        (lambda m: m.backward(X, Y, Y.copy()), ValueError, r"dx has shape \(24, 3\)"),
        (lambda m: m.backward(X, Y, X.tolist()), TypeError, "dx is a list"),
        (lambda m: m.backward(X, Y, np.float64(X)), TypeError, "dx has dtype float64"),
    ],
)
def test_a_refused_call_loses_nothing(call, kind, message):
    model, clean = small_model("cpu"), small_model("cpu")
    for each in (model, clean):
        each.backward(X, Y)
    with pytest.raises(kind, match=message):
        call(model)
    for each in (model, clean):
        each.step()
    assert_array_equal(model.params, clean.params)
