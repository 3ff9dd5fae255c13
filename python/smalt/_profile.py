"""The profiler and its reports."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smalt import _core
from smalt._files import replacing

_ACCESSES = ("loads", "stores", "atomics")
_COUNTERS = (*_ACCESSES, "barriers")
_SHADES = "·░▒▓█"  # None, then quarters of the busiest tile's count.


@dataclass(frozen=True, eq=False)
class KernelReport:
    """One kernel's launches on one device."""

    name: str
    variant: str
    device: str
    launches: int
    seconds: float
    # On the emulator: "loads", "stores", "atomics" and "barriers", each indexed [row, column].
    counts: dict[str, NDArray[np.int64]]

    def heat_map(self, counter: str = "accesses") -> str:
        """Draws one of `counts` by tile. "accesses" is loads, stores and atomics together."""
        if counter not in ("accesses", *_COUNTERS):
            raise ValueError(f"counter is {counter!r}; choose accesses, {', '.join(_COUNTERS)}")
        if not self.counts:
            raise ValueError(f"{self.name} ran on {self.device}; only emu counts by tile")
        grid = (
            np.sum([self.counts[c] for c in _ACCESSES], axis=0)
            if counter == "accesses"
            else self.counts[counter]
        )
        most = int(grid.max())
        title = f"{self.name}: {counter} by tile, from {grid.min():,} to {most:,}"
        if most:
            title += f"; the busiest has {most / grid.mean():.2f} times the mean"
        levels = np.ceil(grid * (len(_SHADES) - 1) / max(most, 1)).astype(int)
        lines = [title, "   " + "".join(f"{column:>3}" for column in range(grid.shape[1]))]
        for row, shades in enumerate(levels):
            lines.append(f"{row:>3}" + "".join(f" {_SHADES[level] * 2}" for level in shades))
        return "\n".join(lines)


class Report:
    """What `profile` measured. Print it for a table, and the emulator's heat maps."""

    def __init__(self) -> None:
        self._stopped: _core.Profile | None = None

    @property
    def kernels(self) -> list[KernelReport]:
        """The kernels that ran, those that took longest first."""
        return sorted(map(_summarise, self._profile.kernels), key=lambda kernel: -kernel.seconds)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes every launch as a Chrome trace, which Perfetto opens too."""
        kernels = self._profile.kernels
        devices = list(dict.fromkeys(kernel.device for kernel in kernels))
        events: list[dict[str, object]] = [
            {"ph": "M", "name": "process_name", "pid": number, "args": {"name": device}}
            for number, device in enumerate(devices, 1)
        ]
        for launch in self._profile.launches:
            kernel = kernels[launch.kernel]
            events.append(
                {
                    "ph": "X",
                    "name": kernel.name,
                    "cat": kernel.variant,
                    "pid": devices.index(kernel.device) + 1,
                    "tid": launch.queue + 1,
                    "ts": launch.start * 1e6,
                    "dur": launch.seconds * 1e6,
                    "args": {
                        key: getattr(launch, key)
                        for key in ("groups", "group_size", "scratch_bytes")
                    },
                }
            )
        with replacing(path) as file:
            file.writelines(map(str.encode, json.JSONEncoder().iterencode({"traceEvents": events})))

    def __str__(self) -> str:
        kernels = self.kernels
        if not kernels:
            return "No kernel was launched."
        emulated = [kernel for kernel in kernels if kernel.counts]
        counters = _COUNTERS if emulated else ()
        total = sum(kernel.seconds for kernel in kernels) or 1.0
        rows = [
            ["kernel", "variant", "device", "launches", "total ms", "mean us", "share", *counters]
        ]
        for kernel in kernels:
            times = f"{kernel.seconds * 1e3:.3f}", f"{kernel.seconds * 1e6 / kernel.launches:.1f}"
            counts = [f"{kernel.counts[c].sum():,}" if kernel.counts else "" for c in counters]
            labels = kernel.name, kernel.variant, kernel.device
            rows.append(
                [*labels, str(kernel.launches), *times, f"{kernel.seconds / total:.0%}", *counts]
            )
        return "\n\n".join([_table(rows, labels=3), *(kernel.heat_map() for kernel in emulated)])

    @property
    def _profile(self) -> _core.Profile:
        if self._stopped is None:
            raise RuntimeError("the report is not ready; read it after the `with` block")
        return self._stopped


@contextmanager
def profile() -> Iterator[Report]:
    """Times the kernels that any thread launches within the block, and waits for them."""
    report, profiler = Report(), _core.Profiler()
    try:
        yield report
    finally:
        report._stopped = profiler.stop()


def _summarise(kernel: _core.KernelProfile) -> KernelReport:
    tiles = kernel.tiles
    counts = {
        counter: np.array([getattr(tile, counter) for tile in tiles]).reshape(-1, kernel.columns)
        for counter in (_COUNTERS if tiles else ())
    }
    return KernelReport(
        kernel.name, kernel.variant, kernel.device, kernel.launches, kernel.seconds, counts
    )


def _table(rows: list[list[str]], labels: int) -> str:
    """The first `labels` columns are set to the left, and the numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{{:{'<' if at < labels else '>'}{width}}}" for at, width in enumerate(widths)]
    return "\n".join("  ".join(formats).format(*row).rstrip() for row in rows)
