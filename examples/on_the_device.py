"""The tutorial's operators on the PyTorch device. To watch them, set SMALT_DEVICE=emu,
SMALT_EMU_TILES=2x2 and SMALT_TRACE=1.
"""

from pathlib import Path

import torch
from vvadd import vvadd

import smalt.torch

vincr = smalt.load_kernel(Path(__file__).with_name("vincr.hpp"))

x = torch.ones(10).smalt()
y = x + x
vincr(y)
print(y.tolist())

total = vvadd(x.requires_grad_(), y)
total.sum().backward()
print(total.tolist(), x.grad.tolist())
