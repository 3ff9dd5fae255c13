"""One accelerator runtime under tiny-cuda-nn's networks, scikit-learn's KMeans and PyTorch."""

from smalt._core import Device
from smalt._devices import devices, use_device

__version__ = "0.1.0"

__all__ = ["Device", "devices", "use_device"]
