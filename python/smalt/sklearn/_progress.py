"""What `verbose` shows: a bar on a terminal, and scikit-learn's lines anywhere else."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SECONDS_BETWEEN_DRAWS = 0.1
_CELLS = 20


@contextmanager
def reporting(estimator: Any, unit: str) -> Iterator[dict[str, Any]]:
    """Gives the core's listeners for one fit, which counts in `unit`."""
    if not estimator.verbose:
        yield {}
    elif not (hasattr(sys.stdout, "isatty") and sys.stdout.isatty()):
        yield {"log": print}
    else:
        bar = _Bar(type(estimator).__name__, unit)
        try:
            yield {"progress": bar.advance, "poll": bar.tick}
        finally:
            bar.close()


class _Bar:
    """One line for each start. Before and between them it shows only the time."""

    def __init__(self, name: str, unit: str) -> None:
        self._name, self._unit = name, unit
        self._state = "working"
        self._began = self._drawn = time.monotonic()
        self._is_open = False

    def advance(self, done: int, most: int) -> None:
        cells = "#" * (_CELLS * done // most)
        limit = f" of at most {most}" if done < most else ""
        self._state = f"[{cells:<{_CELLS}}] {self._unit} {done}{limit}"
        if done == 0 or done == most or self._is_due():
            self._draw()
        if done == most:
            print()
            self._is_open = False
            self._state = "working"

    def tick(self) -> None:
        if self._is_due():
            self._draw()

    def close(self) -> None:
        """Erases a line that no start has finished."""
        if self._is_open:
            print("\r\x1b[K", end="", flush=True)

    def _is_due(self) -> bool:
        return time.monotonic() - self._drawn >= _SECONDS_BETWEEN_DRAWS

    def _draw(self) -> None:
        self._drawn, self._is_open = time.monotonic(), True
        line = f"{self._name}: {self._state}, {self._drawn - self._began:.1f} s"
        # A line that wrapped could not be drawn over.
        print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", flush=True)
