"""Fits a signed distance field to points on two linked rings, and draws it.

The field sees only surface points and their normals. The eikonal loss, which differentiates the
network's input gradient, makes it a distance everywhere else. One kernel, sphere_trace.hpp,
then walks every ray to the surface, and calls the network as it goes.

    python examples/fit_sdf.py -o sdf.png
"""

import argparse
import math
from pathlib import Path

import torch
from torch import Tensor, nn

import smalt
import smalt.tcnn as tcnn
from smalt.cli._images import check_writable, write_image

RING, TUBE, SPHERE = 0.18, 0.06, 0.1  # Radii.
GRID = {
    "otype": "HashGrid",
    "n_levels": 6,
    "log2_hashmap_size": 15,
    "base_resolution": 4,
    "per_level_scale": 1.5,
    "interpolation": "Smoothstep",
}
MLP = {"n_neurons": 32, "n_hidden_layers": 1, "activation": "Softplus", "use_biases": True}


class Field(nn.Module):
    """A sphere in the unit cube, plus a learned correction."""

    def __init__(self) -> None:
        super().__init__()
        self.correction = tcnn.NetworkWithInputEncoding(3, 1, GRID, MLP, dtype=torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        return (x - 0.5).norm(dim=1) - SPHERE + self.correction(x)[:, 0]

    def with_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        distance = self(x.requires_grad_())
        return distance, torch.autograd.grad(distance.sum(), x, create_graph=True)[0]


def surface(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Random points on the rings, and their normals."""
    around, across = 2 * math.pi * torch.rand(2, count, 1, device=device)
    x, y, z = torch.eye(3, device=device)
    first = torch.rand(count, 1, device=device) < 0.5
    outward = around.cos() * x + around.sin() * torch.where(first, y, z)
    normals = across.cos() * outward + across.sin() * torch.where(first, z, y)
    centre = 0.5 + (first.float() - 0.5) * RING * x
    return centre + RING * outward + TUBE * normals, normals


def train(field: Field, steps: int, device: torch.device, batch: int = 2048) -> None:
    optimizer = torch.optim.Adam(field.parameters(), 5e-3, eps=1e-15)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        points, normals = surface(batch, device)
        anywhere = torch.rand(batch, 3, device=device)
        distance, gradient = field.with_gradient(torch.cat([points, anywhere]))
        on_surface = distance[:batch].abs().mean()
        eikonal = (gradient.norm(dim=1) - 1).square().mean()
        facing = (gradient[:batch] - normals).square().mean()
        # No place is farther from the surface than from a sample of it, and most are about as far.
        nearest = torch.cdist(anywhere, points[:512]).amin(1)
        far = ((distance[batch:] - nearest).abs() * (nearest > TUBE)).mean()
        loss = 3 * on_surface + 0.1 * eikonal + facing + far
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.4f}, eikonal {eikonal.item():.4f}")


def trace(field: Field, points: Tensor, direction: Tensor) -> None:
    """Moves each point along `direction`, until it meets the surface or leaves the cube."""
    model = smalt.Model(3, 1, {"encoding": GRID, "network": MLP}, str(points.device))
    model.params = field.correction.params
    sphere_trace = smalt.load_kernel(Path(__file__).with_name("sphere_trace.hpp"))
    sphere_trace(model, SPHERE, direction, points)


def draw(field: Field, size: int, device: torch.device) -> Tensor:
    """The surface, coloured by its normals, beside the contours of a slice."""
    axis = torch.linspace(0, 1, size, device=device)
    v, u = torch.cartesian_prod(axis, axis).T[..., None]
    right, up, back = torch.tensor(
        [[0.96, 0, -0.28], [-0.168, 0.8, -0.576], [0.224, 0.6, 0.768]]
    ).to(u)
    x = (0.5 + 0.8 * ((u - 0.5) * right + (0.5 - v) * up) + 0.4 * back).clamp(0, 1)
    trace(field, x, -back)
    with torch.no_grad():
        height = field(torch.cat([u, v, torch.full_like(u, 0.5)], 1))[:, None]
    distance, normals = field.with_gradient(x)
    shaded = (0.6 + 0.4 * normals) * (0.3 + 0.7 * (normals @ back)[:, None].clamp(0, 1))
    view = torch.where(distance[:, None] < 2e-3, shaded, 1.0)
    inside, outside = torch.tensor([[0.9, 0.5, 0.2], [0.4, 0.6, 0.9]]).to(u)
    contours = torch.where(height < 0, inside, outside) * (0.85 + 0.15 * (200 * height).cos())
    return torch.cat([view.view(size, size, 3), contours.view(size, size, 3)], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-o", "--output", type=Path, default="sdf.png")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--size", type=int, default=256, help="the picture's height")
    arguments = parser.parse_args()
    check_writable(arguments.output, (arguments.size, 2 * arguments.size, 3))
    torch.manual_seed(0)
    field = Field()
    device = field.correction.params.device
    train(field, arguments.steps, device)
    write_image(arguments.output, draw(field, arguments.size, device).detach().cpu().numpy())


if __name__ == "__main__":
    main()
