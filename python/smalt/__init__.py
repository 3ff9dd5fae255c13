"""One accelerator runtime under tiny-cuda-nn's networks, scikit-learn's KMeans and PyTorch."""

from smalt._array import Array, array, empty, zeros
from smalt._codebook import Codebook
from smalt._core import Device
from smalt._devices import devices, empty_cache, use_device
from smalt._emulator import use_emulator
from smalt._graph import Graph, record
from smalt._kernel import Kernel, RandomSource, load_kernel
from smalt._kmeans import Clustering, kmeans
from smalt._model import Model
from smalt._profile import profile
from smalt._settings import settings

__version__ = "0.1.0"

__all__ = [
    "Array",
    "Clustering",
    "Codebook",
    "Device",
    "Graph",
    "Kernel",
    "Model",
    "RandomSource",
    "array",
    "devices",
    "empty",
    "empty_cache",
    "kmeans",
    "load_kernel",
    "profile",
    "record",
    "settings",
    "use_device",
    "use_emulator",
    "zeros",
]
