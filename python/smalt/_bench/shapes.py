"""Modules of many widths, depths, precisions and orders of derivative, beside torch.nn.

Every width meets every precision and every order. The depths take turns, so that each of them
meets all of those too.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from smalt._bench import Result, Workload
from smalt._bench.jobs import prepare_torch
from smalt._core import Device

if TYPE_CHECKING:
    from smalt._bench._jobs import Job

_WIDTHS = (16, 32, 64, 128, 256, 512, 1024)
_DEPTHS = (0, 1, 2, 3, 4, 6, 8, 12)
_PRECISIONS = ("float16", "bfloat16", "float32")
_ORDERS = (1, 2, 3)
_LOG2_VALUES_IN_A_LAYER = 23


@dataclass(frozen=True)
class Shape:
    """`order` is that of the training step's highest derivative: 3 for a loss on a Laplacian."""

    width: int
    depth: int
    precision: str
    order: int

    def job(self) -> "Job":
        import torch

        from smalt._bench import _jobs
        from smalt._bench._fields import mlp_config

        plain = self.order == 1
        # Without a hidden layer, only an output activation gives derivatives that vary.
        network = mlp_config(self.width, self.depth, "None" if plain or self.depth else "Tanh")
        return _jobs.Job(
            inputs=32 if plain else 2,
            outputs=4 if plain else 1,
            log2_rows=_LOG2_VALUES_IN_A_LAYER + 1 - self.width.bit_length(),
            network=network | {"activation": "ReLU" if plain else "Tanh"},
            dtype=getattr(torch, self.precision),
            loss=(_jobs.squares, _jobs.eikonal, _jobs.poisson)[self.order - 1],
            tasks=("train", "infer") if plain else ("train",),
            remark=f"{self.width} x {self.depth}, order {self.order}",
        )


SHAPES = [
    Shape(width, depth, precision, order)
    for (width, precision, order), depth in zip(
        itertools.product(_WIDTHS, _PRECISIONS, _ORDERS), itertools.cycle(_DEPTHS), strict=False
    )
]


def _sweep(device: Device, peers: bool) -> Iterator[Result]:
    if not prepare_torch(device):
        return
    from smalt._bench._jobs import time_job

    for shape in SHAPES:
        yield from time_job("sweep-shapes", shape.job(), device, peers)


WORKLOADS: dict[str, Workload] = {"sweep-shapes": _sweep}
