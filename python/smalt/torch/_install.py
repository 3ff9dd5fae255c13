"""Registering the device with PyTorch, which can be done once in a process."""

import atexit
import ctypes
import os
import warnings
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch.utils import backend_registration

from smalt import _core, _settings
from smalt._core import Device
from smalt._torch_shim import shim_image
from smalt.torch import _adapters
from smalt.torch._adapters.patching import around

# The shim's own operators.
_SCHEMAS = (
    "default_generator(Device device) -> Generator",
    "define_fusion(str[] operations, str[] dtypes, int[][] arguments) -> int",
    "prepare_fusion(int fusion, Device device, int[] layout) -> ()",
    "finish_preparing(int fusion) -> ()",
    "run_fusion(int fusion, Tensor(a!)[] tensors, int[] layout, Scalar[] numbers) -> ()",
    "reserve_draws(Device device, int count) -> Tensor",
    "empty_backward(Device device) -> ()",
    "has_allocated(Device device) -> bool",
    "join_group(__torch__.torch.classes.c10d.ProcessGroup group, bool nccl) -> ()",
    "nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    "prepare_to_verify() -> ()",
    "roi_align(Tensor input, Tensor rois, float spatial_scale, int pooled_height, int pooled_width,"
    " int sampling_ratio, bool aligned) -> Tensor",
    "_roi_align_backward(Tensor grad, Tensor rois, float spatial_scale, int pooled_height,"
    " int pooled_width, int batch_size, int channels, int height, int width, int sampling_ratio,"
    " bool aligned) -> Tensor",
)
_MOST_INDICES = 64  # Kernel::kMaxDevices, which sizes the shim's tables.
_library = torch.library.Library("smalt_device", "DEF")


def one_for_each_rank(devices: list[Device]) -> list[Device]:
    """A program under torchrun takes its local rank as its index, so too few devices are shared."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    count = min(int(ranks), _MOST_INDICES) if ranks.isdecimal() else 0
    return [devices[index % len(devices)] for index in range(max(count, len(devices)))]


def register(chosen: list[Device], module: ModuleType) -> None:
    """Makes `chosen` the devices smalt:0, smalt:1, ... and `module` torch.smalt."""
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise ImportError(
            f"PyTorch has room for one added device, and {taken!r} has taken it; "
            "use smalt.torch in a process of its own"
        )
    shim = ctypes.CDLL(str(_core.image_path(shim_image())))
    for schema in _SCHEMAS:
        _library.define(schema)
    backend_registration.rename_privateuse1_backend("smalt")
    torch._register_device_module("smalt", module)
    shim.smalt_torch_install.restype = ctypes.c_char_p
    names = (ctypes.c_char_p * len(chosen))(*(device.name.encode() for device in chosen))
    if problem := shim.smalt_torch_install(names, len(chosen)):
        raise ImportError(f"PyTorch {torch.__version__} refused the device: {problem.decode()}")
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)

    from smalt.torch import _recurrent

    _recurrent.register()
    # nn.Transformer's inference shortcuts need nested tensors, which the device does not have.
    torch.backends.mha.set_fastpath_enabled(False)
    _watch_native_devices()
    _adapters.install()
    _settings.observers.append(_follow_settings)
    _follow_settings()
    atexit.register(_drain_autograd, os.getpid(), len(chosen))


def _follow_settings() -> None:
    if _settings.settings.verify:
        torch.ops.smalt_device.prepare_to_verify()


def _watch_native_devices() -> None:
    torch.cuda._lazy_call(_explain_native_backward)
    torch.xpu._lazy_call(_explain_native_backward)


@cache
def _explain_native_backward() -> None:
    """Libraries start CUDA just to ask it questions, so only a pass that fails is worth a word."""

    @around(torch.autograd, "_engine_run_backward")
    def run(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return original(*arguments, **keywords)
        except RuntimeError as error:
            if "INTERNAL ASSERT" not in str(error) or "stream" not in str(error):
                raise
            raise RuntimeError(
                "this process has imported smalt.torch, after which PyTorch cannot run backward "
                "passes on its own cuda or xpu tensors; move them to 'smalt', or use separate "
                "processes"
            ) from error


def check_autograd(count: int) -> None:
    """Autograd makes a thread for each device in the first backward pass, and never any more."""
    try:
        torch.ops.smalt_device.empty_backward(torch.device("smalt", count - 1))
    except RuntimeError:
        torch.autograd.set_multithreading_enabled(False)
        warnings.warn(
            "a backward pass ran before smalt.torch was imported or this process was forked, so "
            "only this thread can run one on the smalt device; import smalt.torch first",
            RuntimeWarning,
            stacklevel=3,
        )


def _drain_autograd(process: int, count: int) -> None:
    """An autograd thread that frees Python objects while the interpreter exits aborts the process.
    It has freed all of one task's before it starts the next.
    """
    for device in (torch.device("smalt", index) for index in range(count)):
        if os.getpid() == process and torch.ops.smalt_device.has_allocated(device):
            torch.ops.smalt_device.empty_backward(device)
