"""A sum with a race, which SMALT_DEVICE=emu finds. docs/kernels.md shows how to mend it."""

from pathlib import Path

import numpy as np

import smalt

add_up = smalt.load_kernel(Path(__file__).with_name("racy_sum.hpp"))

values = np.arange(1000, dtype=np.int32)
total = np.zeros(1, np.int32)
add_up(values, total)
print(total[0])
