"""A Codebook's searches, against distances in wider arithmetic."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import smalt
from kmeans.support import LABEL_TOLERANCE, blobs, rows_to_assign, sized, squared_distances
from smalt import Codebook, _core, _interop
from smalt._bench import codebook as bench

pytestmark = pytest.mark.usefixtures("on_device")

DTYPES = [np.float32, np.float64]


def unit(rows):
    wide = rows.astype(np.longdouble)
    return (wide / np.sqrt((wide**2).sum(axis=1, keepdims=True))).astype(rows.dtype)


def assert_nearest(X, centres, found, metric="euclidean"):
    """Each place holds a centre as near as the contract asks, once, with its distance."""
    distances, indices = found
    work = np.result_type(X.dtype, centres.dtype, np.float32)
    assert (distances.dtype, indices.dtype) == (work, np.int64)
    assert 0 <= indices.min() <= indices.max() < len(centres)
    assert (np.diff(np.sort(indices), axis=1) > 0).all()
    assert (distances[:, 1:] >= distances[:, :-1]).all()
    X, centres = X.astype(work), centres.astype(work)
    if metric == "cosine":
        X, centres = unit(X), unit(centres)
    squares = (
        squared_distances(centres, X).T if len(X) < len(centres) else squared_distances(X, centres)
    )
    chosen = np.take_along_axis(squares, indices, axis=1)
    tolerance, limits = LABEL_TOLERANCE[work], np.finfo(work)
    # Two correct ways to scale a row may round it differently.
    slack = 8 * limits.eps * (np.sqrt(chosen) + 2 * limits.eps) if metric == "cosine" else 0
    least = np.sort(squares)[:, : indices.shape[1]]
    assert (abs(chosen - least) <= tolerance * least + slack).all()
    expected = chosen / 2 if metric == "cosine" else np.sqrt(chosen)
    fits = expected < limits.max * (1 - tolerance)
    allowed = tolerance * expected + slack + limits.smallest_subnormal
    assert (abs(distances - expected) <= allowed)[fits].all()


def kernels_of(call):
    with smalt.profile() as profile:
        result = call()
    return result, " ".join(kernel.name for kernel in profile.kernels)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "count", "columns", "k"),
    [
        (1, 1, 1, 1),
        (1, 700, 70, 9),
        (3, 5, 2, 5),
        (9, 130, 3, 40),
        (53, 17, 33, 2),
        (70, 333, 19, 1),
        (131, 1000, 100, 100),
        (5, 600, 520, 600),
        (3000, 50, 40, 1),
        (9001, 7, 3, 1),
    ],
)
def test_searches_are_exact(device, variant, dtype, metric, rows, count, columns, k):
    rows, count = sized(device, (rows, count), (min(rows, 2), min(count, 70)))
    columns, k = sized(device, (columns, k), (min(columns, 20), min(k, count)))
    points = blobs(rows + count, columns, dtype)
    X, centres = points[:rows], points[rows:]
    assert_nearest(X, centres, Codebook(centres, metric).search(X, k), metric)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_far_groups_of_centres(device, dtype):
    """The third group has fewer than k centres, and the last rows lie in no group."""
    if device == "emu":
        pytest.skip("it has no filter")
    rng = np.random.default_rng(0)
    places = 3000 * rng.standard_normal((3, 45))
    centres = (np.repeat(places, [300, 295, 5], axis=0) + blobs(600, 45)).astype(dtype)
    X = (places[rng.integers(3, size=400)] + blobs(400, 45, seed=1)).astype(dtype)
    X[-20:] += 10.0 ** rng.uniform(0, 4, (20, 1))
    found, kernels = kernels_of(lambda: Codebook(centres).search(X, 9))
    assert_nearest(X, centres, found, "euclidean")
    if "ScoreCentres" in kernels or (device.startswith("cuda") and "ScoreTiles" in kernels):
        assert "FindRegions" in kernels


def test_every_method_gives_the_same_bits(device):
    """The number of rows chooses among the assignment step, a filter and a scan."""
    if device == "emu":
        pytest.skip("it has no filter, and the next test covers its assignment step")
    units = _core.find_device(device).compute_units
    points = blobs(2000 + 100 * units, 48, np.float32)
    X, codebook = points[600:], Codebook(points[:600])
    (distances, indices), kernels = kernels_of(lambda: codebook.search(X))
    assert "ReportLabels" in kernels
    assert "SelectNearest" not in kernels
    has_filter = device == "cpu" or device.startswith("cuda")
    for rows, k, scorer in [
        (1, 1, r"Scan\b"),
        (1, 7, r"Scan\b"),
        (200 if device == "cpu" else 400, 1, "::Score"),  # A GPU scans more before it filters.
        (500, 30, "::Score"),
    ]:
        found, kernels = kernels_of(lambda rows=rows, k=k: codebook.search(X[:rows], k))
        assert re.search(scorer if has_filter else r"Scan\b", kernels)
        assert found[0][:, :1].tobytes() == distances[:rows].tobytes()
        assert np.array_equal(found[1][:, :1], indices[:rows])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("many", "k"), [(False, 1), (False, 3), (True, 1)])
@pytest.mark.parametrize("count", [4, 70])
def test_bad_rows_spoil_only_their_own_results(device, variant, metric, many, k, count):
    rows = 100 * _core.find_device(device).compute_units + 100 if many else 12
    points = blobs(rows + count, sized(device, 17, 2), np.float32)
    X, centres = points[:rows], points[rows:]
    X[[1, 4, -1], [0, 1, -1]] = np.nan, np.inf, -np.inf
    X[2], X[3] = 0, 3e38
    (distances, indices), kernels = kernels_of(lambda: Codebook(centres, metric).search(X, k))
    assert ("ReportLabels" in kernels) == (many and k == 1) or count > 4
    good = np.isfinite(X).all(axis=1)
    assert (indices[~good] == -1).all()
    assert np.isnan(distances[~good]).all()
    if metric == "cosine":
        assert indices[2].tolist() == list(range(k))
        assert (distances[2] == 1).all()
        good[2] = False
    assert_nearest(X[good], centres, (distances[good], indices[good]), metric)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k", [1, 5, 60])
@pytest.mark.parametrize("data", ["lattice", "one-hot", "copies"])
def test_ties_go_to_the_lowest_index(device, variant, dtype, data, k):
    """More centres tie than the list of candidates holds."""
    rng = np.random.default_rng(0)
    rows, count = sized(device, (40, 400), (1, 170))
    if data == "lattice":
        points = rng.integers(3, size=(rows + count, 5))
    elif data == "one-hot":
        points = np.eye(sized(device, 70, 6), dtype=int)[
            rng.integers(sized(device, 70, 6), size=rows + count)
        ]
    else:
        points = rng.integers(100, size=(2, 9))[rng.integers(2, size=rows + count)]
    X, centres = points[:rows], points[rows:]
    squares = ((X[:, None] - centres) ** 2).sum(axis=2)
    # Multiples of this are exact, and their squares are not.
    step = dtype(1 + 2**-13 if dtype == np.float32 else 1 + 2**-40)
    _, indices = Codebook(centres.astype(dtype) * step).search(X.astype(dtype) * step, k)
    assert np.array_equal(indices, np.argsort(squares, kind="stable")[:, :k])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("data", ["far groups", "offset", "fill value", "tiny", "huge", "far rows"])
def test_data_that_defeats_a_filter(device, dtype, data):
    rows, count, columns = sized(device, (1000, 300, 40), (2, 80, 3))
    points = blobs(rows + count, columns, dtype)
    limits = np.finfo(dtype)
    if data == "far groups":
        points[::2] += 1e5
    elif data == "offset":
        points += 0.01 / limits.eps
    elif data == "fill value":
        points[::7, 1] = limits.max
    elif data == "far rows":
        points[:rows] *= 1e6
    else:
        points *= limits.tiny if data == "tiny" else limits.max / 64
    X, centres = points[:rows], points[rows:]
    distances, indices = Codebook(centres).search(X[:40] if device == "cpu" else X, 12)
    assert_nearest(X[:40], centres, (distances[:40], indices[:40]))


@st.composite
def problems(draw, most):
    """Few distinct magnitudes, so that ties, near ties and the ends of the range are common."""
    dtype = draw(st.sampled_from(DTYPES))
    anything = st.floats(allow_nan=False, allow_infinity=False, width=8 * dtype().itemsize)
    bases = draw(st.lists(anything | st.integers(-3, 3), min_size=1, max_size=4))
    near = [np.nextafter(dtype(base), dtype(0)) for base in bases]
    values = st.sampled_from([*bases, *near, *(-base for base in bases), 0])
    columns = draw(st.integers(1, 20))
    X, centres = (
        draw(arrays(dtype, (draw(st.integers(1, size)), columns), elements=values, fill=values))
        for size in (most // 10, most)
    )
    return X, centres, draw(st.integers(1, len(centres)))


def exact_squares(row, centres):
    pairs, places = np.unique(
        np.stack(np.broadcast_arrays(row, centres), -1).reshape(-1, 2), axis=0, return_inverse=True
    )
    terms = np.array([(Fraction(float(a)) - Fraction(float(b))) ** 2 for a, b in pairs])
    return terms[places.reshape(centres.shape)].sum(axis=1)


PROPERTY = settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))


@PROPERTY
@given(data=st.data())
def test_the_contract_holds_for_any_values(device, data):
    X, centres, k = data.draw(problems(sized(device, 90, 12)))
    distances, indices = Codebook(centres).search(X, k)
    assert_nearest(X, centres, (distances, indices))
    # In exact arithmetic, nothing that ties with a result comes after it and has a lower index.
    squares, found = exact_squares(X[0], centres), indices[0].tolist()
    for place, centre in enumerate(found):
        assert set(np.flatnonzero(squares[:centre] == squares[centre])) <= set(found[:place])


@PROPERTY
@given(data=st.data())
def test_the_contract_holds_for_any_directions(device, data):
    X, centres, k = data.draw(problems(sized(device, 90, 12)))
    X[~X.any(axis=1), 0], centres[~centres.any(axis=1), 0] = 1, -1
    assert_nearest(X, centres, Codebook(centres, "cosine").search(X, k), "cosine")


@pytest.mark.parametrize(("rows", "k"), [(1, 4), (300, 4), (20_000, 1)])
@pytest.mark.parametrize("layout", ["float16", "uint8", "column-major", "strided"])
def test_storage_changes_no_bit(device, layout, rows, k):
    rows, count, columns = sized(device, (rows, 700, 44), (min(rows, 3), 40, 5))
    rng = np.random.default_rng(0)
    count = count if k > 1 else 20
    X = rng.integers(256, size=(rows, columns)).astype(np.float32)
    codebook = Codebook(rng.uniform(0, 255, (count, columns)).astype(np.float32))
    stored = {
        "column-major": np.asfortranarray(X),
        "strided": np.repeat(X, 2, axis=1)[:, ::2],
    }.get(layout)
    found = codebook.search(X.astype(layout) if stored is None else stored, k)
    assert [array.tobytes() for array in found] == [a.tobytes() for a in codebook.search(X, k)]


@pytest.mark.float64
def test_the_work_is_as_wide_as_either_array():
    X, centres = blobs(5, 3), blobs(40, 3, seed=1)
    for rows, points in [(X, centres.astype(np.float16)), (X.astype(np.float32), centres)]:
        assert_nearest(rows, points, Codebook(points).search(rows, 3))
    distances, indices = Codebook([[0, 0], [3, 4]]).search([[3, 0]], 2)
    assert (distances.tolist(), indices.tolist()) == ([[3, 4]], [[0, 1]])


def test_no_rows_give_empty_results():
    distances, indices = Codebook(blobs(9, 3, np.float32)).search(np.empty((0, 3), np.float32), 4)
    assert (distances.shape, distances.dtype) == ((0, 4), np.float32)
    assert (indices.shape, indices.dtype) == ((0, 4), np.int64)


def test_results_stay_on_the_rows_device(device):
    found = _core.find_device(device)
    X, centres = blobs(6, 3, np.float32), blobs(40, 3, np.float32, seed=1)
    results = Codebook(_interop.to_device(centres, found)).search(_interop.to_device(X, found), 2)
    assert [array.device for array in results] == [found, found]
    assert_nearest(X, centres, [_interop.to_numpy(array) for array in results])


def test_tensors_give_tensors(device):
    torch = pytest.importorskip("torch")
    place = device if device.startswith("cuda") else "cpu"
    points = torch.tensor(blobs(46, 4), dtype=torch.bfloat16, device=place)
    codebook = Codebook(torch.nn.Parameter(points[6:]))
    found = codebook.search(points[:6], 3)
    assert [tensor.device for tensor in found] == [points.device] * 2
    wide = points.float().cpu().numpy()
    assert_nearest(wide[:6], wide[6:], [tensor.cpu().numpy() for tensor in found])
    assert codebook.search(points[:0])[1].shape == (0, 1)


@pytest.mark.parametrize("rows", [16, 5000, 50_000])
def test_a_search_can_be_captured_in_a_cuda_graph(device, rows):
    if not device.startswith("cuda"):
        pytest.skip("only CUDA has graphs")
    torch = pytest.importorskip("torch")
    X = torch.randn(rows, 64, device=device)
    codebook, stream = Codebook(torch.randn(300, 64, device=device)), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        codebook.search(X)
    with torch.cuda.graph(graph, stream=stream):
        recorded = codebook.search(X)
    X.normal_()
    graph.replay()
    assert all(map(torch.equal, recorded, codebook.search(X)))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("many", "k"), [(False, 5), (True, 5), (True, 1)])
def test_a_recorded_search_takes_any_rows_and_outlives_its_codebook(device, metric, many, k):
    count, columns = sized(device, (200, 32), (40, 2))
    rows = rows_to_assign(device, count, columns) if many else 3
    rows = sized(device, rows, rows if k == 1 else 3)
    X, centres = blobs(rows, columns, np.float32), blobs(count, columns, np.float32, seed=1)
    x, codebooks = smalt.array(X, device=device), [Codebook(centres, metric)]
    graph = smalt.record(lambda: codebooks[0].search(x, k))
    codebooks[0] = Codebook(-centres, metric)
    codebooks[0].search(x, k)  # Takes any memory that the first one has freed.
    X[::2] *= 1e9  # No filter rules anything out for these.
    x[:] = X
    found = [np.asarray(array) for array in graph()]
    assert_nearest(X[:40], centres, [array[:40] for array in found], metric)


def test_memory_does_not_grow_with_the_rows(device):
    if device == "emu":
        pytest.skip("it would take minutes to fill a chunk")
    found = _core.find_device(device)
    codebook = Codebook(blobs(4096, 2, np.float32))
    X = blobs(2000 * found.compute_units, 2, np.float32)
    peaks = []
    for rows in (X[: len(X) // 10], X):
        codebook.search(rows[:99], 2)
        _core.reset_peak_memory(found)
        codebook.search(rows, 2)
        peaks.append(_core.memory_stats(found).peak_in_use)
    assert peaks[1] == peaks[0]


def test_threads_share_a_codebook(device):
    X, centres = blobs(sized(device, 800, 8), 20, np.float32), blobs(70, 20, np.float32, seed=1)
    codebook = Codebook(centres)

    def search(rows):
        with smalt.use_device(device):
            return codebook.search(rows, 3)

    with ThreadPoolExecutor(8) as pool:
        parts = list(pool.map(search, np.split(X, 8)))
    assert_nearest(X, centres, [np.vstack(arrays) for arrays in zip(*parts, strict=True)])


def test_a_codebook_keeps_its_own_centroids():
    centres = np.float32([[0, 0], [3, 4]])
    codebook = Codebook(centres)
    centres[:] = 9
    assert codebook.search(np.float32([[3, 4]]))[1].item() == 1
    assert codebook.centroids.tolist() == [[0, 0], [3, 4]]
    with pytest.raises(ValueError, match="read-only"):
        codebook.centroids[0] = 1


def test_pickles_of_every_version_open():
    centres = np.float32([[1, 0, 0], [0, 2, 0], [3, 3, 1]])
    codebook = Codebook(centres, "cosine")
    stored = pickle.loads((Path(__file__).parent / "codebook1.pickle").read_bytes())
    for opened in (stored, pickle.loads(pickle.dumps(codebook)), copy.deepcopy(codebook)):
        assert (opened.metric, len(opened)) == ("cosine", 3)
        assert opened.centroids.tobytes() == centres.tobytes()
        assert opened.search(np.float32([[0, 9, 0]]), 3)[1].tolist() == [[1, 2, 0]]
    with pytest.raises(ValueError, match="format 2; upgrade Smalt"):
        codebook.__setstate__(codebook.__getstate__() | {"version": 2})


@pytest.mark.parametrize(
    ("centres", "metric", "error", "message"),
    [
        ([[0, 1], [2, np.nan]], "euclidean", ValueError, "centre 1 has nan in column 1"),
        ([[1, 1], [0, 0]], "cosine", ValueError, "centre 1 is all zeros"),
        ([1, 2], "euclidean", ValueError, r"centroids has shape \(2,\)"),
        (np.empty((0, 2)), "euclidean", ValueError, "number of centres is 0"),
        (np.empty((2, 0)), "euclidean", ValueError, "number of columns is 0"),
        (np.broadcast_to(0.0, (2**31, 9)), "euclidean", ValueError, "centres is 2147483648"),
        ([[1j]], "euclidean", TypeError, "centroids has dtype complex128"),
        ([[1]], "l1", ValueError, "metric is 'l1'; give 'euclidean' or 'cosine'"),
    ],
)
def test_bad_centroids_are_refused(centres, metric, error, message):
    with pytest.raises(error, match=message):
        Codebook(centres, metric)


@pytest.mark.parametrize(
    ("shape", "k", "error", "message"),
    [
        ((4, 2), 1, ValueError, r"X has shape \(4, 2\); it must be \(rows, 3\)"),
        ((3,), 1, ValueError, r"X has shape \(3,\)"),
        ((4, 3), 0, ValueError, "k is 0; it must be from 1 to the number of centroids, 5"),
        ((4, 3), 10**30, ValueError, "from 1 to the number of centroids, 5"),
        ((4, 3), 2.0, TypeError, "k is 2.0; give an integer"),
    ],
)
def test_bad_searches_are_refused(shape, k, error, message):
    with pytest.raises(error, match=message):
        Codebook(blobs(5, 3, np.float32)).search(np.zeros(shape, np.float32), k)


def test_the_benchmark_checks_its_answer(device, monkeypatch):
    found = _core.find_device(device)
    monkeypatch.setattr(bench, "median_seconds", lambda *_: 1.0)
    assert [result.task for result in bench.serve(found, False)] == ["Codebook", "predict"]
    monkeypatch.setattr(bench, "Codebook", lambda centres: Codebook(centres[::-1]))
    with pytest.raises(RuntimeError, match="differ from float64's"):
        list(bench.serve(found, False))
