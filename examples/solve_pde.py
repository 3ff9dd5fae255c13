"""Solves Poisson's equation with a physics-informed network, and draws it beside the exact answer.

The network sees no value of the solution, only its Laplacian inside the unit square and its values
on the boundary. The same network is then trained in torch.nn, from the same weights and points.

    python examples/solve_pde.py -o pde.png
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import smalt.tcnn as tcnn
from smalt.cli._images import check_writable, write_image

NETWORK = {
    "n_neurons": 64,
    "n_hidden_layers": 3,
    "activation": "Sine",
    "sine_frequency": 5,
    "use_biases": True,
}
WAVES = [(1, 2, 0.7), (3, 3, 0.3)]  # Half periods along each axis, and the amplitude.
BOUNDARY_WEIGHT = 1e4  # The Laplacian is about a hundred times the solution.


def exact(x: Tensor) -> tuple[Tensor, Tensor]:
    """The solution, which is zero on the boundary, and its Laplacian."""
    solution = laplacian = torch.zeros_like(x[:, 0])
    for across, down, amplitude in WAVES:
        wave = amplitude * (across * math.pi * x[:, 0]).sin() * (down * math.pi * x[:, 1]).sin()
        solution, laplacian = solution + wave, laplacian - math.pi**2 * (across**2 + down**2) * wave
    return solution, laplacian


def laplacian_in_one_call(network: tcnn.Network, x: Tensor) -> Tensor:
    _, _, second = network.derivatives(x, order=2)
    return second[:, 0].sum(1)


def laplacian_by_autograd(network: nn.Module, x: Tensor) -> Tensor:
    """This works on Smalt's modules too."""

    def slope(y: Tensor) -> Tensor:
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    gradient = slope(network(x.requires_grad_()))
    return slope(gradient[:, 0])[:, 0] + slope(gradient[:, 1])[:, 1]


def loss_of(network: nn.Module, laplacian: Callable[[Tensor], Tensor], count: int) -> Tensor:
    """On new random points."""
    inside = torch.rand(count, 2, device=next(network.parameters()).device)
    along, side = inside[:, 0], inside[:, 1].round()
    boundary = torch.stack([along, side, side, along], 1)[: max(count // 8, 32)].view(-1, 2)
    residual = exact(inside)[1] - laplacian(inside)
    return residual.square().mean() + BOUNDARY_WEIGHT * network(boundary).square().mean()


def train(network: nn.Module, loss: Callable[[], Tensor], steps: int) -> float:
    """Returns the seconds that it took, without those of compiling."""
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    loss().backward()
    torch.manual_seed(0)
    loss().item()  # It waits for the device, as the last line does.
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
    loss().item()
    return time.perf_counter() - start


def colours(values: Tensor) -> Tensor:
    """Red above zero and blue below, with contours."""
    red, blue = torch.tensor([[0.2, 0.85, 0.9], [0.9, 0.6, 0.2]]).to(values)
    values = values[..., None]
    return (1 - values.abs() * torch.where(values > 0, red, blue)) * (
        0.95 + 0.05 * (50 * values).cos()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-o", "--output", type=Path, default="pde.png")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--points", type=int, help="in a step; 2^17 on a GPU and 2^11 on a CPU")
    parser.add_argument("--size", type=int, default=256, help="the picture's height")
    arguments = parser.parse_args()
    size = arguments.size
    check_writable(arguments.output, (size, 2 * size, 3))

    fused = tcnn.Network(2, 1, NETWORK, dtype=torch.float32)
    plain, device = fused.to_torch(), fused.params.device
    points = arguments.points or 2 ** (11 if device.type == "cpu" else 17)
    axis = torch.linspace(0, 1, size, device=device)
    pixels = torch.cartesian_prod(axis, axis).flip(1)
    solution = exact(pixels)[0]
    for name, network, laplacian in (
        ("Smalt", fused, partial(laplacian_in_one_call, fused)),
        ("torch.nn", plain, partial(laplacian_by_autograd, plain)),
    ):
        seconds = train(network, partial(loss_of, network, laplacian, points), arguments.steps)
        error = (network(pixels)[:, 0] - solution).norm() / solution.norm()
        print(f"{name}: {arguments.steps} steps in {seconds:.2f} s, error {error.item():.1e}")
    sides = [values.view(size, size) for values in (fused(pixels).detach(), solution)]
    write_image(arguments.output, colours(torch.cat(sides, 1)).cpu().numpy())


if __name__ == "__main__":
    main()
