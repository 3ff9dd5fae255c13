"""Shapes near the named workloads, each of which changes one thing, to show cliffs.

A row's "cost" is its time over its floor, against the same for the shape that it departs from. So
1 is as efficient as that shape, and 3 is a cliff. The floor is the larger of the flops and the
unavoidable bytes, weighed by how many flops a device of its kind does while it moves a byte.

The cases do not depend on each other. To fill the compile cache, share the names in `CASES` among
processes, and in each run `list(CASES[name].measure(device))`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from smalt._bench import Notes, Result, Workload, kmeans, networks
from smalt._bench._problems import PROBLEMS
from smalt._core import Device

_GPU_FLOPS_A_BYTE, _CPU_FLOPS_A_BYTE = 270, 20
_ROUNDS = 3
_PATIENCE_SECONDS = 0.25


@dataclass(frozen=True)
class _Work:
    flops: float
    bytes: float

    def floor(self, device: Device) -> float:
        """In flops."""
        balance = _GPU_FLOPS_A_BYTE if device.kind == "gpu" else _CPU_FLOPS_A_BYTE
        return max(self.flops, self.bytes * balance)


@dataclass(frozen=True)
class _Network:
    base: str = "mlp64"
    inputs: int = 64
    outputs: int = 64
    width: int = 64
    depth: int = 4
    rows: tuple[int, int] = (1 << 19, 1 << 14)  # On a GPU, and on a CPU.

    def measure(self, device: Device) -> Iterator[tuple[Result, _Work]]:
        sizes = {name: getattr(self, name) for name in ("inputs", "outputs", "width", "depth")}
        problem = replace(PROBLEMS["mlp64"], **sizes)
        rows = self.rows[device.kind != "gpu"]
        rows = 128 + rows % 2 if device.kind == "emulator" else rows
        first = self.inputs * self.width
        weights = first + self.width * (self.width * (self.depth - 1) + self.outputs)
        shape = f"{self.inputs} → {self.width} x {self.depth} → {self.outputs}"
        for result in networks.time_model(shape, problem, rows, device, _ROUNDS):
            value = 4 if result.size.endswith("float32") else 2
            # Training reads float32 targets, and needs no gradient for the inputs.
            flops, moved = {
                "train": (6 * weights - 2 * first, value * self.inputs + 4 * self.outputs),
                "infer": (2 * weights, value * (self.inputs + self.outputs)),
            }[result.task]
            yield replace(result, size=f"{shape}, {result.size}"), _Work(rows * flops, rows * moved)


@dataclass(frozen=True)
class _Clustering:
    base: str
    columns: int
    clusters: int
    rows: tuple[int, int]  # On a GPU, and on a CPU.
    weighted: bool = False
    dtype: str = "float32"

    def measure(self, device: Device) -> Iterator[tuple[Result, _Work]]:
        if self.dtype == "float64" and not device.has_float64:
            return
        rows = self.rows[device.kind != "gpu"]
        X = kmeans.mixture(rows, self.columns).astype(self.dtype, copy=False)
        weights = np.random.default_rng(0).random(rows, np.float32) + 0.5 if self.weighted else None
        name = f"{self.columns} columns, k = {self.clusters}, {self.dtype}"
        result = kmeans.time_iteration(
            name, X, self.clusters, device, weights=weights, patience=_PATIENCE_SECONDS
        )
        size = f"{result.size}, {self.dtype}" + ", weights" * self.weighted
        work = _Work(2 * X.size * self.clusters, X.nbytes + 4 * rows * (1 + self.weighted))
        yield replace(result, size=size, notes={"iterations": result.notes["iterations"]}), work


# A base comes before the cases that name it.
_NETWORKS = {
    "mlp64": _Network(),
    "batch-odd": _Network(rows=((1 << 19) + 1, (1 << 14) + 1)),
    "batch-ragged": _Network(rows=(400_003, 12_503)),
    "inputs-3": _Network(inputs=3),
    "inputs-63": _Network(inputs=63),
    "outputs-3": _Network(outputs=3),
    "63-to-3": _Network(inputs=63, outputs=3),
    **{f"depth-{depth}": _Network(depth=depth) for depth in (1, 2, 3, 5, 6, 7, 8)},
    "width-48": _Network(inputs=48, outputs=48, width=48),
    "width-256": _Network(width=256, rows=(1 << 18, 1 << 12)),
    "width-256x2": _Network(width=256, depth=2, rows=(1 << 18, 1 << 12)),
}
_TABLE = _Clustering("table", 14, 127, (1 << 22, 1 << 17))
_DESCRIPTORS = _Clustering("descriptors", 128, 1024, (1 << 20, 1 << 15))
_CLUSTERINGS = {
    "table": _TABLE,
    "table-k100": replace(_TABLE, clusters=100),
    "table-k1000": replace(_TABLE, clusters=1000),
    "table-columns-50": replace(_TABLE, columns=50),
    "table-weights": replace(_TABLE, weighted=True),
    "table-float64": replace(_TABLE, dtype="float64"),
    "descriptors": _DESCRIPTORS,
    "descriptors-k100": replace(_DESCRIPTORS, clusters=100),
    "descriptors-k1000": replace(_DESCRIPTORS, clusters=1000),
    "descriptors-columns-50": replace(_DESCRIPTORS, columns=50),
    "descriptors-columns-100": replace(_DESCRIPTORS, columns=100),
    "descriptors-weights": replace(_DESCRIPTORS, weighted=True),
    "descriptors-float64": replace(_DESCRIPTORS, dtype="float64"),
}
CASES: dict[str, _Network | _Clustering] = {**_NETWORKS, **_CLUSTERINGS}


def _sweep(workload: str, names: list[str], device: Device, _peers: bool) -> Iterator[Result]:
    costs: dict[tuple[str, str], float] = {}
    for name in names:
        base = CASES[name].base
        for result, work in CASES[name].measure(device):
            cost = costs[name, result.task] = result.seconds / work.floor(device)
            notes: Notes = {
                f"cost against {base}": round(cost / costs[base, result.task], 2),
                "GFLOP/s": round(work.flops / result.seconds / 1e9),
                "GB/s": round(work.bytes / result.seconds / 1e9, 1),
            }
            yield replace(result, workload=workload, notes=notes | result.notes)


WORKLOADS: dict[str, Workload] = {
    "sweep-networks": partial(_sweep, "sweep-networks", list(_NETWORKS)),
    "sweep-kmeans": kmeans.where_possible(partial(_sweep, "sweep-kmeans", list(_CLUSTERINGS))),
}
