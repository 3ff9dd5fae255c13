"""The example that trains an index for faiss."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

faiss = pytest.importorskip("faiss")


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Runs it on these vectors, with these options."""
    main = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "ivf_pq.py"))["main"]

    def run(vectors, *options):
        np.save(tmp_path / "vectors.npy", vectors)
        arguments = [tmp_path / "vectors.npy", "--lists=8", "--queries=200", *options]
        monkeypatch.setattr(sys, "argv", ["ivf_pq.py", *map(str, arguments)])
        main()

    return run


def test_the_index_is_as_good_as_the_one_that_faiss_trains(example, tmp_path, capsys):
    vectors = np.random.default_rng(0).standard_normal((2000, 8)).astype(np.float16)
    example(vectors, "--subspaces=2", "--save", tmp_path / "index")
    ours, theirs = map(float, re.findall(r"recall@10 (\S+)", capsys.readouterr().out))
    assert ours > theirs - 0.03 > 0.5
    index = faiss.read_index(str(tmp_path / "index"))
    assert (index.is_trained, index.ntotal, index.nlist) == (True, 0, 8)


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (np.zeros(9), "must hold one matrix of numbers"),
        (np.zeros((500, 6)), "--subspaces is 16; it must divide 6 columns"),
        (np.zeros((300, 16)), "there are 300 vectors"),
        (np.full((500, 16), 1e300), "vector 0 is not finite"),
    ],
)
def test_unusable_vectors_are_refused(example, capsys, vectors, message):
    with pytest.raises(SystemExit):
        example(vectors)
    assert message in capsys.readouterr().err
