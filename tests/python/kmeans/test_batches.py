"""smalt.kmeans: a batch is its problems' separate fits, and each of those is exact."""

import signal
import time
import warnings

import numpy as np
import pytest
import sklearn.cluster
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

import smalt
from kmeans.support import (
    a_few_roundings,
    assert_exact,
    assert_means,
    assert_same_fit,
    blobs,
    run_python,
    sized,
    within,
)
from smalt import _core, _interop
from smalt.sklearn import KMeans, SphericalKMeans

pytestmark = pytest.mark.usefixtures("on_device")

PROPERTY = settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def problems(count, rows, columns, dtype=np.float32):
    return np.stack([blobs(rows, columns, dtype, seed=seed) for seed in range(count)])


def part(value, problem, dimensions):
    return value[problem] if np.ndim(value) > dimensions else value


def alone(X, k, problem, init="k-means++", sample_weight=None, **options):
    weights = part(sample_weight, problem, 1)
    return smalt.kmeans(
        X[problem], k, init=part(init, problem, 2), sample_weight=weights, **options
    )


def assert_same_bits(batch, problem, single):
    assert batch.centroids[problem].tobytes() == single.centroids.tobytes()
    assert np.array_equal(batch.labels[problem], single.labels)
    assert (batch.inertia[problem], batch.n_iter[problem]) == (single.inertia, single.n_iter)


def assert_separate_fits(X, k, which=None, **options):
    batch = smalt.kmeans(X, k, **options)
    for problem in range(len(X)) if which is None else which:
        assert_same_bits(batch, problem, alone(X, k, problem, **options))
    return batch


def launches(report, name):
    return sum(kernel.launches for kernel in report.kernels if name in kernel.name)


def assert_like_estimator(
    X, k, batch, kind=KMeans, sample_weight=None, init="k-means++", **options
):
    """The host drives the estimator's fit, so it shares no decision with a small problem's."""
    for problem, rows in enumerate(X):
        model = kind(k, init=part(init, problem, 2), n_init=1, **options)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Number of distinct clusters")
            model.fit(rows, sample_weight=part(sample_weight, problem, 1))
        assert np.array_equal(batch.labels[problem], model.labels_)
        assert batch.centroids[problem].tobytes() == model.cluster_centers_.tobytes()
        assert batch.n_iter[problem] == model.n_iter_
        assert batch.inertia[problem] == pytest.approx(model.inertia_, a_few_roundings(X.dtype))


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("n_init", [1, 4])
def test_each_problem_is_scikit_learns_fit(device, variant, init, n_init):
    X = problems(3, sized(device, 1500, 70), 3, np.float64)
    weights = np.random.default_rng(0).uniform(0.1, 2, X.shape[:2])
    options = {"init": init, "n_init": n_init, "tol": 1e-3}
    with smalt.profile() as report:
        fit = smalt.kmeans(X, 6, sample_weight=weights, seed=7, **options)
    assert launches(report, "IterateFits") >= 1
    assert not launches(report, "UpdateCentres")
    for problem, rows in enumerate(X):
        stock = sklearn.cluster.KMeans(6, random_state=7, **options)
        with threadpool_limits(1):
            stock.fit(rows, sample_weight=weights[problem])
        assert np.array_equal(fit.labels[problem], stock.labels_)
        np.testing.assert_allclose(fit.centroids[problem], stock.cluster_centers_, atol=1e-12)
        assert fit.inertia[problem] == pytest.approx(stock.inertia_, 1e-12)
        assert fit.n_iter[problem] == stock.n_iter_


@st.composite
def batches(draw, device):
    """Problems chosen to have ties, empty clusters, rows without weight and extreme scales."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    count, rows = draw(st.integers(1, 3)), draw(st.integers(1, sized(device, 700, 40)))
    # A GPU compiles for each width.
    columns = draw(st.sampled_from(sized(device, [1, 3, 40], [1, 3])))
    k = min(rows, draw(st.sampled_from(sized(device, [1, 2, 7, 20], [1, 2, 5]))))
    dtype = draw(st.sampled_from([np.float32, np.float32, np.float64]))
    if not _core.find_device(device).has_float64:
        dtype = np.float32
    X = rng.standard_normal((count, rows, columns))
    for values in X:
        kind = draw(st.sampled_from(["normal", "grid", "few", "offset", "large", "small", "wide"]))
        if kind == "grid":
            values[:] = np.rint(values)
        elif kind == "few":
            values[:] = values[rng.integers(min(rows, 3), size=rows)]
        elif kind == "offset":
            values += 1e4
        elif kind == "wide":
            values *= 10.0 ** rng.integers(-20, 20, (rows, 1))
        elif kind != "normal":
            values *= 1e15 if kind == "large" else 1e-25
        values[0] += not values[0].any()  # The cosine metric needs a direction.
    X = X.astype(dtype)
    options = {
        "max_iter": draw(st.sampled_from([1, 3, 50])),
        "tol": draw(st.sampled_from([0, 1e-4, 0.05])),
        "metric": draw(st.sampled_from(["euclidean", "cosine"])),
        "seed": draw(st.integers(0, 9)),
        "init": draw(st.sampled_from(["k-means++", "random", "given", "repeated"])),
    }
    is_random = options["init"] == "random"
    if is_random:
        X[:, :k, 0] += ~X[:, :k].any(axis=2)
    if options["init"] in ("given", "repeated"):
        chosen = np.arange(k) // (2 if options["init"] == "repeated" else 1)
        options["init"] = np.where(X[:, chosen].any(axis=2, keepdims=True), X[:, chosen], X[:, :1])
    else:
        options["n_init"] = draw(st.sampled_from([1, 3]))
    if draw(st.booleans()):
        weights = rng.choice([0, 0.3, 1, 7], (count, rows)).astype(dtype)
        weights[:, : k if is_random else 1] = 1
        options["sample_weight"] = weights
    return X, k, options


def test_a_batch_has_the_bits_of_separate_fits_and_exact_labels(device):
    @settings(PROPERTY, max_examples=sized(device, 150, 12))
    @given(batches(device))
    def check(case):
        X, k, options = case
        fit = assert_separate_fits(X, k, **options)
        for problem, rows in enumerate(X):
            centroids, labels = fit.centroids[problem], fit.labels[problem]
            weights = options.get("sample_weight", np.ones(X.shape[:2]))[problem]
            rounding = a_few_roundings(X.dtype)
            if options["metric"] == "euclidean":
                squares = assert_exact(rows, centroids, labels)
                assert fit.inertia[problem] == pytest.approx(weights @ squares, 4 * rounding, 0)
                continue
            wide = rows.astype(np.longdouble)
            lengths = np.sqrt((wide**2).sum(axis=1, keepdims=True))
            assert not labels[lengths[:, 0] == 0].any()
            cosines = wide / np.where(lengths > 0, lengths, 1) @ centroids.T
            assert (cosines[np.arange(len(rows)), labels] >= cosines.max(axis=1) - rounding).all()
            np.testing.assert_allclose(np.linalg.norm(centroids, axis=1), 1, rtol=rounding)

    check()


def test_the_device_decides_as_the_host_does(device):
    @settings(PROPERTY, max_examples=sized(device, 100, 8))
    @given(batches(device))
    def check(case):
        X, k, options = case
        options.pop("n_init", None)
        if isinstance(options["init"], str):
            # Where masses or distances tie, their rounding decides, and that differs.
            options["init"] = smalt.kmeans(X, k, **options | {"max_iter": 1}).centroids
        fit = smalt.kmeans(X, k, **options)
        kind = SphericalKMeans if options.pop("metric") == "cosine" else KMeans
        options["random_state"] = options.pop("seed")
        assert_like_estimator(X, k, fit, kind, **options)

    check()


@pytest.mark.parametrize("columns", [2, 70])
@pytest.mark.parametrize("init", ["k-means++", "random", "with empty clusters"])
def test_bits_do_not_depend_on_how_many_groups_share_a_problem(device, variant, columns, init):
    """A problem by itself is spread over the device, and one of many has a group to itself."""
    if device == "emu" and columns > 2:
        pytest.skip("too large to emulate")
    count = 2 * _core.find_device(device).compute_units
    X = problems(count, sized(device, 12_000 if count > 100 else 3000, 520) // columns * 2, columns)
    if init == "with empty clusters":
        init = np.concatenate([X[:, :3], X[:, :2] + 1000], axis=1)
    iterations = sized(device, 20, 2)
    assert_separate_fits(X, 5, [0, count - 1], init=init, max_iter=iterations, seed=1)


def test_small_problems_take_one_launch_for_each_stage(device, variant):
    X = problems(sized(device, 600, 3), 64, 1)
    with smalt.profile() as report:
        fit = smalt.kmeans(X, 4, tol=0, seed=0)
    assert [kernel.launches for kernel in report.kernels] == [1] * 4
    assert len(set(fit.n_iter)) > 1
    for problem in (0, -1):
        assert_means(X[problem], fit.labels[problem], fit.centroids[problem])
    if variant == "tuned" and device.startswith(("cpu", "cuda")):
        assert {k.variant for k in report.kernels if "IterateFits" in k.name} != {"portable"}


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_large_problems_are_ordinary_fits_side_by_side(device, metric):
    if device == "emu":
        pytest.skip("too large to emulate")
    X = np.random.default_rng(0).standard_normal((2, 260, 4100)).astype(np.float16)
    with smalt.profile() as report:
        fit = assert_separate_fits(X, 256, init=X[:, :256], max_iter=2, metric=metric)
    assert not launches(report, "IterateFits")
    kind = SphericalKMeans if metric == "cosine" else KMeans
    X = X.astype(np.float32)
    assert_like_estimator(X, 256, fit, kind, init=X[:, :256], max_iter=2)


@pytest.mark.huge
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("columns", "k"), [(8, 256), (128, 1000), (128, 64), (200, 300)])
def test_wide_problems_share_the_tensor_cores(device, columns, k, metric):
    if not device.startswith("cuda"):
        pytest.skip("only CUDA has this search")
    X = problems(5, 9001, columns, np.float16)
    init = X[:, :k].astype(np.float32)
    init[1, -3:] = 1000 if metric == "euclidean" else init[1, 0]  # Empty clusters.
    options = {"init": init, "max_iter": 4}
    with smalt.profile() as report:
        fit = smalt.kmeans(
            _interop.to_device(X, _core.find_device(device)), k, metric=metric, **options
        )
    assert launches(report, "TensorSearch") == 5
    fit = smalt.Clustering(*map(_interop.to_numpy, vars(fit).values()))
    assert_same_bits(fit, 1, alone(X, k, 1, metric=metric, **options))
    kind = SphericalKMeans if metric == "cosine" else KMeans
    assert_like_estimator(X[:2].astype(np.float32), k, fit, kind, **options)


@pytest.mark.huge
def test_a_problem_of_ties_leaves_the_others_together(device):
    if not device.startswith("cuda"):
        pytest.skip("only CUDA has this search")
    X = problems(3, 20_000, 256)
    X[1] = np.eye(256)[np.arange(20_000) % 256]
    with smalt.profile() as report:
        fit = assert_separate_fits(X, 128, init=X[:, :128], max_iter=2)
    assert launches(report, "UpdateCentres") == 2 * fit.n_iter[1]
    assert_like_estimator(X, 128, fit, init=X[:, :128], max_iter=2)


def test_an_unusual_problem_leaves_the_others_together(device):
    X = problems(3, sized(device, 400, 60), 2)
    X[1, 5] = 9.96921e36  # A fill value.
    with smalt.profile() as report:
        fit = smalt.kmeans(X, 4, seed=0)
    assert launches(report, "IterateFits")
    assert launches(report, "UpdateCentres")
    assert_like_estimator(X, 4, fit, random_state=0)


@pytest.mark.parametrize("kind", [KMeans, SphericalKMeans])
@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("largest", [1, 9.96921e36])
def test_the_estimators_starts_run_as_a_batch(device, kind, init, largest, capsys):
    """With `verbose` they run in turn. So they do, from the same seeds, beside a fill value."""
    X = with_value(blobs(sized(device, 500, 50), 3, np.float32), (5, 0), largest)
    weights = np.arange(len(X)) % 3
    states = [np.random.RandomState(0), np.random.RandomState(0)]
    with smalt.profile() as report:
        together = kind(4, init=init, n_init=3, random_state=states[0]).fit(X, None, weights)
    assert launches(report, "SurveyProblems")
    if largest == 1:
        assert not launches(report, "UpdateCentres")
    in_turn = kind(4, init=init, n_init=3, random_state=states[1], verbose=1).fit(X, None, weights)
    assert capsys.readouterr().out.count("Initialization complete") == 3
    assert_same_fit(together, in_turn)
    assert together.inertia_ == in_turn.inertia_
    assert states[0].random_sample() == states[1].random_sample()


def subspaces(matrix, width):
    return matrix.reshape(len(matrix), -1, width).swapaxes(0, 1)


def assert_same_fields(found, expected, to_numpy=np.asarray):
    for name, field in vars(found).items():
        np.testing.assert_array_equal(to_numpy(field), getattr(expected, name), strict=True)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
def test_views_of_one_matrix_are_their_copies(device, dtype, width):
    view = subspaces(abs(9 * blobs(sized(device, 300, 30), 6)).astype(dtype), width)
    expected = smalt.kmeans(view.astype(np.float32, order="C"), 3, max_iter=2, seed=0)
    assert_same_fields(smalt.kmeans(view, 3, max_iter=2, seed=0), expected)


def test_results_stay_on_the_device(device):
    X, found = problems(2, 40, 3), _core.find_device(device)
    if not found.has_float64:
        pytest.skip("its inertia is float32")
    fit = smalt.kmeans(_interop.to_device(X, found), 3, seed=0)
    assert {field.device for field in vars(fit).values()} == {found}
    assert_same_fields(fit, smalt.kmeans(X, 3, seed=0), _interop.to_numpy)


@pytest.mark.parametrize(("width", "k"), [(3, 4), (4100, 256)])
def test_tensors_give_tensors(device, width, k):
    if not device.startswith(("cpu", "cuda")):
        pytest.skip("PyTorch may not have this device")
    torch = pytest.importorskip("torch")
    matrix = torch.from_numpy(blobs(300, 2 * width)).to(device, torch.bfloat16)
    X, weights = subspaces(matrix, width), torch.arange(600, device=device).view(2, 300)
    fit = smalt.kmeans(X, k, init=X[:, :k], sample_weight=weights, max_iter=2)
    assert {field.device for field in vars(fit).values()} == {X.device}
    X, weights = X.float().cpu().numpy(), weights.cpu().numpy()
    expected = smalt.kmeans(X, k, init=X[:, :k], sample_weight=weights, max_iter=2)
    assert_same_fields(fit, expected, lambda tensor: tensor.cpu().numpy())


def test_a_budget_cuts_the_batch_into_slices(device):
    X = problems(sized(device, 60, 8), sized(device, 500, 30), 2).astype(np.float16)
    whole = smalt.kmeans(X, 3, max_iter=3, seed=0)
    with within(sized(device, 400_000, 20_000), device), smalt.profile() as report:
        sliced = smalt.kmeans(X, 3, max_iter=3, seed=0)
    assert launches(report, "ChooseStarts") > 1
    assert_same_fields(sliced, whole)


def test_memory_grows_in_proportion_to_the_problems(device):
    if device == "emu":
        pytest.skip("too large to emulate")
    found, X = _core.find_device(device), problems(200, 256, 3)

    def peak(count):
        _core.reset_peak_memory(found)
        before = _core.memory_stats(found).in_use
        smalt.kmeans(X[:count], 8, max_iter=2, seed=0)
        return _core.memory_stats(found).peak_in_use - before

    assert 0 < peak(200) <= 11 * peak(20)


@pytest.mark.parametrize(("rows", "k"), [(2000, 64), (50_000, 1000)])
def test_a_signal_ends_a_batch(device, rows, k):
    """Uninterrupted, these would take minutes."""
    if device == "emu":
        pytest.skip("too large to emulate")
    X = np.broadcast_to(blobs(rows, 3, np.float32), (20_000_000 // rows, rows, 3))
    smalt.kmeans(X[:2], k, init="random", n_init=2, max_iter=1)  # Compiles.
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    started = time.process_time()
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            smalt.kmeans(X, k, init="random", n_init=50, tol=0)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert time.process_time() - started < 2 * smalt.settings.num_threads + 2


def test_numpy_is_all_that_it_needs():
    script = "import smalt, sys; smalt.kmeans([[0], [1], [5]], 2); print(*sys.modules)"
    loaded = run_python("-c", script, SMALT_DEVICE="cpu").split()
    assert not {"sklearn", "scipy", "torch"} & set(loaded)


def test_weights_and_centroids_can_serve_every_problem(device):
    X = problems(2, 50, 2)
    weights, init = np.arange(50), X[0, :3].tolist()
    fit = assert_separate_fits(X, 3, init=init, sample_weight=weights, n_init=5)
    assert fit.centroids.dtype == np.float32
    assert_like_estimator(X, 3, fit, init=np.float32(init), sample_weight=np.float32(weights))


def test_one_problem_and_none(device):
    X = blobs(40, 2, np.float32)
    fit = smalt.kmeans(X, 3, seed=0)
    assert (fit.centroids.shape, fit.labels.shape) == ((3, 2), (40,))
    assert (type(fit.inertia), type(fit.n_iter)) == (float, int)
    assert_same_bits(smalt.kmeans([X, X], 3, seed=0), 1, fit)
    none = smalt.kmeans(np.empty((0, 40, 2), np.float32), 3)
    assert [field.shape for field in vars(none).values()] == [(0, 3, 2), (0, 40), (0,), (0,)]


def with_value(array, index, value):
    changed = np.array(array)
    changed[index] = value
    return changed


X3 = problems(4, 20, 2)
ONES = np.ones((4, 20))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": [X3[0], X3[1], X3[2, :7]]}, r"problem 2: X has shape \(7, 2\).* \(20, 2\)"),
        ({"X": np.array([X3[0], X3[1, :9]], object)}, r"problem 1: X has shape \(9, 2\)"),
        ({"X": with_value(X3, np.s_[2:, 3, 1], np.nan)}, "problem 2: .*NaN.* column 1"),
        ({"X": with_value(X3, (3, 19, 0), -np.inf)}, "problem 3: .*infinity"),
        ({"k": 21}, "problem 0: n_samples=20 .* n_clusters=21"),
        ({"init": X3[:, :3, :1]}, r"problem 0: init has shape \(4, 3, 1\); give \(4, 3, 2\)"),
        ({"init": X3[:2, :3]}, r"problem 2: init has shape \(2, 3, 2\)"),
        ({"init": [X3[0, :3], X3[1, :3, :1]] * 2}, r"problem 1: init has shape \(3, 1\)"),
        ({"init": with_value(X3[:, :3], (1, 2, 0), np.nan)}, "problem 1: .*nan"),
        ({"init": with_value(X3[:, :3], (3, 1), 0), "metric": "cosine"}, "problem 3: centre 1"),
        ({"X": with_value(X3, 1, 0), "metric": "cosine"}, "problem 1: every row .* zeros"),
        ({"sample_weight": ONES[:, :19]}, r"problem 0: sample_weight has shape \(4, 19\)"),
        ({"sample_weight": [ONES[0]] * 3 + [[1, 1]]}, r"problem 3: sample_weight .* \(2,\)"),
        ({"sample_weight": with_value(ONES, (1, 4), np.nan)}, "problem 1: .*sample_weight.*NaN"),
        ({"sample_weight": with_value(ONES, 2, 0)}, "problem 2: .*non-zero"),
        ({"sample_weight": with_value(ONES, (3, 0), -1)}, "problem 3: .*negative"),
        (
            {"sample_weight": with_value(ONES, np.s_[1, 2:], 0), "init": "random"},
            "problem 1: only 2 rows",
        ),
        ({"X": X3[0, 0]}, r"X has shape \(2,\)"),
        ({"X": X3[:, :, :0]}, "problem 0: the number of columns is 0"),
        ({"k": 0}, "k is 0"),
        ({"n_init": 0}, "n_init is 0"),
        ({"max_iter": -1}, "max_iter is -1"),
        ({"tol": float("nan")}, "tol is nan"),
        ({"seed": -1}, "seed is -1"),
        ({"init": "kmeans"}, "init is 'kmeans'"),
        ({"metric": "l1"}, "metric is 'l1'"),
    ],
)
def test_bad_input_names_the_problem_and_the_value(device, arguments, message):
    with pytest.raises(ValueError, match=message):
        smalt.kmeans(**{"X": X3, "k": 3, "max_iter": 1} | arguments)


def test_the_first_bad_problem_is_named_among_large_ones(device):
    if device == "emu":
        pytest.skip("too large to emulate")
    X = np.random.default_rng(0).random((5, 260, 4100), np.float32)
    X[3:, 0, 5] = np.nan
    with pytest.raises(ValueError, match=r"problem 3: .*NaN.* column 5"):
        smalt.kmeans(X, 256, init=X[0, :256], max_iter=1)
