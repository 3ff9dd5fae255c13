"""Finds the NumPy arrays that a step makes for itself, which its replays would not make again."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from smalt._core import is_recording, refuse_if_recording

Result = TypeVar("Result")


class HostArrays:
    """The recorded call may use those that the warm-up used, and Smalt's own results."""

    def __init__(self) -> None:
        self._earlier: dict[int, NDArray[Any]] = {}  # Held, so that no new array gets an address.
        self.results: list[NDArray[Any]] = []

    def watch(self, step: Callable[[], Result]) -> Result:
        self.results.clear()
        token = watched.set(self)
        try:
            return step()
        finally:
            watched.reset(token)

    def note(self, array: NDArray[Any], what: str) -> None:
        address = array.ctypes.data
        if not is_recording():
            self._earlier[address] = array
        elif array.size and not (
            address in self._earlier or any(np.may_share_memory(array, r) for r in self.results)
        ):
            refuse_if_recording(
                f"{what} is another NumPy array in each call, and a replay runs no NumPy; make it "
                "once outside the step, and fill it between replays or with a kernel"
            )


watched: ContextVar[HostArrays | None] = ContextVar("watched", default=None)
