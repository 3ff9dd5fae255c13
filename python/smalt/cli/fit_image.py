"""Train a network to map a picture's coordinates to its colours, and draw what it learned."""

import argparse
import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalt._config import whole_number
from smalt._model import Model

_SECONDS_BETWEEN_REPORTS = 0.1
_PIXELS_A_RENDER = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", type=Path, metavar="IMAGE")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.png")
    parser.add_argument("--config", type=Path, metavar="FILE", help="a tiny-cuda-nn JSON config")
    parser.add_argument("--steps", type=int, default=1000, metavar="N", help="default: 1000")
    parser.add_argument(
        "--batch", type=int, default=2**14, metavar="N", help="pixels a step; default: 16384"
    )
    parser.add_argument("--device", default="auto", metavar="D")
    parser.add_argument("--save", type=Path, metavar="MODEL", help="also write the model")


def run(arguments: argparse.Namespace) -> int:
    from smalt.cli._images import check_destination, check_writable, read_image, write_image

    steps = whole_number(arguments.steps, "--steps", 0, 2**40)
    batch = whole_number(arguments.batch, "--batch", 1, 2**28)
    pixels, units = read_image(arguments.image)
    _check_distinct([arguments.image, arguments.config], [arguments.output, arguments.save])
    check_writable(arguments.output, pixels.shape)
    if arguments.save:
        check_destination(arguments.save)
    height, width, channels = pixels.shape
    config = arguments.config or _default_config(height, width)
    model = Model(2, channels, config, arguments.device)

    seconds = _train(model, pixels, steps, batch)
    picture = _render(model, height, width)
    _check_progress(model, steps, picture)
    if arguments.save:
        model.save(arguments.save)
    write_image(arguments.output, picture, units)
    skipped = f", {model.skipped_steps} skipped as not finite" if model.skipped_steps else ""
    print(
        f"{arguments.output}: {width} x {height}, PSNR {_psnr(picture, pixels):.2f} dB after "
        f"{steps} steps{skipped} in {seconds:.1f} s on {model.device} ({model.precision})"
    )
    if units:
        print(f"The model's 0 and 1 stand for the values {units.low:.9g} and {units.high:.9g}")
    return 0


def _check_distinct(sources: list[Path | None], destinations: list[Path | None]) -> None:
    taken = {os.path.realpath(path) for path in sources if path}
    for path in filter(None, destinations):
        if os.path.realpath(path) in taken:
            raise ValueError(f"{str(path)!r} is named twice and would be lost; choose another name")
        taken.add(os.path.realpath(path))


def _check_progress(model: Model, steps: int, picture: NDArray[np.float32]) -> None:
    """A run may be too short for the model itself to give up."""
    if steps and not model.steps:
        problem = f"all {steps} steps were skipped, as their loss or gradient was not finite"
    elif not np.isfinite(picture).all():
        problem = "training diverged, and the network's outputs are not finite"
    else:
        return
    raise FloatingPointError(f"{problem}; check the config's loss, activations and learning rate")


def _default_config(height: int, width: int) -> dict[str, Any]:
    """tiny-cuda-nn's usual image model, with a larger table for a larger picture."""
    table_bits = min(max(round(math.log2(height * width)) - 5, 15), 19)
    grid = {"n_levels": 16, "log2_hashmap_size": table_bits, "per_level_scale": 1.5}
    adam = {"learning_rate": 1e-2, "beta2": 0.99, "epsilon": 1e-15, "l2_reg": 1e-6}
    return {
        "encoding": {"otype": "HashGrid"} | grid,
        "network": {"n_neurons": 64, "n_hidden_layers": 2},
        "loss": {"otype": "L2"},
        "optimizer": {"otype": "Adam"} | adam,
    }


def _centres(pixels: NDArray[np.int64], height: int, width: int) -> NDArray[np.float32]:
    """(x, y) in the unit square, for pixels numbered along the rows."""
    centres = np.empty((len(pixels), 2), np.float32)
    rows = pixels // width
    centres[:, 0] = (pixels - rows * width + 0.5) / width
    centres[:, 1] = (rows + 0.5) / height
    return centres


def _psnr(predicted: NDArray[np.float32], true: NDArray[np.float32]) -> float:
    error = np.mean(np.square(predicted.clip(0, 1) - true), dtype=np.float64)
    return -10 * math.log10(max(float(error), 1e-12))


def _train(model: Model, pixels: NDArray[np.float32], steps: int, batch: int) -> float:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    height, width, channels = pixels.shape
    colours = pixels.reshape(-1, channels)
    random = np.random.default_rng(0)
    columns = BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn()
    start = reported = time.perf_counter()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("", total=steps)
        for step in range(1, steps + 1):
            chosen = random.integers(len(colours), size=batch)
            x, y = _centres(chosen, height, width), colours.take(chosen, axis=0)
            if step == steps or time.perf_counter() - reported > _SECONDS_BETWEEN_REPORTS:
                psnr = _psnr(model(x), y)  # On pixels that it has yet to train on.
                reported = time.perf_counter()
                status = f"PSNR {psnr:5.2f} dB, {step / (reported - start):.0f} steps/s"
                progress.update(task, completed=step, description=status)
            model.train_step(x, y)
    model.device.synchronize()
    return time.perf_counter() - start


def _render(model: Model, height: int, width: int) -> NDArray[np.float32]:
    colours = np.empty((height * width, model.n_output_dims), np.float32)
    for first in range(0, len(colours), _PIXELS_A_RENDER):
        part = colours[first : first + _PIXELS_A_RENDER]
        model(_centres(np.arange(first, first + len(part)), height, width), out=part)
    return colours.reshape(height, width, -1)
