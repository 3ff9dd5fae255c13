"""A radiance field after Instant-NGP (Müller et al., 2022), with a step that can be recorded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scene import FOCAL_LENGTHS, POSITION, Scene, Views

import smalt

STRETCH = 32  # As in march.hpp.
FEATURES = 16  # The geometry's outputs: the density's logarithm, then what the colour depends on.


def _kernels(file: str, *names: str) -> list[smalt.Kernel]:
    return [smalt.load_kernel(Path(__file__).with_name(file), name) for name in names]


(cast_rays,) = _kernels("rays.hpp", "CastRays")
reset_cells, probe_cells, update_cells, adapt = _kernels(
    "occupancy.hpp", "ResetCells", "ProbeCells", "UpdateCells", "Adapt"
)
count_candidates, allot, place_candidates, count_samples, compact = _kernels(
    "march.hpp", "CountCandidates", "Allot", "PlaceCandidates", "CountSamples", "Compact"
)
composite, composite_backward = _kernels("composite.hpp", "Composite", "CompositeBackward")

ONE_GROUP = {"groups": 1, "group_size": 1024}
BY_RAY = {"group_size": 32}  # Rays are few, so small groups spread them over more of a GPU.


@dataclass(frozen=True)
class Settings:
    """The defaults suit a GPU."""

    samples: int = 1 << 18  # That a step trains on.
    candidates: int = 1 << 20  # Whose density it looks at, to find those.
    steps_per_ray: int = 1024  # At most; a multiple of STRETCH.
    cells: int = 128  # Along each edge of each of the occupancy grid's cubes.
    period: int = 32  # In this many steps every cell is probed once, so it must divide cells ** 3.
    levels: int = 16
    log2_entries: int = 19
    detail: float = 2  # How many of the finest level's cells span a pixel, at the subject.
    colour_layers: int = 2
    harmonics: int = 4

    learning_rate: float = 0.02
    spread_weight: float = 0.01
    damping: float = 0.5  # Gradients fade within this share of the cameras' distance.
    threshold: float = 4  # Steps are skipped whose density, times their reach, is lower.
    decay: float = 0.7  # Of a cell's density, at each probe.


class Rows:
    """Points along rays, packed ray after ray."""

    def __init__(self, rays: int, room: int, features: int) -> None:
        self.starts, self.counts = smalt.zeros(rays, "int32"), smalt.zeros(rays, "int32")
        self.points = smalt.zeros((room, 3))
        self.reaches = smalt.zeros(room)  # One plus the distance from the camera.
        self.features = smalt.zeros((room, features))


class Cameras:
    """Views, on the device."""

    def __init__(self, views: Views) -> None:
        sizes = [picture.size // 4 for picture in views.pictures]
        self.rows = smalt.array(views.cameras)
        self.starts = smalt.array(np.cumsum([0, *sizes]), "int64")  # Of each one's pixels.


class RadianceField:
    """Every array has a fixed size, and the device decides how many rays fill them.

    `tallies` has a row for the rays that were cast, one for those whose candidates fit, and one for
    those whose samples fit. Each is a number of rays, then of their rows.
    """

    def __init__(self, scene: Scene, settings: Settings, *, deterministic: bool = False) -> None:
        self.settings, self.half_side = settings, scene.side / 2
        distances = np.linalg.norm(scene.training.cameras[:, POSITION], axis=1)
        self.distance = max(float(np.median(distances)), 0.5)
        # The longest ray crosses the cube's diagonal, as early as any camera could.
        nearest = max(distances.min() - math.sqrt(3) * self.half_side, 0)
        longest = math.log(1 + math.sqrt(3) * scene.side / (1 + nearest))
        self.growth = math.expm1(longest / settings.steps_per_ray)

        geometry, colour = self._configs(scene)
        self.geometry = smalt.Model(3, FEATURES, geometry, deterministic=deterministic)
        self.colour = smalt.Model(FEATURES - 1 + 3, 3, colour)
        self.random = smalt.RandomSource(seed=0)
        self.cameras = Cameras(scene.training)
        pictures = scene.training.pictures
        self.pixels = smalt.array(np.concatenate([each.reshape(-1, 4) for each in pictures]))

        rays = settings.samples // 4
        self.rays, self.ray_pixels = smalt.zeros((rays, 8)), smalt.zeros(rays, "int64")
        self.sums, self.errors = smalt.zeros((rays, 6)), smalt.zeros(rays)
        self.stretch_counts = smalt.zeros((rays, settings.steps_per_ray // STRETCH), "uint8")
        self.tallies = smalt.array([[settings.samples // settings.steps_per_ray, 0]] * 3, "int32")
        self.candidates = Rows(rays, settings.candidates, FEATURES)
        self.owners = smalt.zeros(settings.candidates, "int32")
        self.samples = Rows(rays, settings.samples, FEATURES + 3)
        self.colours = smalt.zeros((settings.samples, 3))
        self.colour_gradients = smalt.zeros(self.colours.shape)
        self.gradients = smalt.zeros(self.samples.features.shape)

        self.cells = smalt.empty(scene.side.bit_length() * settings.cells**3)
        self.threshold, self.steps = smalt.zeros(1), smalt.zeros(1, "int32")
        self.probes = smalt.zeros((len(self.cells) // settings.period, 3))
        self.probed = smalt.zeros((len(self.probes), FEATURES))
        reset_cells(self.cameras.rows, settings.cells, settings.threshold / 2, self.cells)

    def _configs(self, scene: Scene) -> tuple[dict[str, Any], dict[str, Any]]:
        settings = self.settings
        focal_length = float(np.median(scene.training.cameras[:, FOCAL_LENGTHS]))
        finest = max(settings.detail * scene.side * focal_length / self.distance, 32)
        grid = {
            "otype": "HashGrid",
            "level_resolutions": np.geomspace(16, finest, settings.levels).round().astype(int),
            "log2_hashmap_size": settings.log2_entries,
            "input_bounds": [-self.half_side, self.half_side],
        }
        features = {"otype": "Identity", "n_dims_to_encode": FEATURES - 1}
        direction = {"otype": "SphericalHarmonics", "degree": settings.harmonics}
        adam = {
            "learning_rate": settings.learning_rate,
            "beta2": 0.99,
            "epsilon": 1e-15,
            "l2_reg": 0,
        }
        geometry = {"encoding": grid, "network": {"n_neurons": 64, "n_hidden_layers": 1}}
        colour = {
            "encoding": {"otype": "Composite", "nested": [features, direction]},
            "network": {
                "n_neurons": 64,
                "n_hidden_layers": settings.colour_layers,
                "output_activation": "Sigmoid",
            },
        }
        return geometry | {"optimizer": adam}, colour | {"optimizer": adam}

    def set_learning_rate(self, rate: float) -> None:
        self.geometry.learning_rate = self.colour.learning_rate = rate

    def train_step(self) -> None:
        """Reads nothing on the host, so `smalt.record` can take it whole."""
        settings, samples = self.settings, self.samples
        self._trace(self.cameras, smalt.Model.forward)
        composite_backward(
            self.random, *self._shaded_samples(), self.sums, self.pixels, self.ray_pixels,
            settings.spread_weight, settings.damping * self.distance,
            self.errors, self.colour_gradients, self.gradients[:, 0], **BY_RAY,
        )  # fmt: skip
        # The colour's gradient for its inputs is the geometry's for all but its first output.
        self.colour.backward(samples.features[:, 1:], self.colour_gradients, self.gradients[:, 1:])
        self.geometry.backward(samples.points, self.gradients[:, :FEATURES])
        self.colour.step()
        self.geometry.step()

        probe_cells(self.random, self.steps, settings.cells, settings.period, self.probes)
        self.geometry.forward(self.probes, out=self.probed)
        update_cells(self.probed, self.steps, settings.period, settings.decay, self.cells)
        room = len(self.rays), settings.candidates, settings.samples
        adapt(
            self.cells,
            settings.threshold,
            *room,
            self.tallies,
            self.threshold,
            self.steps,
            **ONE_GROUP,
        )

    def last_step(self) -> tuple[int, float]:
        """How many rays it trained on, and their mean squared error. This waits for the device."""
        rays = int(self.tallies[2, 0])
        return rays, float(self.errors[:rays].numpy().mean())

    def render(self, views: Views, view: int) -> NDArray[np.float32]:
        """A picture with premultiplied alpha."""
        cameras, tallies = Cameras(views), self.tallies.numpy()
        height, width, _ = views.pictures[view].shape
        pixels = np.empty((height * width, 4), np.float32)
        done, rays = 0, int(tallies[0, 0])
        while done < len(pixels):
            self.tallies[0] = min(rays, len(self.rays), len(pixels) - done), 0
            self._trace(cameras, smalt.Model.__call__, view, done)
            fitted = int(self.tallies[2, 0])
            pixels[done : done + fitted] = self.sums[:fitted].numpy()[:, :4]
            done, rays = done + fitted, fitted + fitted // 2 + 1
        self.tallies[:] = tallies
        return pixels.reshape(height, width, 4)

    def _trace(
        self, cameras: Cameras, evaluate: Callable[..., Any], view: int = -1, first_pixel: int = 0
    ) -> None:
        """Casts rays as CastRays describes, and leaves their sums in `self.sums`."""
        settings, candidates, samples = self.settings, self.candidates, self.samples
        cast, marched, lit = self.tallies[0], self.tallies[1], self.tallies[2]
        grid = self.cells, self.threshold, settings.cells, self.growth, self.stretch_counts
        cast_rays(
            self.random, cameras.rows, cameras.starts, cast, view, first_pixel,
            self.half_side, self.growth, self.rays, self.ray_pixels, candidates.counts, **BY_RAY,
        )  # fmt: skip
        count_candidates(self.rays, cast, *grid, candidates.counts)
        allot(candidates.counts, cast, settings.candidates, candidates.starts, marched, **ONE_GROUP)
        place_candidates(
            self.rays, marched, *grid,
            candidates.starts, candidates.points, candidates.reaches, self.owners,
        )  # fmt: skip
        evaluate(self.geometry, candidates.points, out=candidates.features)

        count_samples(
            marched, candidates.starts, candidates.counts, candidates.features, candidates.reaches,
            self.growth, samples.counts, **BY_RAY,
        )  # fmt: skip
        allot(samples.counts, marched, settings.samples, samples.starts, lit, **ONE_GROUP)
        compact(
            self.rays, self.tallies, self.owners,
            candidates.starts, candidates.points, candidates.reaches, candidates.features,
            samples.starts, samples.counts, samples.points, samples.reaches, samples.features,
        )  # fmt: skip
        evaluate(self.colour, samples.features[:, 1:], out=self.colours)
        composite(*self._shaded_samples(), self.sums, **BY_RAY)

    def _shaded_samples(self) -> tuple[Any, ...]:
        samples = self.samples
        rays = self.tallies[2], samples.starts, samples.counts
        return *rays, samples.features, self.colours, samples.reaches, self.growth
