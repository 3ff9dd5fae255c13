"""Trains an IVF-PQ index with Smalt, and compares it with the one that faiss trains for itself.

Such an index needs two kinds of codebook. A coarse one divides the vectors into lists, and a small
one for each slice of the columns encodes what is left of a vector once its list's centroid is
subtracted. `train` finds them all, and `to_faiss` makes an index of them. Both can be copied into
your own program. This one needs `pip install faiss-cpu`.
"""

import argparse
import time
from pathlib import Path

import faiss
import numpy as np

import smalt

CODES = 256  # In each subspace, so that a code is one byte.
ROWS_PER_CENTROID = 256  # More improve a codebook very little.
# faiss's own numbers of iterations.
COARSE_ITERATIONS = 10
FINE_ITERATIONS = 25
NEIGHBOURS = 10


def sample(vectors, centroids, rng):
    count = min(len(vectors), ROWS_PER_CENTROID * centroids)
    return vectors[np.sort(rng.choice(len(vectors), count, replace=False))]


def train(vectors, lists, subspaces, seed=0):
    """The coarse centroids, (lists, d), and the fine ones, (subspaces, 256, d / subspaces)."""
    rng = np.random.default_rng(seed)
    rows = sample(vectors, lists, rng)
    coarse = smalt.kmeans(rows, lists, max_iter=COARSE_ITERATIONS, seed=seed).centroids

    rows = sample(vectors, CODES, rng)
    _, nearest = smalt.Codebook(coarse).search(rows)
    residuals = rows - coarse[nearest[:, 0]]
    # Each subspace is one problem of a batch. The transposed view needs no copy.
    problems = residuals.reshape(len(rows), subspaces, -1).transpose(1, 0, 2)
    # Residuals form one cloud, in which k-means++ finds no better start than chance does.
    fine = smalt.kmeans(problems, CODES, init="random", max_iter=FINE_ITERATIONS, seed=seed)
    return coarse, fine.centroids


def empty_index(columns, lists, subspaces):
    return faiss.IndexIVFPQ(faiss.IndexFlatL2(columns), columns, lists, subspaces, 8)


def to_faiss(coarse, fine):
    """A trained index, ready for `add`."""
    index = empty_index(coarse.shape[1], len(coarse), len(fine))
    index.quantizer.add(coarse)
    faiss.copy_array_to_vector(fine.ravel(), index.pq.centroids)
    index.is_trained = True
    index.precompute_table()
    return index


def trained_by_smalt(vectors, lists, subspaces):
    return to_faiss(*train(vectors, lists, subspaces))


def trained_by_faiss(vectors, lists, subspaces):
    index = empty_index(vectors.shape[1], lists, subspaces)
    index.cp.min_points_per_centroid = index.pq.cp.min_points_per_centroid = 1  # No warnings.
    index.train(vectors)
    return index


def recall(index, queries, truth):
    """The share of the queries' true neighbours that the index finds."""
    _, found = index.search(queries, NEIGHBOURS)
    return (found[:, :, None] == truth[:, None, :]).any(axis=1).mean()


def generated(rows, columns=128, topics=500, factors=24):
    """Vectors that gather in topics and vary along few directions, as embeddings do."""
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((topics, factors), np.float32)[rng.integers(topics, size=rows)]
    latent += 0.7 * rng.standard_normal((rows, factors), np.float32)
    vectors = latent @ rng.standard_normal((factors, columns), np.float32)
    return vectors + 0.5 * rng.standard_normal((rows, columns), np.float32)


def load(path):
    try:
        vectors = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise ValueError(f"cannot read {path} as a .npy file: {error}") from None
    if not isinstance(vectors, np.ndarray) or vectors.ndim != 2 or vectors.dtype.kind not in "fiu":
        raise ValueError(f"{path} must hold one matrix of numbers, with a vector in each row")
    return vectors


def split(vectors, arguments):
    """The vectors to index, and others to ask about, both in float32 as faiss needs."""
    rows, columns = vectors.shape
    if not columns or columns % arguments.subspaces:
        raise ValueError(f"--subspaces is {arguments.subspaces}; it must divide {columns} columns")
    if rows < (needed := arguments.queries + max(arguments.lists, CODES)):
        raise ValueError(f"there are {rows} vectors, but these --lists and --queries need {needed}")
    with np.errstate(over="ignore"):
        vectors = np.ascontiguousarray(vectors, np.float32)
    if not (is_finite := np.isfinite(vectors).all(axis=1)).all():
        raise ValueError(f"vector {is_finite.argmin()} is not finite in float32; leave it out")
    held_out = np.random.default_rng(0).choice(rows, arguments.queries, replace=False)
    return np.delete(vectors, held_out, axis=0), vectors[held_out]


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    option = parser.add_argument
    option("embeddings", nargs="?", type=Path, help="a .npy file; without one, they are generated")
    option("--rows", type=positive, default=100_000, help="how many to generate")
    option("--lists", type=positive, default=256, help="coarse centroids")
    option("--subspaces", type=positive, default=16, help="bytes in a vector's code")
    option("--probes", type=positive, default=16, help="lists that a query visits")
    option("--queries", type=positive, default=1000, help="vectors held out to measure recall")
    option("--save", type=Path, metavar="FILE", help="write Smalt's index, trained and empty")
    arguments = parser.parse_args()
    try:
        if arguments.save and (arguments.save.is_dir() or not arguments.save.parent.is_dir()):
            raise ValueError(f"--save is {arguments.save}; give a file in a folder that exists")
        given = load(arguments.embeddings) if arguments.embeddings else generated(arguments.rows)
        vectors, queries = split(given, arguments)
    except ValueError as error:
        parser.error(str(error))

    _, truth = smalt.Codebook(vectors).search(queries, NEIGHBOURS)
    print(
        f"{len(vectors):,} vectors of {vectors.shape[1]} columns, {arguments.lists} lists, "
        f"{arguments.subspaces} bytes each, {arguments.probes} probes"
    )
    for name, trained in (("Smalt", trained_by_smalt), ("faiss", trained_by_faiss)):
        start = time.perf_counter()
        index = trained(vectors, arguments.lists, arguments.subspaces)
        seconds = time.perf_counter() - start
        index.nprobe = arguments.probes
        if arguments.save and name == "Smalt":
            faiss.write_index(index, str(arguments.save))
        index.add(vectors)
        found = recall(index, queries, truth)
        print(f"{name:<6} trained in {seconds:7.2f} s, recall@{NEIGHBOURS} {found:.3f}")


if __name__ == "__main__":
    main()
