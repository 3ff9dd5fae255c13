"""PyTorch within a recorded step. Only its operators on the smalt device reach the recorder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from smalt import _core

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@contextmanager
def watching(recorder: _core.Recorder) -> Iterator[None]:
    """A recorder sees one thread, so backward passes stay on this one."""
    with torch.autograd.set_multithreading_enabled(False), _OtherDevices(recorder):
        yield


class _OtherDevices(TorchDispatchMode):
    """Refuses work on other devices' tensors, which a replay would leave out."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else compiled functions would run as they are written."""
        return True

    def __init__(self, recorder: _core.Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    def __torch_dispatch__(
        self,
        operator: Any,
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if isinstance(operator, HigherOrderOperator):
            _require_smalt_device(operator, (arguments, keywords))
            return operator(*arguments, **keywords)
        if operator.is_view:
            return operator(*arguments, **keywords)
        if operator.overloadpacket.__name__ in _ALLOCATIONS:
            result = operator(*arguments, **keywords)
            if result.device.type != "smalt":  # PyTorch must not hand its memory out again.
                self._recorder.hold(result)
            return result
        _require_smalt_device(operator, (arguments, keywords))
        result = operator(*arguments, **keywords)
        _require_smalt_device(operator, result)
        return result


def _require_smalt_device(operator: Any, values: Any) -> None:
    for value in tree_flatten(values)[0]:
        if isinstance(value, torch.Tensor) and value.device.type != "smalt":
            _core.refuse_if_recording(
                f"PyTorch itself runs {operator} on a {value.device.type} tensor; do that outside "
                "the step, or on the smalt device. An optimizer needs capturable=True or fused=True"
            )
