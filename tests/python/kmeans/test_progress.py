"""`verbose` draws a bar on a terminal."""

import re
import sys

import numpy as np
import pytest

from kmeans.support import blobs
from smalt.sklearn import KMeans, MiniBatchKMeans, SphericalKMeans, _progress

pytestmark = pytest.mark.quick


@pytest.fixture
def screen(capsys, monkeypatch):
    """Gives what has been written to a terminal. Every change is drawn."""
    monkeypatch.setattr(_progress, "_SECONDS_BETWEEN_DRAWS", 0)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True)
    return lambda: capsys.readouterr().out


def left_visible(written):
    return [line.rpartition("\r")[2].removesuffix("\x1b[K") for line in written.split("\n")]


@pytest.mark.parametrize("kind", [KMeans, SphericalKMeans, MiniBatchKMeans])
def test_a_bar_takes_the_place_of_the_lines(screen, kind):
    X = blobs(300, 3)
    quiet = kind(5, n_init=1, random_state=0).fit(X)
    assert screen() == ""
    model = kind(5, n_init=1, random_state=0, verbose=1).fit(X)
    written = screen()
    np.testing.assert_array_equal(model.cluster_centers_, quiet.cluster_centers_)
    done = f"step {model.n_steps_}" if kind is MiniBatchKMeans else f"iteration {model.n_iter_}"
    line, rest = left_visible(written)
    assert re.fullmatch(rf"{kind.__name__}: \[#{{20}}\] {done}, \d+\.\d s", line)
    assert rest == ""
    assert " 0 of at most " in written


def test_a_failed_fit_leaves_no_half_line(screen):
    with pytest.raises(ZeroDivisionError):
        KMeans(2, init=lambda *_, **__: 1 / 0, verbose=1).fit(blobs(30, 2))
    assert left_visible(screen()) == [""]


def test_a_file_gets_the_lines_of_scikit_learn(capsys):
    KMeans(2, verbose=1).fit(blobs(30, 2))
    written = capsys.readouterr().out
    assert written.startswith("Initialization complete\nIteration 0, inertia")
    assert "\r" not in written
