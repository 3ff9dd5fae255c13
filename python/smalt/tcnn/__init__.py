"""tiny-cuda-nn's PyTorch modules, on CPU and CUDA tensors. See docs/pytorch-modules.md."""

import sys

from smalt.tcnn import dpcpp, modules
from smalt.tcnn._bindings import BindingsFinder
from smalt.tcnn.modules import (
    Encoding,
    Network,
    NetworkWithInputEncoding,
    free_temporary_memory,
    supports_jit_fusion,
)

__all__ = [
    "Encoding",
    "Network",
    "NetworkWithInputEncoding",
    "free_temporary_memory",
    "patch",
    "supports_jit_fusion",
]


def patch() -> None:
    """Makes later imports of `tinycudann` and `tiny_dpcpp_nn` give Smalt's modules."""
    sys.modules["tinycudann"] = sys.modules[__name__]
    sys.modules["tinycudann.modules"] = modules
    sys.modules["tiny_dpcpp_nn"] = sys.modules["tiny_dpcpp_nn.modules"] = dpcpp
    if not any(isinstance(finder, BindingsFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, BindingsFinder())
