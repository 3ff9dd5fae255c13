"""scikit-learn's k-means estimators on any of Smalt's devices. See docs/kmeans.md."""

from smalt.sklearn import _version  # noqa: F401  (first, so that it can explain a failed import)
from smalt.sklearn._kmeans import KMeans, SphericalKMeans
from smalt.sklearn._minibatch import MiniBatchKMeans
from smalt.sklearn._patch import patch, unpatch
from smalt.sklearn._seeding import kmeans_plusplus

__all__ = ["KMeans", "MiniBatchKMeans", "SphericalKMeans", "kmeans_plusplus", "patch", "unpatch"]

# Pickles name the public module, so that the private ones can change.
KMeans.__module__ = MiniBatchKMeans.__module__ = SphericalKMeans.__module__ = __name__
kmeans_plusplus.__module__ = __name__

if globals().get("_patch_when_imported"):  # See _startup/sitecustomize.py.
    patch()
