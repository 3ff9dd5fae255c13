"""torchvision registers its own operators' kernels and autocast rules for the devices it knows."""

from functools import partial
from types import ModuleType
from typing import Any

import torch

_NATIVE = ("nms", "roi_align", "_roi_align_backward")
_IN_FLOAT32 = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
_AUTOCAST = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("AutocastPrivateUse1"))
_library = torch.library.Library("torchvision", "IMPL")


def adapt(_torchvision: ModuleType) -> None:
    for name in _NATIVE:
        _library.impl(name, getattr(torch.ops.smalt_device, name).default, "PrivateUse1")
    for name in _IN_FLOAT32:
        operator = getattr(torch.ops.torchvision, name).default
        _library.impl(name, partial(_in_float32, operator), "AutocastPrivateUse1")


def _in_float32(operator: Any, *arguments: Any) -> Any:
    """Coordinates need the precision. The result has the first argument's dtype again."""
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        results = operator(*(x.float() if _is_narrow(x) else x for x in arguments))
        first, *others = results if isinstance(results, tuple) else (results,)
        first = first.to(arguments[0].dtype) if first.is_floating_point() else first
        return (first, *others) if others else first


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
