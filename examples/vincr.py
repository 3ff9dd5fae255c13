"""Adds one to each element. Set SMALT_DEVICE to cpu, emu or cuda to choose where."""

from pathlib import Path

import numpy as np

import smalt

vincr = smalt.load_kernel(Path(__file__).with_name("vincr.hpp"))

x = np.arange(10, dtype=np.float32)
vincr(x)
print(x)
