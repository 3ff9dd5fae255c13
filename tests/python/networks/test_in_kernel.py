"""Networks that a user's kernel calls give what the model itself gives."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalt
from networks.support import IDENTITY, TOLERANCE, config, error, grid, is_emulated, mlp, uniform
from smalt._bench import in_kernel

evaluate = smalt.load_kernel(Path(in_kernel.__file__).with_suffix(".hpp"), "Evaluate")

# Each member finishes after its own number of turns, and two members of one type differ.
ITERATE = """
constexpr int kDims = 2;
struct Iterate {
  smalt::Network<kDims, 2> first, second;
  smalt::View<const int> turns;
  smalt::StridedView<float, 2> x;

  void operator()(smalt::Group& group) const {
    for (const auto i : group.padded_items(turns.size())) {
      const bool exists = i < turns.size();
      smalt::Floats<2> point{};
      if (exists) point = {x(i, 0), x(i, 1)};
      for (int left = exists ? turns[i] : 0; group.team_any(left > 0); --left) {
        const auto next = second(group, first(group, point, left > 0), left > 0);
        if (left > 0) point = next;
        if (left <= 0) point[0] += next[0] + next[1];
      }
      for (int d = 0; d < 2 && exists; ++d) x(i, d) = point[d];
    }
  }
};"""

# The points wait in the scratchpad while the networks run.
SHARING = """
struct Sharing {
  smalt::View<int> capacity;
  smalt::Network<2, 2> first;
  smalt::StridedView<float, 2> x;
  smalt::Network<2, 2> second;

  void operator()(smalt::Group& group) const {
    const auto bytes = group.scratch_capacity<char>();
    if (group.index() == 0 && group.rank() == 0) {
      capacity[0] = bytes;
      capacity[1] = group.size();
    }
    const auto kept = group.scratch<float>(group.size());
    for (const auto i : group.padded_items(x.size(0))) {
      const bool exists = i < x.size(0);
      const auto point = smalt::load_row<2>(group, x, i, exists);
      kept[group.rank()] = point[0];
      auto result = second(group, first(group, point, exists), exists);
      result[1] += kept[group.rank()];
      smalt::store_row(group, x, i, result, exists);
    }
  }
};"""

# With `racing`, it takes the call for a barrier. Otherwise members leave the loop one by one.
CARELESS = """
struct Careless {
  smalt::Network<1, 1> network;
  smalt::View<float> x;
  bool racing;

  void operator()(smalt::Group& group) const {
    for (const auto i : group.items(x.size())) {
      x[i] = network(group, {x[i]})[0];
      if (racing && network(group, {0})[0] < 9) x[i ^ 1] = 0;
    }
  }
};"""


def part(encoding, dims):
    return encoding | {"n_dims_to_encode": dims}


def composite(*parts, **keys):
    return {"otype": "Composite", "nested": list(parts)} | keys


HARMONICS = {"otype": "SphericalHarmonics", "degree": 3}
FREQUENCY = {"otype": "Frequency", "n_frequencies": 2}
EVERYTHING = composite(
    part({"otype": "Identity", "scale": 2, "offset": -1}, 1),
    part(grid(3, input_bounds=[[-1, 0], [2, 1]], interpolation="Smoothstep"), 2),
    part(composite(part(FREQUENCY, 1), part(grid(2), 1), reduction="Product"), 2),
    part({"otype": "OneBlob", "n_bins": 4}, 1),
    part({"otype": "TriangleWave", "n_frequencies": 3}, 1),
    part(HARMONICS, 3),
)
UNEVEN = {"n_neurons": [19, 9], "skip_connections": [1], "use_biases": True}
AVERAGED = {"otype": "EMA", "decay": 0.5, "nested": {"otype": "Adam", "learning_rate": 0.05}}
ACTIVATIONS = "LeakyReLU Exponential Sigmoid Tanh Sine SiLU Softplus Squareplus None".split()  # noqa: SIM905

# Inputs, outputs, network and encoding.
MODELS = {
    "field": (3, 16, mlp(64, 1), grid(16, per_level_scale=1.3)),
    "deep": (3, 1, mlp(64, 9), IDENTITY),
    "wide": (5, 4, mlp(256, 3, skip_connections=[2, 3]), FREQUENCY),
    "square": (32, 33, mlp(128, 2), IDENTITY),
    "linear": (2, 9, mlp(16, 0, use_biases=True), {"otype": "OneBlob", "n_bins": 16}),
    "siren": (2, 3, mlp(32, 2, activation="Sine", sine_frequency=5, use_biases=True), IDENTITY),
    "harmonics": (3, 2, mlp(16, 1), HARMONICS),
    "cache": (9, 3, mlp(32, 1), {"otype": "NRC", "n_frequencies": 3}),
    "sum": (4, 1, mlp(16, 1), composite(part(grid(2), 3), part(FREQUENCY, 1), reduction="Sum")),
    "empty": (3, 1, mlp(16, 1), composite(part({"otype": "Empty"}, 1), part(IDENTITY, 2))),
    "nearest": (2, 1, mlp(16, 1), grid(3, interpolation="Nearest", n_features_per_level=8)),
    "tiled": (4, 2, mlp(16, 1), grid(3, otype="TiledGrid", n_features_per_level=4)),
    "random": (1, 1, mlp(16, 1), grid(9, hash="Rng", log2_hashmap_size=5, n_features_per_level=1)),
    "seven": (7, 1, mlp(16, 1), grid(5)),
} | {
    name: (3, 2, mlp(24, 1, activation=name, output_activation=name), IDENTITY)
    for name in ACTIVATIONS
}


def make_model(inputs, outputs, network, encoding, device, precision="auto", optimizer=None):
    """Its grids and biases are large enough to matter."""
    settings = config(network, encoding, optimizer=optimizer)
    model = smalt.Model(inputs, outputs, settings, device, precision)
    params = model.params
    model.params = np.where(abs(params) <= 1e-4, uniform(len(params), seed=5) - 0.5, params)
    return model


def within_a_kernel(model, x):
    y = np.empty((len(x), model.n_output_dims), np.float32)
    evaluate(model, x, y)
    return y


def assert_agrees(model, x, found=None):
    found = within_a_kernel(model, x) if found is None else found
    assert error(found, model(x)) < TOLERANCE[model.precision]


def rows_for(device):
    return 19 if is_emulated(device) else 1001


def test_a_kernel_follows_its_model(device):
    """Through training, a change of levels, and a recording."""
    model = make_model(10, 3, UNEVEN, EVERYTHING, device, optimizer=AVERAGED)
    points, targets = uniform(rows_for(device), 10), uniform(rows_for(device), 3, seed=1)
    x, y = smalt.array(points, device=device), smalt.zeros(targets.shape, device=device)
    with smalt.profile() as report:
        evaluate(model, x, y)
    assert any("PackForWarps" in k.name for k in report.kernels) == device.startswith("cuda")
    assert_agrees(model, points, y.numpy())
    graph, earlier = smalt.record(lambda: evaluate(model, x, y)), y.numpy()
    for _ in range(2):
        model.train_step(points, targets)
    assert abs(model.inference_params - model.params).max() > 0.01
    for model.max_level in None, 1, 0:
        graph()
        assert error(y.numpy(), earlier) > 0.02
        assert_agrees(model, points, earlier := y.numpy())
        assert_array_equal(within_a_kernel(model, points), earlier)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_architectures(name, device):
    model = make_model(*MODELS[name], device)
    assert_agrees(model, uniform(rows_for(device), model.n_input_dims))


@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("name", ["everything", "field", "square"])
def test_precisions(name, precision, device, variant):
    model = make_model(*MODELS.get(name, (10, 3, UNEVEN, EVERYTHING)), device, precision)
    assert_agrees(model, uniform(rows_for(device), model.n_input_dims))


@pytest.mark.slow
def test_float16_has_the_range_of_float32(device):
    model = make_model(16, 2, mlp(16, 2), IDENTITY, device, "float16")
    exact = make_model(16, 2, mlp(16, 2), IDENTITY, "cpu", "float32")
    x = uniform(40, 16) * np.float32([1, 1e9, 1e-9, 6e4, 1])[np.arange(40) % 5, None]
    x[4, 0], x[9, 3] = np.nan, np.inf
    for scale in 1, 30, 1e6:  # Inputs overflow, then activations, and then weights too.
        model.params = exact.params = exact.params * scale
        found, expected = within_a_kernel(model, x), exact(x)
        assert_array_equal(np.isnan(found).all(1).nonzero()[0], [4, 9])
        errors = np.linalg.norm(np.float64(found) - expected, axis=1)
        assert np.nanmax(errors / np.linalg.norm(np.float64(expected), axis=1)) < 0.02


LONG_POINTS = {
    "looped": (48, 3, mlp(64, 6)),
    "skipping": (40, 20, mlp(32, 3, skip_connections=[2, 3], use_biases=True)),
    "tile by tile": (64, 2, mlp(144, 2)),
    "linear": (48, 9, mlp(16, 0)),
    "in shared memory": (128, 17, mlp(128, 4, use_biases=True)),
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("name", LONG_POINTS)
def test_a_long_point_may_leave_the_range_in_any_layer(name, precision, device):
    model = make_model(*LONG_POINTS[name], IDENTITY, device, precision)
    exact = make_model(*LONG_POINTS[name], IDENTITY, "cpu", "float32")
    rows = 19 if is_emulated(device) else 75
    # Each layer multiplies the sizes, so neighbouring rows overflow in different ones.
    sizes = np.float32([1, 1e9, 1e-9, 6e4, 1e-2, 1e4, 1e3, 1e2, 10])[np.arange(rows) % 9, None]
    x = uniform(rows, model.n_input_dims) * sizes
    x[4, 0], x[9, 33] = np.nan, np.inf
    grown = exact.params * 10
    with_huge_weights = [grown.copy(), grown.copy()]
    with_huge_weights[0][5] = 1e6
    with_huge_weights[1][len(grown) * 7 // 8 :: 7] = 1e6
    for params in grown, *with_huge_weights:
        model.params = exact.params = params
        found, expected = within_a_kernel(model, x), np.float64(exact(x))
        assert_array_equal((~np.isfinite(found)).any(1).nonzero()[0], [4, 9])
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert np.nanmedian(errors) < TOLERANCE[precision]
        assert np.nanmax(errors) < 10 * TOLERANCE[precision]


def test_members_finish_apart_and_chain_two_models(device):
    first = make_model(2, 2, mlp(16, 1), grid(2), device)
    second = make_model(2, 2, mlp(8, 1, output_activation="Sigmoid"), IDENTITY, device)
    x = uniform(rows_for(device), 2)
    turns, expected = np.arange(len(x), dtype=np.int32) % 4, x.copy()
    for turn in range(3):
        expected[turns > turn] = second(first(expected))[turns > turn]
    smalt.Kernel.from_source(ITERATE)(first, second, turns, x)
    assert error(x, expected) < TOLERANCE[first.precision]


def test_large_weights_share_the_scratchpad_with_the_kernel(device, tmp_path):
    if not device.startswith("cuda"):
        pytest.skip("only there are weights staged")
    second = make_model(2, 2, mlp(64, 2, use_biases=True), IDENTITY, device, "float16")
    most = second.device.scratchpad_bytes
    layers = most // 2 // (2 * 128 * 128) + 1  # Together they take over half of it.
    first = make_model(2, 2, mlp(128, layers, use_biases=True), grid(2), device, "float16")
    sharing, points = smalt.Kernel.from_source(SHARING), uniform(100_001, 2)
    results = []
    for wishes, is_staged in [
        ({}, True),
        ({"groups": 3}, True),
        ({"groups": 5000}, False),
        ({"group_size": 64}, False),
        ({"scratch_bytes": most}, False),
    ]:
        x, capacity = points.copy(), np.zeros(2, np.int32)
        asked = wishes.setdefault("scratch_bytes", 1024)
        with smalt.profile() as report:
            sharing(capacity, first, x, second, **wishes)
        report.save_trace(tmp_path / "trace.json")
        launch = json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-1]["args"]
        assert (launch["scratch_bytes"] > asked) == is_staged
        assert launch["groups"] == wishes.get("groups", launch["groups"])
        assert capacity[0] == asked
        results.append(x)
    assert error(x - points[:, :1] * [0, 1], second(first(points))) < TOLERANCE["float16"]
    assert_array_equal(results, [x] * 5)


def test_weights_too_large_to_stage_get_every_register(device):
    """A narrow network needs few registers, so only the launch bounds can limit its groups."""
    if not device.startswith("cuda"):
        pytest.skip("only there are registers budgeted")
    small = make_model(2, 2, mlp(32, 1, use_biases=True), IDENTITY, device, "float16")
    layers = small.device.scratchpad_bytes // (2 * 48 * 48) + 2
    large = make_model(2, 2, mlp(48, layers, use_biases=True), IDENTITY, device, "float16")
    sharing, points = smalt.Kernel.from_source(SHARING), uniform(10_001, 2)
    for first, members in (small, 384), (large, 256):
        x, capacity = points.copy(), np.zeros(2, np.int32)
        sharing(capacity, first, x, small, group_size=384)
        assert capacity[1] == members
        assert error(x - points[:, :1] * [0, 1], small(first(points))) < TOLERANCE["float16"]


def test_the_emulator_reports_misuse():
    careless = smalt.Kernel.from_source(CARELESS)
    with smalt.use_emulator("2x2"):
        model = make_model(1, 1, mlp(16, 0), IDENTITY, "emu")
        careless(model, np.zeros(8, np.float32), False)
        with pytest.raises(RuntimeError, match=r"(?s)divergent call.*<source>:9.*padded_items"):
            careless(model, np.zeros(7, np.float32), False)
        with pytest.raises(RuntimeError, match="data race"):
            careless(model, np.zeros(8, np.float32), True)


def test_a_gpu_is_right_despite_misuse(device):
    if not device.startswith("cuda"):
        pytest.skip("only there do members evaluate together")
    model, x = make_model(1, 1, mlp(16, 1), IDENTITY, device), uniform(45, 1)
    smalt.Kernel.from_source(CARELESS)(model, found := x.copy(), False)
    assert_agrees(model, x, found)


def test_what_cannot_work_is_refused():
    careless, x = smalt.Kernel.from_source(CARELESS), np.zeros(4, np.float32)
    for model, kind, message in [
        (x, TypeError, "'network' is a ndarray; give a smalt.Model"),
        (smalt.Model(1, 2, config(), "cpu"), ValueError, "with 2 outputs; it must have 1"),
        (smalt.Model(1, 1, config(mlp(257, 1)), "cpu"), ValueError, "257 neurons.* hold 256"),
    ]:
        with pytest.raises(kind, match=message):
            careless(model, x, False)
    with pytest.raises(ValueError, match="model on cpu, but the kernel runs on emu"):
        careless(smalt.Model(1, 1, config(), "cpu"), smalt.zeros(4, device="emu"), False)
