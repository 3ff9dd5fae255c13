"""Reduces a photograph to 64 colours, and times Smalt's KMeans beside scikit-learn's."""

import argparse
import time

import numpy as np
import sklearn.cluster
from PIL import Image
from sklearn.datasets import load_sample_image

import smalt.sklearn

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
    parser.add_argument("output", metavar="OUT.png")
    output = parser.parse_args().output

    photograph = load_sample_image("china.jpg")
    pixels = photograph.reshape(-1, 3).astype(np.float32) / 255
    print(f"Reducing {len(pixels):,} pixels to {COLOURS} colours")
    model = timed_fit("Smalt", smalt.sklearn.KMeans, pixels)
    timed_fit("scikit-learn", sklearn.cluster.KMeans, pixels)

    palette = np.rint(255 * model.cluster_centers_).astype(np.uint8)
    Image.fromarray(palette[model.labels_].reshape(photograph.shape)).save(output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()
