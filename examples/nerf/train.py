"""Trains a radiance field on photographs, and draws the views that it was not shown.

python examples/nerf/train.py [FOLDER] -o renders
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
from field import RadianceField, Settings
from numpy.typing import NDArray
from PIL import Image
from scene import Views, read_scene
from still_life import still_life

import smalt

FOR_A_CPU = Settings(
    samples=1 << 13, candidates=1 << 15, steps_per_ray=384, cells=48, period=48,
    levels=8, log2_entries=17, detail=1, colour_layers=1, harmonics=3, threshold=10,
)  # fmt: skip
FOR_THE_EMULATOR = Settings(
    samples=64, candidates=128, steps_per_ray=32, cells=4, period=4, levels=2, log2_entries=6
)
# For each kind of device: the settings, the seconds to train for, and the made-up pictures' size.
PLANS = {
    "gpu": (Settings(), 5, 512),
    "cpu": (FOR_A_CPU, 60, 128),
    "emulator": (FOR_THE_EMULATOR, 1, 4),
}


def train(field: RadianceField, step: smalt.Graph[None], seconds: float, steps: float) -> None:
    """Until either limit. The learning rate falls along a cosine, as the nearer one approaches."""
    start, taken, reported, progress, burst = time.perf_counter(), 0, 0, 0.0, 1
    while progress < 1:
        factor = 0.01 + 0.99 * (1 + math.cos(math.pi * progress)) / 2
        field.set_learning_rate(factor * field.settings.learning_rate)
        for _ in range(burst):
            step()
        rays, error = field.last_step()
        taken, elapsed = taken + burst, time.perf_counter() - start
        # Waiting for a GPU leaves it idle for a moment, so steps go in bursts.
        burst = int(min(16, steps - taken, taken // 16 + 1))
        progress = max((elapsed + burst * elapsed / taken) / seconds, taken / steps)
        if (tenths := int(10 * progress)) > reported:
            reported = tenths
            print(f"{elapsed:6.2f} s, step {taken:5}: {rays:5} rays at {psnr(error):.2f} dB")


def evaluate(field: RadianceField, views: Views, most: int, folder: Path | None = None) -> float:
    """The mean PSNR of up to `most` views. Each is written to the left of its photograph."""
    scores = []
    for view in range(0, len(views.names), math.ceil(len(views.names) / most)):
        truth = views.pictures[view].astype(np.float32) / 255
        # What little light passes an opaque scene met grey in training, on average.
        background = 1.0 if truth[..., 3].min() < 1 else 0.5
        truth[..., :3] *= truth[..., 3:]
        pair = [laid_on(background, each) for each in (field.render(views, view), truth)]
        scores.append(psnr(float(np.square(pair[0] - pair[1]).mean())))
        if folder:
            file = folder / f"{view:03}-{views.names[view]}.png"
            Image.fromarray(np.rint(255 * np.hstack(pair)).astype(np.uint8)).save(file)
            print(f"{file}: {scores[-1]:.2f} dB")
    return float(np.mean(scores))


def laid_on(background: float, picture: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.clip(picture[..., :3] + background * (1 - picture[..., 3:]), 0, 1)


def psnr(squared_error: float) -> float:
    return -10 * math.log10(max(squared_error, 1e-10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("scene", type=Path, nargs="?", help="a folder with transforms.json; default: a made-up one")
    add("-o", "--output", type=Path, default="renders", help="a folder for the held-out views")
    add("--seconds", type=float, help="to train for; default: 5 on a GPU, 60 on a CPU")
    add("--steps", type=int, help="to train for, in the place of a time")
    add("--views", type=int, default=8, help="the most held-out views to draw")
    add("--size", type=int, help="of the made-up scene's pictures")
    arguments = parser.parse_args()
    for name in ("seconds", "steps", "views", "size"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name} is {value}; give a positive number")

    device = smalt.empty(0).device
    settings, seconds, size = PLANS[device.kind]
    start = time.perf_counter()
    try:
        scene = read_scene(arguments.scene) if arguments.scene else None
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    scene = scene or still_life(arguments.size or size)
    loaded = time.perf_counter()
    print(f"{len(scene.training.names)} pictures to train on, in {loaded - start:.2f} s")

    field = RadianceField(scene, settings)
    step = smalt.record(field.train_step)
    device.synchronize()
    print(f"compiled and recorded for {device} in {time.perf_counter() - loaded:.2f} s")

    seconds = arguments.seconds or (math.inf if arguments.steps else seconds)
    train(field, step, seconds, arguments.steps or math.inf)
    score = evaluate(field, scene.held_out, arguments.views, arguments.output)
    print(f"held-out views: {score:.2f} dB PSNR")


if __name__ == "__main__":
    main()
