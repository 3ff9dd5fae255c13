"""One accelerator runtime under tiny-cuda-nn's networks, scikit-learn's KMeans and PyTorch."""

from smalt._codebook import Codebook
from smalt._core import Device
from smalt._devices import devices, empty_cache, use_device
from smalt._emulator import use_emulator
from smalt._kernel import Kernel, load_kernel
from smalt._kmeans import Clustering, kmeans
from smalt._model import Model
from smalt._profile import profile
from smalt._settings import settings

__version__ = "0.1.0"

__all__ = [
    "Clustering",
    "Codebook",
    "Device",
    "Kernel",
    "Model",
    "devices",
    "empty_cache",
    "kmeans",
    "load_kernel",
    "profile",
    "settings",
    "use_device",
    "use_emulator",
]
