"""Reduces a photograph to 64 colours, and times Smalt's KMeans beside scikit-learn's."""

import argparse
import time
from pathlib import Path

import sklearn.cluster
from sklearn.datasets import images

import smalt.sklearn
from smalt.cli._images import check_writable, read_image, write_image

COLOURS = 64


def timed_fit(name, kind, pixels):
    kind(COLOURS, max_iter=1, random_state=0).fit(pixels)  # Starts threads and compiles kernels.
    start = time.perf_counter()
    model = kind(COLOURS, random_state=0).fit(pixels)
    seconds = time.perf_counter() - start
    print(f"{name:<13}{seconds:7.3f} s, {model.n_iter_:3} iterations, inertia {model.inertia_:.1f}")
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, metavar="OUT.png")
    parser.add_argument("--image", type=Path, default=Path(images.__path__[0]) / "china.jpg")
    arguments = parser.parse_args()
    try:
        photograph, units = read_image(arguments.image)
        check_writable(arguments.output, photograph.shape)
    except ValueError as error:
        parser.error(str(error))

    pixels = photograph.reshape(-1, photograph.shape[2])
    print(f"Reducing {len(pixels):,} pixels to {COLOURS} colours")
    model = timed_fit("Smalt", smalt.sklearn.KMeans, pixels)
    timed_fit("scikit-learn", sklearn.cluster.KMeans, pixels)

    reduced = model.cluster_centers_[model.labels_].reshape(photograph.shape)
    write_image(arguments.output, reduced, units)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
