"""Comparing the device with PyTorch's CPU."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import smalt.torch

EXAMPLES = Path(__file__).parents[2] / "examples"
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def is_emulated(device):
    return smalt.torch.get_device_properties(device).kind == "emulator"


def sycl_tiles(found):
    """The variant of a SYCL device's products and attention, or None."""
    if not found.name.startswith("sycl"):
        return None
    units = dict(smalt._core.device_details(found))["matrix units"]
    if units == "none":
        return "sub-group" if found.kind == "cpu" else None
    return "xmx" if "float16 and" in units else "amx"


def moved(tensor, device, copies=None):
    """A copy of a tensor's whole storage, so that its strides and offset stay as they are.

    Tensors that are moved with one dictionary of `copies` go on sharing memory.
    """
    storage = (
        torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(device, copy=True)
    )
    if copies is not None:
        storage = copies.setdefault((tensor.untyped_storage().data_ptr(), tensor.dtype), storage)
    view = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    view = view.conj() if tensor.is_conj() else view._neg_view() if tensor.is_neg() else view
    return view.detach().requires_grad_(tensor.requires_grad)


def gradients_of(outputs, inputs):
    """The gradients of a random weighting of the outputs, for the inputs that want one."""
    leaves, varying = (
        [x for x in tree_leaves(tree) if getattr(x, "requires_grad", False)]
        for tree in (inputs, outputs)
    )
    if not (leaves and varying):
        return ()
    random = torch.Generator().manual_seed(0)
    weights = [
        torch.rand(y.shape, generator=random, dtype=torch.cfloat if y.is_complex() else torch.float)
        .to(y.dtype)
        .to(y.device)
        for y in varying
    ]
    return torch.autograd.grad(varying, leaves, weights, allow_unused=True)


def assert_same_layout(ours, theirs):
    """The shape, the dtype, and each stride that leads from one element to another."""
    assert (ours.shape, ours.dtype, ours.layout) == (theirs.shape, theirs.dtype, theirs.layout)
    if theirs.layout == torch.strided and theirs.numel():
        strides = zip(theirs.shape, ours.stride(), theirs.stride(), strict=True)
        assert all(size == 1 or one == other for size, one, other in strides), (
            f"strides of {ours.stride()}, not {theirs.stride()}, for {list(theirs.shape)}"
        )


def assert_matches(function, device, *arguments, tolerance=None):
    """Outputs, gradients and changed arguments, to a tolerance of the largest value in each."""

    def results_on(place):
        inputs = tree_map_only(torch.Tensor, lambda x: moved(x, place), arguments)
        outputs = function(*inputs)
        found = tree_leaves((outputs, gradients_of(outputs, inputs), inputs))
        return [x.detach() for x in found if isinstance(x, torch.Tensor)]

    for ours, theirs in zip(results_on(device), results_on("cpu"), strict=True):
        assert ours.device == torch.device(device)
        allowed = (tolerance or TOLERANCE[theirs.dtype]) if theirs.is_floating_point() else 0
        scale = allowed and theirs.numel() and float(theirs.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=allowed * scale, equal_nan=True)


def values(*shape, dtype=torch.float32):
    """Random values, with a gradient if they can have one."""
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype).requires_grad_()
    return torch.randint(0 if dtype in (torch.bool, torch.uint8) else -3, 4, shape).to(dtype)


def run_python(*arguments, **variables):
    environment = os.environ | {"SMALT_DEVICE": "cpu"} | variables
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]
    return result
