"""Pooled k-means++: its distribution, its filters, and how often it reads the rows."""

from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from scipy.stats import chi2
from sklearn.cluster import kmeans_plusplus as stock_kmeans_plusplus

import smalt
from kmeans.support import assert_same_fit, blobs, least_budget, sized, squared_distances
from kmeans.test_dask import watch_requests
from kmeans.test_extremes import greedy_seeds
from kmeans.test_streaming import streamed, within
from smalt import _core, _interop
from smalt.sklearn import KMeans, _dask, kmeans_plusplus
from smalt.sklearn._inputs import Rows

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.fixture
def pooled(monkeypatch):
    """Pools the candidates however small the problem is."""
    monkeypatch.setattr(_core, "KMeans", partial(_core.KMeans, pooled=True))


def seeds_of(X, clusters, weights=None, seed=0):
    return kmeans_plusplus(X, clusters, sample_weight=weights, random_state=seed)[1].tolist()


def launches(report, word):
    return sum(kernel.launches for kernel in report.kernels if word in kernel.name)


def passes(report):
    """How often a filter has read some rows. Every one has "Mark" in its name."""
    return launches(report, "Mark")


def chances_of_pairs(X, weights, clusters, trials):
    """The chance that seeds t and t + 1 of greedy k-means++ are rows i and j, as [t, i, j].

    It follows every set of seeds, which is a mask of bits, together with the latest of them.
    """
    rows = len(X)
    squares = squared_distances(X, X)
    pairs = np.zeros((clusters - 1, rows, rows))
    states = {1 << row: np.eye(rows)[row] * weights[row] / weights.sum() for row in range(rows)}
    for step in range(clusters - 1):
        following = {}
        for mask, latest in states.items():
            closest = squares[[mask >> row & 1 == 1 for row in range(rows)]].min(axis=0)
            # A row wins if it is among the trials, and no row that leaves less potential is.
            worst_first = np.argsort(-np.minimum(closest, squares) @ weights)
            at_most = np.cumsum((weights * closest)[worst_first]) / (weights @ closest)
            wins = np.zeros(rows)
            wins[worst_first] = np.diff(at_most**trials, prepend=0)
            pairs[step] += np.outer(latest, wins)
            for row in np.flatnonzero(wins):
                following.setdefault(mask | 1 << row, np.zeros(rows))[row] += (
                    latest.sum() * wins[row]
                )
        states = following
    return pairs


@pytest.mark.parametrize("trials", [1, 3])
def test_seeds_have_the_distribution_of_greedy_kmeans_plus_plus(device, pooled, trials):
    if device == "emu":
        pytest.skip(
            "it needs thousands of runs; the next test holds the emulator to the CPU's seeds"
        )
    rng, clusters, runs = np.random.default_rng(0), 11, 4000 if device == "cpu" else 600
    # Near neighbours make one seed change the chances of the next, within a pool.
    X = (rng.random((4, 2)).repeat(3, axis=0) + 0.05 * rng.random((12, 2))).astype(np.float32)
    weights = rng.uniform(0.5, 2, len(X)).astype(np.float32)
    rows, counts = Rows(X, clusters=clusters), np.zeros((clusters - 1, len(X), len(X)))
    create = partial(
        _core.KMeans, _core.find_device(device), clusters=clusters, local_trials=trials
    )
    row_weights = rows.weights(weights)
    for seed in range(runs):
        seeds = create(seed=seed).seed(rows.array, row_weights)
        counts[range(clusters - 1), seeds[:-1], seeds[1:]] += 1
    with smalt.profile() as report:
        for seed in range(20):
            create(seed=seed).seed(rows.array, row_weights)
    assert 0 < passes(report) < 20 * clusters  # Some pools served several rounds.

    expected = runs * chances_of_pairs(X, weights.astype(np.float64), clusters, trials)
    assert not counts[expected == 0].any()
    for found, wanted in zip(counts, expected, strict=True):
        common = wanted >= 10
        found = np.append(found[common], found[~common].sum())
        wanted = np.append(wanted[common], max(wanted[~common].sum(), 1))
        assert chi2.sf(((found - wanted) ** 2 / wanted).sum(), len(found) - 1) > 1e-5


def whole_numbers(rows, columns):
    """Clustered rows between which every back end finds the very same distances."""
    return np.rint(4 * blobs(rows, columns, np.float32, centres=20))


def with_hazard(X, hazard):
    """The rows and their weights."""
    X, rng, weights = X.copy(), np.random.default_rng(1), None
    if hazard == "offset":
        X += 2**22
    elif hazard == "far groups":
        X[::3] += 2**20
    elif hazard == "duplicates":
        X = X[rng.integers(len(X) // 4, size=len(X))]
    elif hazard == "weights":
        weights = rng.integers(3, size=len(X)) * 2.0 ** rng.integers(-9, 9, len(X))
    elif hazard == "wide weights":
        weights = 2.0 ** rng.choice([-149, -60, 120], len(X), p=[0.98, 0.01, 0.01])
    elif hazard == "fill rows":
        X[::7], X[3::50] = 2.0**127, -(2.0**127)
    elif hazard == "fill values":
        X[::9, 0], X[::13, -1] = 2.0**100, 2.0**100
    return X, None if weights is None else weights.astype(np.float32)


HAZARDS = [
    "none", "offset", "far groups", "duplicates", "weights", "wide weights", "fill rows",
    "fill values",
]  # fmt: skip


@pytest.mark.parametrize("columns", [3, 21, 128, 300])
@pytest.mark.parametrize("hazard", HAZARDS)
def test_no_filter_changes_a_seed(device, pooled, monkeypatch, hazard, columns):
    if device == "emu" and columns > 21:
        pytest.skip("too wide to emulate")
    X, weights = with_hazard(whole_numbers(sized(device, 1501, 70), columns), hazard)
    clusters = sized(device, 170, 9)
    monkeypatch.setattr("smalt.settings.portable", False)
    with smalt.profile() as report:
        seeds = seeds_of(X, clusters, weights)
    if device == "cpu" or device.startswith("cuda") or (device.startswith("sycl") and columns >= 8):
        assert passes(report) > launches(report, "MarkRows")
    monkeypatch.setattr("smalt.settings.portable", True)
    with smalt.use_device("cpu"):
        assert seeds == seeds_of(X, clusters, weights)
    assert len(np.unique(X[seeds], axis=0)) == clusters
    assert weights is None or weights[seeds].all()


def test_groups_far_apart_get_an_origin_each(device, pooled, monkeypatch):
    if not device.startswith("cuda"):
        pytest.skip("only the filter on tensor cores has regions")
    monkeypatch.setattr("smalt.settings.portable", False)
    X, _ = with_hazard(whole_numbers(1501, 21), "far groups")
    with smalt.profile() as report:
        seeds_of(X, 50)
    assert launches(report, "FindRegions") > 0


@pytest.mark.parametrize("hazard", HAZARDS)
def test_the_potential_is_that_of_one_round_at_a_time(device, monkeypatch, hazard):
    if device == "emu":
        pytest.skip("it needs many seeds")
    X, weights = with_hazard(blobs(600, 5, np.float32, centres=40), hazard)
    squares, masses = squared_distances(X, X), np.ones(len(X)) if weights is None else weights

    def potentials(rows):
        return np.log(
            [squares[seeds_of(rows, 50, weights, s)].min(axis=0) @ masses for s in range(20)]
        )

    plain = potentials(X.astype(np.float64) if _core.find_device(device).has_float64 else X)
    monkeypatch.setattr(_core, "KMeans", partial(_core.KMeans, pooled=True))
    assert abs(potentials(X).mean() - plain.mean()) < 1.5 * plain.std()


@pytest.mark.parametrize("exponent", [-140, -70, 60, 118])
def test_the_size_of_the_values_changes_no_seed(device, pooled, exponent):
    X, clusters = whole_numbers(sized(device, 900, 60), 18), sized(device, 60, 8)
    assert seeds_of(np.ldexp(X, exponent), clusters) == seeds_of(X, clusters)


def test_how_the_rows_are_stored_changes_no_seed(device, pooled):
    X = blobs(sized(device, 2000, 60), sized(device, 72, 8), np.float16)
    wide, clusters = X.astype(np.float32), sized(device, 80, 6)
    expected = seeds_of(wide, clusters)
    for stored in (np.asfortranarray(wide), np.repeat(wide, 2, axis=1)[:, ::2]):
        assert seeds_of(stored, clusters) == expected
    model = _core.KMeans(_core.find_device(device), clusters=clusters)
    assert model.seed(_interop.borrow(X, "X"), None) == expected


def test_fewer_distinct_rows_than_clusters(device, pooled):
    X = np.tile(blobs(6, 3, np.float32), (20, 1))
    weights = np.arange(len(X)) % 6 != 0
    seeds = seeds_of(X, 9, weights)
    assert sorted(seed % 6 for seed in seeds[:5]) == [1, 2, 3, 4, 5]
    assert seeds[5:] == [1] * 4  # The first row that has a weight.


@pytest.mark.parametrize(
    ("rows", "clusters", "dtype", "is_pooled"),
    [
        (8193, 64, np.float32, True),
        (8192, 64, np.float32, False),
        (17_000, 31, np.float32, False),
        (8193, 64, np.float64, False),
    ],
)
def test_only_large_float32_problems_are_pooled(device, rows, clusters, dtype, is_pooled):
    if device == "emu":
        pytest.skip("too large to emulate")
    X = np.random.default_rng(0).random((rows, 256), dtype)
    ours, stock = np.random.RandomState(1), np.random.RandomState(1)
    with smalt.profile() as report:
        seeds = seeds_of(X, clusters, seed=ours)
    assert (passes(report) > 0) == is_pooled
    expected = stock_kmeans_plusplus(
        X if dtype == np.float64 else X[:99], clusters, random_state=stock
    )
    assert ours.random_sample() == stock.random_sample()
    assert dtype == np.float32 or seeds == expected[1].tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "columns", "trials"), [(37, 2051, None), (700, 256, 14)])
def test_wide_rows_give_the_seeds_of_scikit_learn(device, rows, columns, trials, dtype):
    if device == "emu":
        pytest.skip("it has no kernel of its own for wide rows")
    X, weights = blobs(rows, columns, dtype), np.random.default_rng(1).random(rows)
    seed = partial(
        kmeans_plusplus,
        X,
        9,
        sample_weight=weights.astype(dtype),
        random_state=0,
        n_local_trials=trials,
    )
    with smalt.profile() as report:
        found = seed()[1]
    assert launches(report, "MeasureTrials") > 0 or not device.startswith(("cpu", "cuda"))
    expected = stock_kmeans_plusplus(X.astype(np.float64), 9, **seed.keywords)[1]
    assert found.tolist() == expected.tolist() == streamed(device, seed)[1].tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("columns", [49, 300])
@pytest.mark.parametrize("hazard", [*HAZARDS[:5], "outliers", "tiny", "huge"])
def test_the_filter_of_single_rounds_changes_no_seed(device, hazard, columns, dtype):
    if device != "cpu":
        pytest.skip("only a CPU has that filter")
    X, weights = with_hazard(blobs(1201, columns, dtype, centres=90), hazard)
    if hazard == "outliers":
        X[5::97] *= 2.0 ** (np.finfo(dtype).maxexp // 6)
    X = np.ldexp(X, {"tiny": -1, "huge": 1}.get(hazard, 0) * (np.finfo(dtype).maxexp - 40))
    seed = partial(seeds_of, X, 70, weights)
    with smalt.profile() as report:
        found = seed()
    if any("int16" in kernel.variant for kernel in assignment_of(blobs(200, 32, np.float32))):
        assert launches(report, "FilterTrials") > (0 if hazard in ("far groups", "huge") else 50)
    with smalt.profile() as report:
        assert found == streamed(device, seed)
    assert launches(report, "FilterTrials") == 0
    if dtype == np.float64 and hazard in ("none", "weights"):
        stock = stock_kmeans_plusplus(X, 70, sample_weight=weights, random_state=0)
        assert found == stock[1].tolist()


def assignment_of(X):
    """The kernels of one iteration, which show whether the processor multiplies 16-bit integers."""
    with smalt.profile() as report:
        KMeans(60, init=X[:60], max_iter=1).fit(X)
    return report.kernels


@pytest.mark.parametrize("hazard", ["fill rows", "wide weights"])
def test_one_round_at_a_time_among_values_of_every_size(device, variant, hazard):
    X, weights = with_hazard(blobs(sized(device, 700, 120), 20, np.float32), hazard)
    X[5:8] = np.float32([[1e-30], [2e-30], [4e-30]])
    weights, clusters = np.ones(len(X)) if weights is None else weights, sized(device, 30, 7)
    with smalt.profile() as report:
        seeds = seeds_of(X, clusters, weights.astype(np.float32), seed=1)
    assert launches(report, "TrySeedsUnbounded") > 0
    assert seeds == greedy_seeds(X, clusters, weights, 1)


@pytest.mark.parametrize("hazard", ["none", "weights", "fill values"])
def test_streaming_changes_no_seed(device, pooled, hazard):
    X, weights = with_hazard(blobs(sized(device, 6000, 900), 6, np.float32), hazard)
    seed = partial(seeds_of, X, sized(device, 90, 7), weights)
    # Fill values need a little more, which is found only after the first look at the rows.
    with within(least_budget(seed) + (8 << 10), device):
        found = seed()
    assert found == seed()


def test_streaming_when_every_candidate_captures_most_rows(device, pooled):
    """A few heavy rows take the first seeds, and leave one large pool to all the others."""
    if device == "emu":
        pytest.skip("it needs many seeds")
    X, weights = blobs(3000, 4, np.float32), np.ones(3000, np.float32)
    X[:60] += 1000
    weights[:60] = 2.0**60
    seed = partial(seeds_of, X, 120, weights)
    assert streamed(device, seed) == seed()


def test_several_starts_keep_within_the_budget(device, pooled):
    X = blobs(sized(device, 20_000, 900), sized(device, 40, 4), np.float32)

    def fit():
        return KMeans(sized(device, 140, 5), n_init=2, max_iter=2, random_state=0).fit(X)

    expected, least = fit(), least_budget(fit)
    for share in sized(device, [0.2, 0.5, 1.3, 2.4], [0]):
        with within(least + int(share * X.nbytes), device):
            assert_same_fit(fit(), expected)


def test_streamed_rows_are_read_once_for_each_pool(device):
    if device == "emu":
        pytest.skip("too large to emulate")
    X, clusters = blobs(20_000, 32, np.float32, centres=500), 512
    with smalt.profile() as whole:
        expected = seeds_of(X, clusters)
    budget = least_budget(lambda: seeds_of(X, clusters)) + (400 << 10)
    with within(budget, device), smalt.profile() as report:
        assert seeds_of(X, clusters) == expected
    chunks = launches(report, "SurveyRows")
    assert chunks > 1
    assert launches(report, "TryCandidates") < 10 * chunks  # The rounds do not read the rows.
    assert passes(whole) * chunks <= passes(report) < clusters / 12 * chunks


def test_dask_blocks_are_read_once_for_each_pool(device, monkeypatch):
    if device == "emu":
        pytest.skip("too large to emulate")
    X, clusters, exchanges = blobs(20_000, 32, np.float32, centres=500), 512, []
    watch_requests(monkeypatch, lambda request, reply: exchanges.append(len(request) + len(reply)))
    with dask.config.set(scheduler="synchronous"), smalt.profile() as report:
        seeds = seeds_of(da.from_array(X, ((7000, 1, 12_999), 32)), clusters)
    assert seeds == seeds_of(X, clusters)
    assert 0 < passes(report) < clusters / 10 * 3
    assert len(exchanges) < clusters / 2
    assert sum(exchanges) < 1.5 * X.nbytes


@pytest.mark.parametrize("forgets", [1, 4])
@pytest.mark.parametrize("streams", [False, True])
def test_dask_blocks_that_forget_give_the_same_seeds(device, pooled, monkeypatch, streams, forgets):
    X, weights = with_hazard(blobs(sized(device, 2000, 700), 3, np.float32), "weights")
    clusters, requests = sized(device, 40, 5), []
    expected, answer = seeds_of(X, clusters, weights), _dask._Block.answer

    def forgetful(block, request):
        requests.append(request)
        if len(requests) % forgets == 0:
            block.__dict__.pop("_native", None)
        return answer(block, request)

    monkeypatch.setattr(_dask._Block, "answer", forgetful)
    if streams:
        monkeypatch.setenv(
            "SMALT_KMEANS_MEMORY", str(least_budget(lambda: seeds_of(X, clusters, weights)))
        )
    with dask.config.set(scheduler="synchronous"):
        assert seeds_of(da.from_array(X, (len(X) // 3 + 1, 3)), clusters, weights) == expected
