"""The CPU's bfloat16 filter: on AMX where there is one, and on its plain imitation elsewhere."""

import numpy as np
import pytest

import smalt
from kmeans.support import assert_exact, assigned, blobs, run_python
from kmeans.test_difficult_rows import fit_both_ways
from kmeans.test_exactness import HAZARDS, hazardous
from smalt.sklearn import kmeans_plusplus

TILES = smalt.devices()[0].architecture
HAS_TILES = TILES in ("amx", "plain-tiles")

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.mark.skipif(HAS_TILES, reason="the other tests run on tiles")
def test_the_same_on_plain_tiles():
    output = run_python("-m", "pytest", "-q", __file__, SMALT_CPU_ISA="plain-tiles")
    assert "passed, 1 skipped" in output


def launches(call, word):
    """Of the kernels whose names have that word, by variant."""
    with smalt.profile() as report:
        call()
    return {kernel.variant: kernel.launches for kernel in report.kernels if word in kernel.name}


@pytest.mark.skipif(not HAS_TILES, reason="this processor has no AMX")
class TestOnTiles:
    @pytest.fixture(autouse=True)
    def tuned_cpu(self):
        with smalt.use_device("cpu"), smalt.settings.override(portable=False):
            yield

    @each_dtype
    @pytest.mark.parametrize(("columns", "clusters"), [(32, 300), (65, 131), (200, 97)])
    def test_a_fit_has_the_bits_of_the_portable_kernels(self, dtype, columns, clusters):
        X = blobs(1201, columns, dtype, centres=clusters // 2)
        assert TILES in fit_both_ways(X, clusters, iterations=6)

    @each_dtype
    @pytest.mark.parametrize("hazard", HAZARDS)
    def test_hazards_leave_the_labels_exact(self, dtype, hazard):
        X, centres = hazardous(np.random.default_rng(0), 500, 47, 200, dtype, {hazard})
        assert TILES in launches(lambda: assigned("cpu", centres, X), "FilterAndAssign")
        assert_exact(X, centres, assigned("cpu", centres, X))
        fit_both_ways(np.vstack([centres, X]), len(centres), iterations=4)

    @pytest.mark.parametrize("rounded", ["row", "centres"])
    def test_roundings_that_all_favour_the_wrong_centre(self, rounded):
        """Most centres are zero, which keeps the frame's origin there."""
        almost_half = np.float32(0.98 * 2.0**-8)  # Of a step of bfloat16, from 1 on.
        signs = np.resize(np.float32([1, -1]), 64)
        centres = np.zeros((200, 64), np.float32)
        if rounded == "row":
            X = 1.5 + signs * almost_half
            centres[[1, 30]] = 1.5 + signs / 2, 1.5 - signs / 2
            X[0] -= 60 * almost_half
        else:
            X = np.full(64, 2.5, np.float32)
            centres[[1, 30]] = [[1.5 + almost_half], [1.5 - almost_half]]
            centres[30, :60] += 2.0**-7
        X = np.tile(X, (300, 1))
        assert TILES in launches(lambda: assigned("cpu", centres, X), "FilterAndAssign")
        assert (assigned("cpu", centres, X) == 1).all()

    def test_gaps_are_renewed_on_tiles(self):
        X = blobs(2500, 33, np.float32, centres=400)
        assert TILES in launches(lambda: fit_both_ways(X, 600, iterations=8), "RenewGaps")

    def test_integers_take_over_where_bfloat16_rules_out_little(self):
        X = blobs(490, 64, np.float32, centres=1)  # Too few rows for an origin to each group.
        X[::2] += 40
        searches = launches(lambda: fit_both_ways(X, 200, iterations=4), "FilterAndAssign")
        assert searches[TILES] == 1
        assert searches["vector int16"] == 4

    def test_seeds_are_those_of_direct_differences(self):
        X, seeds = blobs(6000, 100, np.float32, centres=50), []
        marks = launches(lambda: seeds.append(kmeans_plusplus(X, 230, random_state=0)), "Mark")
        assert set(marks) == {TILES}
        with smalt.settings.override(portable=True):
            np.testing.assert_array_equal(kmeans_plusplus(X, 230, random_state=0)[1], seeds[0][1])
