"""A made-up scene, for when there are no photographs: a trefoil knot of beads."""

import colorsys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scene import HELD_OUT_EVERY, Scene, Views, camera_row

import smalt

FLOOR_HEIGHT, FLOOR_RADIUS = -0.22, 0.48


def still_life(size: int, views: int = 64) -> Scene:
    """Square pictures, from a spiral of cameras over the floor."""
    lens = {"w": size, "h": size, "camera_angle_x": 0.66}
    poses = (_pose(2.4 * view, 1.15 - view / views) for view in range(views))
    cameras = np.stack([camera_row(lens, pose, size, size) for pose in poses])
    pictures = smalt.empty((views, size, size, 4), "uint8")
    photograph = smalt.load_kernel(Path(__file__).with_name("still_life.hpp"), "Photograph")
    photograph(smalt.array(cameras), smalt.array(_beads()), FLOOR_HEIGHT, FLOOR_RADIUS, pictures)
    names = [f"view-{view:02}" for view in range(views)]
    held_out = np.arange(views) % HELD_OUT_EVERY == HELD_OUT_EVERY // 2
    every = Views(names, cameras, list(pictures.numpy()))
    return Scene(every.select(~held_out), every.select(held_out), side=1)


def _beads(count: int = 42) -> NDArray[np.float32]:
    rows = [[0, 0, FLOOR_HEIGHT + 0.085, 0.085, 0.9, 0.85, 0.8]]
    for fraction in np.arange(count) / count:
        turn = 2 * np.pi * fraction
        out = 0.23 + 0.1 * np.cos(3 * turn)
        centre = [out * np.cos(2 * turn), out * np.sin(2 * turn), 0.13 * np.sin(3 * turn) - 0.02]
        colour = np.square(colorsys.hsv_to_rgb(fraction, 0.72, 0.97))
        rows.append([*centre, 0.02 + 0.13 * out, *colour])
    return np.array(rows, np.float32)


def _pose(turn: float, tilt: float) -> NDArray[np.float64]:
    """Of a camera that faces the knot: its right, up and back, and its position."""
    back = np.array([np.cos(turn) * np.cos(tilt), np.sin(turn) * np.cos(tilt), np.sin(tilt)])
    right = np.array([-np.sin(turn), np.cos(turn), 0])
    return np.stack([right, np.cross(back, right), back, 1.55 * back - [0, 0, 0.15]], 1)
