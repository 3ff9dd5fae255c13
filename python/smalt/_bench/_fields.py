"""The models of the `nerfacto` and `sdf` workloads, for any library with tinycudann's classes."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from smalt import settings, tcnn
from smalt._bench import median_seconds

_OUR_PACKAGE = Path(__file__).parents[1]
_BATCHES = 4
_CHECKED_RAYS = 64
_TOLERANCE = 5e-2  # ReLUs near zero flip in float16.


def has_tinycudann(device: str) -> bool:
    """Whether tiny-cuda-nn's own package, and not Smalt's stand-in, is there for the device."""
    spec = importlib.util.find_spec("tinycudann") if device.startswith("cuda") else None
    return spec is not None and not Path(spec.origin or "").is_relative_to(_OUR_PACKAGE)


def tinycudann() -> Any:
    """Raises if it was built for another GPU or PyTorch."""
    return importlib.import_module("tinycudann")


def grid_config(
    levels: int, log2_entries: int, finest: int, coarsest: int = 16, **keys: Any
) -> dict[str, Any]:
    growth = (finest / coarsest) ** (1 / (levels - 1))
    sizes = {"n_levels": levels, "log2_hashmap_size": log2_entries, "per_level_scale": growth}
    return (
        {"otype": "HashGrid", "n_features_per_level": 2, "base_resolution": coarsest} | sizes | keys
    )


def mlp_config(width: int, depth: int, last: str = "None") -> dict[str, Any]:
    sizes = {"n_neurons": width, "n_hidden_layers": depth}
    return {"otype": "FullyFusedMLP", "activation": "ReLU", "output_activation": last} | sizes


def along_rays(rays: int, samples: int) -> Tensor:
    """Sorted samples on segments between random points of the unit cube."""
    start, end = torch.rand(2, rays, 1, 3)
    return torch.lerp(start, end, torch.rand(rays, samples, 1).sort(1).values).flatten(0, 1)


class _Nerfacto(nn.Module):
    def __init__(self, library: Any, **options: Any) -> None:
        super().__init__()
        self.proposals = nn.ModuleList(
            nn.Sequential(
                library.Encoding(3, grid_config(5, 17, finest), **options),
                library.Network(10, 1, mlp_config(16, 1), **options),
            )
            for finest in (128, 256)
        )
        grid, harmonics = grid_config(16, 19, 2048), {"otype": "SphericalHarmonics", "degree": 4}
        self.base = library.NetworkWithInputEncoding(3, 16, grid, mlp_config(64, 1), **options)
        self.harmonics = library.Encoding(3, harmonics, **options)
        self.head = library.Network(63, 3, mlp_config(64, 2, "Sigmoid"), **options)

    @staticmethod
    def batch(rays: int) -> list[Tensor]:
        """Three sets of positions, then directions, appearance codes and colours."""
        positions = [along_rays(rays, samples).requires_grad_() for samples in (256, 96, 48)]
        return positions + [torch.rand(rays, n).repeat_interleave(48, 0) for n in (3, 32, 3)]

    def forward(self, *batch: Tensor) -> Tensor:
        *coarse, fine, directions, appearance, colours = batch
        base = self.base(fine)
        features = [self.harmonics(directions), base[:, 1:], appearance]
        loss: Tensor = (self.head(torch.cat(features, 1)).float() - colours).square().mean()
        densities = [field(x) for field, x in zip(self.proposals, coarse, strict=True)]
        return sum((density.float().exp().mean() for density in [*densities, base[:, 0]]), loss)


class _Sdf(nn.Module):
    def __init__(self, library: Any, **options: Any) -> None:
        super().__init__()
        self.grid = library.Encoding(
            3, grid_config(16, 19, 2048, interpolation="Smoothstep"), **options
        )
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.Softplus(), nn.Linear(64, 1))

    @staticmethod
    def batch(rays: int) -> list[Tensor]:
        return [along_rays(rays, 48).requires_grad_()]

    def forward(self, x: Tensor) -> Tensor:
        distance = self.mlp(self.grid(x).float())
        (normal,) = torch.autograd.grad(distance, x, torch.ones_like(distance), create_graph=True)
        loss: Tensor = (normal.norm(dim=1) - 1).square().mean() + distance.abs().mean()
        return loss


_MODELS: dict[str, Any] = {"nerfacto": _Nerfacto, "sdf": _Sdf}


def _in_float16(name: str, library: Any, device: str) -> Any:
    """Products and results as tinycudann has them."""
    with settings.override(tcnn_float16=True):
        return _MODELS[name](library).to(device)


def _copy_to(device: str, batch: list[Tensor]) -> list[Tensor]:
    return [each.detach().to(device).requires_grad_(each.requires_grad) for each in batch]


def _step(model: nn.Module, batch: list[Tensor]) -> Tensor:
    model.zero_grad()
    for each in batch:
        each.grad = None
    loss: Tensor = model(*batch)
    torch.autograd.backward(loss)
    return loss


def check_step(name: str, device: str) -> None:
    """Compares the loss and every parameter's gradient with float32 on the CPU."""
    torch.manual_seed(0)
    exact, model = _MODELS[name](tcnn, dtype=torch.float32).cpu(), _in_float16(name, tcnn, device)
    for values, twin in zip(exact.parameters(), model.parameters(), strict=True):
        # Initial grids are too faint for an error in them to show.
        values.data = torch.where(values.abs() <= 1e-4, values * 1e3, values).detach()
        twin.data.copy_(values)
    batch = exact.batch(_CHECKED_RAYS)
    results = [
        {"loss": _step(each, _copy_to(place, batch))}
        | {key: values.grad for key, values in each.named_parameters() if values.numel()}
        for each, place in ((exact, "cpu"), (model, device))
    ]
    for key, expected in results[0].items():
        require_close(key, results[1][key], expected, _TOLERANCE)


def require_close(what: str, actual: Any, expected: Any, tolerance: float) -> None:
    error = ((actual.to(expected) - expected).norm() / expected.norm()).item()
    if not error < tolerance:
        raise RuntimeError(f"the benchmark's {what} is wrong: relative error {error:.2g}")


def _prepare(name: str, library: Any, rays: int, device: str) -> list[Callable[[], Tensor]]:
    """A step on each batch."""
    torch.manual_seed(0)
    model = _in_float16(name, library, device)
    return [partial(_step, model, _copy_to(device, model.batch(rays))) for _ in range(_BATCHES)]


def _time(steps: Sequence[Callable[[], object]], device: str) -> float:
    return median_seconds(
        lambda index: steps[index % _BATCHES](),
        lambda: None if device == "cpu" else torch.cuda.synchronize(device),
    )


def time_step(name: str, library: Any, rays: int, device: str) -> float:
    """Seconds for one eager forward and backward pass."""
    return _time(_prepare(name, library, rays, device), device)


def time_replay(name: str, rays: int, device: str) -> float:
    """The same as a CUDA graph, which leaves out the host's part."""
    steps, graphs = _prepare(name, tcnn, rays, device), []
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        for step in steps:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                expected = step().item()
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1], stream=stream):
                loss = step().detach()
            graphs[-1].replay()
            if not abs(loss.item() / expected - 1) < _TOLERANCE:
                raise RuntimeError(f"the graph's loss is {loss.item()}, and not {expected}")
    return _time([graph.replay for graph in graphs], device)
