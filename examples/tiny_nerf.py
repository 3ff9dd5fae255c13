"""Trains a small radiance field on views of three balls, and draws a new view beside the truth.

python examples/tiny_nerf.py -o nerf.png
"""

import argparse
import math
from pathlib import Path

import torch
from torch import Tensor, nn

import smalt.tcnn as tcnn
from smalt.cli._images import check_writable, write_image

# Centre, radius and colour, within a ball of radius 1.
BALLS = [
    [-0.35, -0.2, -0.1, 0.4, 0.9, 0.25, 0.2],
    [0.4, -0.2, -0.2, 0.3, 0.2, 0.7, 0.3],
    [0.1, 0.4, 0.2, 0.35, 0.2, 0.4, 0.9],
]
DISTANCE, VIEWS, SAMPLES = 3.0, 200, 48


def camera_rays(turn: Tensor, tilt: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Origins and directions, for cameras that face the centre. Pixels lie in [-1, 1]."""
    back = torch.stack([turn.cos() * tilt.cos(), turn.sin() * tilt.cos(), tilt.sin()], 1)
    right = torch.stack([-turn.sin(), turn.cos(), torch.zeros_like(turn)], 1)
    down = torch.linalg.cross(right, back)
    directions = pixels[:, :1] * down + pixels[:, 1:] * right - 3.3 * back
    return DISTANCE * back, nn.functional.normalize(directions)


def photograph(origins: Tensor, directions: Tensor) -> Tensor:
    """The true colours: striped balls with a highlight, on white."""
    centres, radii, colours = origins.new_tensor(BALLS).split([3, 1, 3], 1)
    offsets = centres - origins[:, None]
    along = (offsets * directions[:, None]).sum(2)
    half_chords = (radii.T**2 - offsets.square().sum(2) + along**2).sqrt()
    depth, ball = (along - half_chords).nan_to_num(math.inf).min(1)
    normals = (origins + depth[:, None] * directions - centres[ball]) / radii[ball]
    light = origins.new_tensor([0.48, 0.36, 0.8])
    diffuse = (0.65 + 0.35 * normals @ light) * (0.8 + 0.2 * (12 * normals[:, 2]).sin())
    highlight = (normals * nn.functional.normalize(light - directions)).sum(1).clamp(min=0) ** 20
    shaded = colours[ball] * diffuse[:, None] + 0.3 * highlight[:, None]
    return torch.where(depth.isfinite()[:, None], shaded.clamp(0, 1), 1.0)


class RadianceField(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        grid = {"otype": "HashGrid", "n_levels": 6, "base_resolution": 8, "per_level_scale": 1.4}
        mlp = {"otype": "FullyFusedMLP", "n_neurons": 32, "n_hidden_layers": 1}
        self.geometry = tcnn.NetworkWithInputEncoding(3, 8, grid, mlp)
        self.harmonics = tcnn.Encoding(3, {"otype": "SphericalHarmonics", "degree": 3})
        self.colour = tcnn.Network(7 + 9, 3, mlp | {"output_activation": "Sigmoid"})

    def forward(self, origins: Tensor, directions: Tensor) -> Tensor:
        """Renders each ray by compositing samples along it."""
        rays, step = len(origins), 2 / SAMPLES
        shift = torch.rand_like(origins[:, :1]) if self.training else 0.5
        depths = DISTANCE - 1 + step * (torch.arange(SAMPLES, device=origins.device) + shift)
        points = origins[:, None] + depths[..., None] * directions[:, None]
        features = self.geometry((points.flatten(0, 1) + 1) / 2)
        view = self.harmonics((directions + 1) / 2).repeat_interleave(SAMPLES, 0)
        colours = self.colour(torch.cat([features[:, 1:], view], 1)).view(rays, SAMPLES, 3)
        density = features[:, 0].clamp(max=8).exp().view(rays, SAMPLES)
        thickness = step * density * (points.norm(dim=2) < 1)
        weights = (thickness - thickness.cumsum(1)).exp() * (1 - (-thickness).exp())
        return 1 + (weights[..., None] * (colours - 1)).sum(1)


def train(field: RadianceField, steps: int, device: torch.device, batch: int = 512) -> None:
    optimizer = torch.optim.Adam(field.parameters(), 1e-2, betas=(0.9, 0.99), eps=1e-15)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        view = torch.randint(VIEWS, (batch,), device=device)
        pixels = 2 * torch.rand(batch, 2, device=device) - 1
        rays = camera_rays(2.4 * view, (1.8 * view / VIEWS - 0.9).asin(), pixels)
        loss = nn.functional.mse_loss(field(*rays), photograph(*rays))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.4f}")


@torch.no_grad()
def draw(field: RadianceField, size: int, device: torch.device) -> Tensor:
    axis = torch.linspace(-1, 1, size, device=device)
    angle = axis.new_ones(size * size)
    rays = camera_rays(0.3 * angle, 0.7 * angle, torch.cartesian_prod(axis, axis))
    rendered, truth = field.eval()(*rays), photograph(*rays)
    print(f"new view: {-10 * (rendered - truth).square().mean().log10().item():.1f} dB PSNR")
    return torch.cat([rendered.view(size, size, 3), truth.view(size, size, 3)], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-o", "--output", type=Path, default="nerf.png")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--size", type=int, default=192, help="the picture's height")
    arguments = parser.parse_args()
    check_writable(arguments.output, (arguments.size, 2 * arguments.size, 3))
    torch.manual_seed(0)
    field = RadianceField()
    device = field.geometry.params.device
    train(field, arguments.steps, device)
    write_image(arguments.output, draw(field, arguments.size, device).detach().cpu().numpy())


if __name__ == "__main__":
    main()
