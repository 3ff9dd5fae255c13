"""Recording a step, and replaying it."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Generic, TypeVar

from smalt import _core
from smalt._interop.watch import HostArrays

Result = TypeVar("Result")


class Graph(Generic[Result]):
    """A step from `record`. It keeps every array and model's memory that the step used."""

    def __init__(self, native: _core.Graph, result: Result) -> None:
        self._replay = native.replay
        self._result = result

    def __call__(self) -> Result:
        """Repeats the step's work on the same arrays, and returns `result`."""
        self._replay()
        return self._result

    @property
    def result(self) -> Result:
        """What the recorded call returned. Each replay fills its arrays and losses anew."""
        return self._result


def record(step: Callable[[], Result]) -> Graph[Result]:
    """Calls `step` twice, to warm up and to record. Both calls take effect.

    Only the work that it gives to Smalt is replayed: its Python code does not run again, and the
    numbers that it passed stay as they were.

    Raises:
        RuntimeError: The step did something that a replay could not, such as reading a result.
    """
    if not callable(step):
        raise TypeError(f"step is a {type(step).__name__}; give a function without arguments")
    _core.refuse_if_recording("it records a graph of its own; call its step instead")
    arrays = HostArrays()
    arrays.watch(step)
    with closing(_core.Recorder(_core.RecorderMode.run)) as recorder:
        try:
            with _watching_pytorch(recorder):
                result = arrays.watch(step)
        except RuntimeError as error:
            if not recorder.refusal:
                raise
            raise RuntimeError(f"{_offending_call(error)}: {error}") from error
        return Graph(recorder.finish(), result)


def _watching_pytorch(recorder: _core.Recorder) -> AbstractContextManager[object]:
    if "torch" not in sys.modules:
        return nullcontext()
    from smalt._graph_torch import watching

    return watching(recorder)


def _offending_call(error: Exception) -> str:
    """The innermost one outside Smalt and PyTorch."""
    modules = (sys.modules[name] for name in ("smalt", "torch") if name in sys.modules)
    folders = tuple(module.__path__[0] + os.sep for module in modules)
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if not f.filename.startswith(folders)), frames[-1])
    return f"{frame.filename}:{frame.lineno}" + (f", `{frame.line}`" if frame.line else "")
