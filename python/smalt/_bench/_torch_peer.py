"""The network workloads in plain PyTorch: eager on a CPU, under a CUDA graph on a GPU."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from smalt._bench import median_seconds
from smalt._bench._problems import Problem
from smalt._core import Device

_BATCHES = 4
_PRIMES = (1, 2654435761, 805459861)


class _HashGrid(nn.Module):
    """All the levels at once, one corner at a time."""

    def __init__(self, config: dict[str, Any], dims: int, device: str) -> None:
        super().__init__()
        levels = torch.arange(config["n_levels"], device=device)
        self.scales = config["base_resolution"] * config["per_level_scale"] ** levels - 1
        resolutions = self.scales.ceil().long() + 1
        self.sizes = (resolutions**dims).clamp(max=2 ** config["log2_hashmap_size"])
        self.offsets = self.sizes.cumsum(0) - self.sizes
        self.hashed = resolutions**dims > self.sizes
        self.strides = [resolutions**d for d in range(dims)]
        entries = (int(self.sizes.sum()), config["n_features_per_level"])
        self.table = nn.Parameter(torch.empty(entries, device=device).uniform_(-1e-4, 1e-4))

    def forward(self, x: Tensor) -> Tensor:
        position = x.T[:, :, None] * self.scales + 0.5
        lower, fraction = position.long(), position.frac()
        corners = []
        for bits in itertools.product((0, 1), repeat=len(position)):
            dense = mixed = torch.zeros_like(lower[0])
            for d, bit in enumerate(bits):
                dense = dense + (lower[d] + bit) * self.strides[d]
                mixed = mixed ^ (lower[d] + bit) * _PRIMES[d]
            entry = torch.where(self.hashed, mixed, dense) % self.sizes + self.offsets
            weight = math.prod(t if bit else 1 - t for t, bit in zip(fraction, bits, strict=True))
            values = self.table.index_select(0, entry.flatten()).view(*entry.shape, -1)
            corners.append(values * torch.as_tensor(weight)[..., None])
        return torch.stack(corners).sum(0).flatten(1)


def time_pytorch(problem: Problem, rows: int, task: str, device: Device) -> dict[str, float]:
    """The better time of bfloat16 and float32. Empty where PyTorch cannot do the same job."""
    on_cuda = device.name.startswith("cuda") and torch.cuda.is_available()
    if problem.encoding["otype"] == "OneBlob" or not (on_cuda or device.name == "cpu"):
        return {}
    torch.set_num_threads(torch.get_num_threads() if on_cuda else device.compute_units)
    dtypes = [torch.bfloat16] if on_cuda else [torch.bfloat16, torch.float32]
    return {"PyTorch": min(_time(problem, rows, task, device.name, dtype) for dtype in dtypes)}


def _time(problem: Problem, rows: int, task: str, device: str, dtype: torch.dtype) -> float:
    grid = None if problem.is_plain else _HashGrid(problem.encoding, problem.inputs, device)
    encoded = problem.inputs if grid is None else len(grid.scales) * grid.table.shape[1]
    layers: list[nn.Module] = []
    for fan_in, fan_out in itertools.pairwise(
        [encoded, *[problem.width] * problem.depth, problem.outputs]
    ):
        layers += [
            nn.Linear(fan_in, fan_out, bias=False, device=device, dtype=dtype),
            nn.ReLU(True),
        ]
    network = nn.Sequential(*layers[:-1])
    optimizer = (
        torch.optim.SGD(network.parameters(), 1e-3)
        if grid is None
        else torch.optim.Adam(
            [*network.parameters(), grid.table], fused=True, capturable=device != "cpu"
        )
    )
    inputs = torch.rand(_BATCHES, rows, problem.inputs, device=device)
    inputs = inputs.to(dtype) if grid is None else inputs
    targets = torch.rand(_BATCHES, rows, problem.outputs, device=device)

    def call(index: int) -> None:
        with torch.set_grad_enabled(task == "train"):
            x, y = inputs[index % _BATCHES], targets[index % _BATCHES]
            predicted = network(x if grid is None else grid(x).to(dtype))
            if task != "train":
                return
            predicted = predicted.float()
            if problem.loss == "L2":
                loss = nn.functional.mse_loss(predicted, y)
            else:
                loss = ((predicted - y).square() / (predicted.detach().square() + 0.01)).mean()
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()

    if device == "cpu":
        return median_seconds(call, lambda: None)
    with torch.cuda.device(device):
        return median_seconds(_as_graphs(call), torch.cuda.synchronize)


def _as_graphs(call: Callable[[int], None]) -> Callable[[int], None]:
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        for index in range(_BATCHES):
            call(index)
    graphs = [torch.cuda.CUDAGraph() for _ in range(_BATCHES)]
    for index, graph in enumerate(graphs):
        with torch.cuda.graph(graph):
            call(index)
    return lambda index: graphs[index % _BATCHES].replay()
