"""Changes to the whole process that last for a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Overrides:
    """Keeps named values right when the blocks of several threads overlap, and end in any order.

    The newest block that is still open decides a value. When none is, the first value returns.
    """

    def __init__(self, read: Callable[[str], Any], write: Callable[[dict[str, Any]], None]) -> None:
        self._read, self._write = read, write
        self._lock = threading.RLock()
        self._first: dict[str, Any] = {}
        self._blocks: dict[object, dict[str, Any]] = {}

    @contextmanager
    def applying(self, values: dict[str, Any]) -> Iterator[None]:
        block = object()
        try:
            with self._lock:
                self._first = {name: self._read(name) for name in values} | self._first
                self._blocks[block] = values
                self._write(values)
            yield
        finally:
            with self._lock:
                self._blocks.pop(block, None)
                still: dict[str, Any] = {}
                for other in self._blocks.values():
                    still |= other
                self._write({n: v for n, v in (self._first | still).items() if n in values})
                self._first = {name: self._first[name] for name in still}
