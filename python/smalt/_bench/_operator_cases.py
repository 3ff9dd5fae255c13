"""Times single operators on one of PyTorch's devices, and prints JSON.

The arguments are the device, the number of elements in a large case, and a pattern of names.
"""

import json
import math
import re
import sys
import time
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 256
_SECONDS_A_ROUND = 0.002
_ROUNDS = 5


class Data:
    """Operands of about `count` elements, with the same values on every device."""

    def __init__(self, count: int, device: str) -> None:
        self.device, self.count, self.side = device, count, math.isqrt(count)
        self.channels = min(self.side // 4, 32)
        self.batch = max(self.side // 512, 1)
        self.width = math.isqrt(count // self.channels // self.batch)

    def normal(self, *shape: int, seed: int = 0) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=torch.Generator().manual_seed(1)).to(self.device)

    x = cached_property(lambda d: d.normal(d.side, d.side))
    y = cached_property(lambda d: d.normal(d.side, d.side, seed=1))
    p = cached_property(lambda d: d.x.sigmoid())
    row = cached_property(lambda d: d.normal(d.side))
    edges = cached_property(lambda d: d.row.sort().values)
    mask = cached_property(lambda d: d.y > 0)
    rows = cached_property(lambda d: d.integers(d.side, d.side))
    order = cached_property(lambda d: d.row.argsort())
    index = cached_property(lambda d: d.integers(d.side, d.side, d.side))
    bags = cached_property(lambda d: d.integers(d.side, d.side // 4, 8))
    points = cached_property(lambda d: d.normal(d.side // 2, min(d.side, 32)))
    image = cached_property(lambda d: d.normal(d.batch, d.channels, d.width, d.width))
    last = cached_property(lambda d: d.image.contiguous(memory_format=torch.channels_last))
    grid = cached_property(lambda d: d.normal(d.batch, d.width, d.width, 2).tanh())
    logits = cached_property(lambda d: d.normal(1, min(d.count, 50257)))
    tokens = cached_property(lambda d: d.integers(50, 1, d.side))


Case = Callable[[Data], Any]


def _trained(name: str, function: Callable[[Tensor, Data], Tensor]) -> Case:
    """The function of the operand `name`, and its gradient."""

    def run(d: Data) -> Any:
        x = getattr(d, name).detach().requires_grad_()
        y = function(x, d)
        return torch.autograd.grad(y, x, y.detach())

    return run


def _resized(mode: str, scale: float, **options: Any) -> Callable[[Tensor, Data], Tensor]:
    return lambda x, _: F.interpolate(x, scale_factor=scale, mode=mode, **options)


# These are timed alone, and with their gradients.
_DIFFERENTIABLE: dict[str, tuple[str, Callable[[Tensor, Data], Tensor]]] = {
    **{
        name: ("x", lambda x, _, name=name: getattr(F, name)(x))
        for name in [
            "elu",
            "gelu",
            "glu",
            "hardswish",
            "logsigmoid",
            "mish",
            "relu",
            "silu",
            "softplus",
        ]
    },
    "prelu": ("x", lambda x, d: F.prelu(x, d.row)),
    "x[rows]": ("x", lambda x, d: x[d.rows]),
    "x[mask]": ("x", lambda x, d: x[d.mask]),
    "gather": ("x", lambda x, d: x.gather(1, d.index)),
    "embedding": ("x", lambda x, d: F.embedding(d.rows, x)),
    "embedding_bag": ("x", lambda x, d: F.embedding_bag(d.bags, x)),
    "cross_entropy": ("x", lambda x, d: F.cross_entropy(x, d.rows)),
    "mse_loss": ("x", lambda x, d: F.mse_loss(x, d.y)),
    "huber_loss": ("x", lambda x, d: F.huber_loss(x, d.y)),
    "binary_cross_entropy": ("p", lambda x, d: F.binary_cross_entropy(x, d.p.T)),
    "reflection_pad": ("image", lambda x, _: F.pad(x, (1, 1, 1, 1), "reflect")),
    "nearest": ("image", _resized("nearest", 2)),
    "bilinear": ("image", _resized("bilinear", 2)),
    "bilinear, channels last": ("last", _resized("bilinear", 2)),
    "bicubic": ("image", _resized("bicubic", 1.5)),
    "antialias": ("image", _resized("bilinear", 0.3, antialias=True)),
    "max_pool": ("image", lambda x, _: F.max_pool2d(x, 3, 2, 1)),
    "max_pool, channels last": ("last", lambda x, _: F.max_pool2d(x, 3, 2, 1)),
    "avg_pool": ("image", lambda x, _: F.avg_pool2d(x, 2)),
    "adaptive_avg_pool": ("image", lambda x, _: F.adaptive_avg_pool2d(x, 7)),
    "grid_sample": ("image", lambda x, d: F.grid_sample(x, d.grid, align_corners=False)),
    "cdist": ("points", lambda x, d: torch.cdist(x, d.points, 1)),
    "pdist": ("points", lambda x, _: F.pdist(x)),
}
_UNARY = [
    "atan",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "lgamma",
    "log",
    "log1p",
    "nan_to_num",
    "sin",
    "sinh",
    "tanh",
    "tril",
]
CASES: dict[str, Case] = {
    **{k: lambda d, v=v: v[1](getattr(d, v[0]), d) for k, v in _DIFFERENTIABLE.items()},
    **{f"{name}, gradient": _trained(*case) for name, case in _DIFFERENTIABLE.items()},
    **{name: lambda d, name=name: getattr(torch, name)(d.p) for name in _UNARY},
    "x[:, rows]": lambda d: d.x[:, d.rows],
    "x[index, index]": lambda d: d.x[d.index, d.index.T],
    "index_put": lambda d: d.x.index_put([d.order], d.y),
    "x[mask] = 0": lambda d: d.x.index_put([d.mask], d.row[0]),
    "index_add": lambda d: d.x.index_add(0, d.rows, d.y),
    "scatter_add": lambda d: d.x.scatter_add(1, d.index, d.y),
    "masked_select": lambda d: d.x.masked_select(d.mask),
    "masked_scatter": lambda d: d.x.masked_scatter(d.mask, d.y),
    "masked_fill": lambda d: d.x.masked_fill(d.mask, 0),
    "nonzero": lambda d: d.mask.nonzero(),
    "one_hot": lambda d: F.one_hot(d.rows, d.side),
    "repeat_interleave": lambda d: d.rows.repeat_interleave(d.rows),
    "roll": lambda d: d.x.roll((3, -3), (0, 1)),
    "pixel_shuffle": lambda d: F.pixel_shuffle(d.image, 2),
    "unfold": lambda d: F.unfold(d.image, 2),
    "sort": lambda d: d.x.sort().values,
    "sort, one line": lambda d: d.logits.sort(descending=True).values,
    "topk": lambda d: d.x.topk(5).values,
    "topk, one line": lambda d: d.logits.topk(50).values,
    "median": lambda d: d.x.median(1).values,
    "unique": lambda d: d.index.unique(),
    "bucketize": lambda d: torch.bucketize(d.x, d.edges),
    "bincount": lambda d: d.index.view(-1).bincount(),
    "isin": lambda d: torch.isin(d.tokens, d.rows[:2]),
    "argmax": lambda d: d.x.argmax(1),
    "argmax, one line": lambda d: d.logits.argmax(1),
    "cumsum": lambda d: d.p.cumsum(1),
    "cumsum, columns": lambda d: d.p.cumsum(0),
    "var": lambda d: d.x.var(1),
    "vector_norm": lambda d: torch.linalg.vector_norm(d.x),
    "normalize": lambda d: F.normalize(d.x),
    "any": lambda d: d.mask.any(1),
    "dot": lambda d: d.p.view(-1) @ d.p.view(-1),
    "mv": lambda d: d.x @ d.row,
    "arange": lambda d: torch.arange(d.count, device=d.device),
    "linspace": lambda d: torch.linspace(0, 1, d.count, device=d.device),
    "eye": lambda d: torch.eye(d.side, device=d.device),
    "full": lambda d: torch.full((d.count,), 2.0, device=d.device),
    # Devices draw different numbers, so only their shapes are compared.
    "random: rand": lambda d: torch.rand_like(d.x),
    "random: randn": lambda d: torch.randn_like(d.x),
    "random: dropout": lambda d: F.dropout(d.x, 0.1),
    "random: multinomial": lambda d: d.p.multinomial(1),
    "random: randperm": lambda d: torch.randperm(d.count // 16, device=d.device),
}


def _digest(name: str, result: Any) -> list[float]:
    """The result's size, and some of its values."""
    flat = (result[0] if isinstance(result, tuple) else result).detach().flatten()
    values = flat[:: max(len(flat) // 61, 1)].cpu().double().tolist()
    return [len(flat), *([] if name.startswith("random") else values)]


def measure(name: str, data: Data, synchronize: Callable[[], Any]) -> dict[str, Any]:
    """The least time of a few rounds, which are short since there are hundreds of cases."""

    def round_of(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            CASES[name](data)
        synchronize()
        return (time.perf_counter() - start) / calls

    digest = _digest(name, CASES[name](data))
    calls = math.ceil(_SECONDS_A_ROUND / round_of(1))
    return {"digest": digest, "seconds": min(round_of(calls) for _ in range(_ROUNDS))}


def main(device: str, large: str, pattern: str) -> None:
    if device == "smalt":
        import smalt.torch  # noqa: F401
    warnings.simplefilter("ignore")
    # Handing a backward pass to the device's thread is no operator's cost.
    torch.autograd.set_multithreading_enabled(False)
    synchronize = torch.get_device_module(device).synchronize
    names = [name for name in CASES if re.search(pattern, name)]
    rows = []
    for count in (TINY, int(large)):
        data = Data(count, device)
        rows += [
            {"name": name, "count": count} | measure(name, data, synchronize) for name in names
        ]
    print(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
