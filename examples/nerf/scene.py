"""Photographs and their cameras, from a folder in instant-ngp's form or in Blender's."""

import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

HELD_OUT_EVERY = 8
PLAIN_LENSES = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")
POSITION, FOCAL_LENGTHS = slice(9, 12), slice(14, 16)  # In a camera's row.

Json = dict[str, Any]


@dataclass(frozen=True)
class Views:
    names: list[str]
    cameras: NDArray[np.float32]  # A Camera of rays.hpp in each row.
    pictures: list[NDArray[np.uint8]]  # RGBA, not premultiplied.

    def select(self, mask: NDArray[np.bool_]) -> "Views":
        kept = np.flatnonzero(mask)
        names, pictures = [self.names[i] for i in kept], [self.pictures[i] for i in kept]
        return Views(names, self.cameras[kept], pictures)


@dataclass(frozen=True)
class Scene:
    training: Views
    held_out: Views
    side: int  # Of the cube about the origin that holds it all; the subject fits in a side of 1.


def read_scene(path: Path) -> Scene:
    """Without a test set, every eighth picture in name order is held out, from the first.

    Raises:
        ValueError: With the file, and what is wrong in it.
    """
    if path.is_dir():
        split = (path / "transforms_train.json").exists()
        path /= "transforms_train.json" if split else "transforms.json"
    views, side = _read_views(path)
    test = path.with_name("transforms_test.json")
    if path.name == "transforms_train.json" and test.exists():
        return Scene(views, _read_views(test)[0], side)
    if len(views.names) < 2:
        raise ValueError(f"{path} has one picture; give at least two, since one is held out")
    held_out = np.arange(len(views.names)) % HELD_OUT_EVERY == 0
    return Scene(views.select(~held_out), views.select(held_out), side)


def _read_views(path: Path) -> tuple[Views, int]:
    place = str(path)
    try:
        common = json.loads(path.read_bytes())
        if not isinstance(common, dict) or not isinstance(common.get("frames"), list):
            raise ValueError('it has no list of "frames"')
        side = _number(common, "aabb_scale", 1)
        if side not in [2**power for power in range(8)]:
            raise ValueError(f"aabb_scale is {side:g}; give a power of two from 1 to 128")
        found, missing = [], []
        for index, frame in enumerate(common["frames"]):
            place = f"{path}, frame {index}"
            if not isinstance(frame, dict) or not isinstance(frame.get("file_path"), str):
                raise ValueError("it has no file_path")
            name = frame["file_path"].replace("\\", "/")
            files = (path.parent / (name + ending) for ending in ("", ".png", ".jpg"))
            if file := next(filter(Path.is_file, files), None):
                found.append((file, *_read_view(file, common | frame)))
            else:
                missing.append(name)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {place}: {error}") from None
    if not found:
        example = f", such as {missing[0]}" if missing else ""
        raise ValueError(f"{path} names no picture that exists{example}")
    if missing:
        count = f"{len(missing)} of {len(missing) + len(found)} frames"
        note = f"{path}: skipping {count}, which have no picture, such as {missing[0]}"
        print(note, file=sys.stderr)
    files, cameras, pictures = zip(*sorted(found, key=lambda view: view[0]), strict=True)
    return Views([file.stem for file in files], np.stack(cameras), list(pictures)), int(side)


def _read_view(file: Path, frame: Json) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    with Image.open(file) as image:
        if image.mode[0] in "IF":  # Pillow would clip its values.
            raise ValueError(f"{file.name} is grey with more than 8 bits; save it with 8")
        picture = np.asarray(image.convert("RGBA"))
    pose = _numbers(frame, "transform_matrix", None, [(4, 4), (3, 4)])[:3]
    if abs(np.linalg.det(pose[:, :3])) < 1e-12:
        raise ValueError("its transform_matrix has no inverse; give the camera's pose")
    pose[:, :3] /= np.linalg.norm(pose[:, :3], axis=0)
    # instant-ngp's convention, in which the subject comes to fill the cube from 0 to 1.
    offset = _numbers(frame, "offset", 0.5, [(), (3,)])
    pose[:, 3] = pose[:, 3] * _number(frame, "scale", 0.33) + offset - 0.5
    return camera_row(frame, pose, picture.shape[1], picture.shape[0]), picture


def camera_row(
    lens: Json, pose: NDArray[np.float64], width: int, height: int
) -> NDArray[np.float32]:
    """`pose` has columns for right, up, back and the position. The picture may have been scaled."""
    model = "fisheye" if lens.get("is_fisheye") else lens.get("camera_model") or "OPENCV"
    if model not in PLAIN_LENSES:
        raise ValueError(f"its lens is {model}; undistort the pictures first")
    stated = np.array([_number(lens, "w", width), _number(lens, "h", height)])
    if stated.min() <= 0 or abs(stated[0] * height / (stated[1] * width) - 1) > 0.02:
        raise ValueError(
            f"its picture is {width} x {height}, but w and h say {stated[0]:g} x {stated[1]:g}"
        )
    across, down = _focal_length(lens, "x", stated[0]), _focal_length(lens, "y", stated[1])
    if not (across or down):
        raise ValueError("it has no focal length; give fl_x or camera_angle_x")
    zoom = np.array([width, height]) / stated
    focal = zoom * [across or down, down or across]
    centre = zoom * [_number(lens, "cx", stated[0] / 2), _number(lens, "cy", stated[1] / 2)]
    distortion = [_number(lens, key, 0) for key in ("k1", "k2", "k3", "p1", "p2")]
    axes = (pose * [1, -1, -1, 1]).T.ravel()
    return np.array([*axes, width, height, *focal, *centre, *distortion], np.float32)


def _focal_length(lens: Json, axis: str, size: float) -> float | None:
    length, angle = f"fl_{axis}", f"camera_angle_{axis}"
    if lens.get(length) is not None:
        if (pixels := _number(lens, length, None)) <= 0:
            raise ValueError(f"{length} is {pixels:g}; give a positive number of pixels")
        return pixels
    if lens.get(angle) is not None:
        if not 0 < (radians := _number(lens, angle, None)) < math.pi:
            raise ValueError(f"{angle} is {radians:g}; give the field of view in radians")
        return size / 2 / math.tan(radians / 2)
    return None


def _number(source: Json, key: str, default: float | None) -> float:
    return float(_numbers(source, key, default, [()]))


def _numbers(
    source: Json, key: str, default: float | None, shapes: list[tuple[int, ...]]
) -> NDArray[np.float64]:
    value = default if source.get(key) is None else source[key]
    try:
        numbers = np.array(value, np.float64)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if numbers.shape not in shapes or not np.isfinite(numbers).all():
        wanted = f"finite numbers in the shape {shapes[-1]}" if shapes[-1] else "a finite number"
        raise ValueError(f"{key} is {value!r:.80}; give {wanted}")
    return numbers
