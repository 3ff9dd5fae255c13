"""Other libraries' arrays are read as they are, and written only if they say that they may be."""

import array_api_strict as xp
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import smalt
from kmeans.support import run_python
from networks.support import config, mlp, uniform
from smalt._interop import borrow
from test_load_kernel import vincr, vvadd

IDENTITY = config(mlp(16, 1), {"otype": "Identity"})


class Unversioned:
    """The protocol before version 1, whose capsules cannot say that they are read-only."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Declaring(Unversioned):
    @property
    def __array_interface__(self):
        return self.array.__array_interface__


class WithoutStreams(Unversioned):
    """As TensorFlow's tensors are."""

    def __dlpack__(self, *, stream=None, max_version=None):
        if stream is not None:
            raise RuntimeError("no stream is supported")
        return self.array.__dlpack__()


class Scattered:
    """As an array that is sharded over several devices is."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        raise BufferError("only unsharded arrays have a device")

    __dlpack__ = __dlpack_device__

    def __array__(self, dtype=None, copy=None):
        return self.array.copy()


def frozen(array):
    array = array.view()
    array.flags.writeable = False
    return array


READABLE = {
    "read-only": lambda x: xp.asarray(frozen(x)),
    "reversed rows": lambda x: xp.asarray(x[::-1].copy())[::-1, :],
    "reversed both ways": lambda x: xp.asarray(x[::-1, ::-1].copy())[::-1, ::-1],
    "reversed and unversioned": lambda x: Unversioned(x[:, ::-1].copy()[:, ::-1]),
    "unversioned": Unversioned,
    "without streams": WithoutStreams,
    "scattered": Scattered,
}


@pytest.mark.parametrize("kind", READABLE)
def test_they_are_read_but_not_written(kind, device):
    model, x = smalt.Model(3, 3, IDENTITY, device), uniform(20, 3)
    assert_array_equal(np.from_dlpack(model(READABLE[kind](x))), model(x))
    with smalt.use_device(device):
        total = np.empty_like(x)
        vvadd(READABLE[kind](x), x, total)
        assert_array_equal(total, 2 * x)
        before = x.copy()
        with pytest.raises(ValueError, match="'x' is written, so it must be writable"):
            vincr(READABLE[kind](x))
    with pytest.raises(ValueError, match=r"out .*writ"):
        model(before, out=READABLE[kind](x))
    assert_array_equal(x, before)


@pytest.mark.parametrize("wrap", [xp.asarray, Declaring])
def test_those_that_say_so_are_written(wrap):
    x = np.zeros(4, np.float32)
    vincr(wrap(x))
    assert_array_equal(x, 1)


def test_a_gpu_array_without_streams_is_read_in_place(device):
    if not device.startswith("cuda"):
        pytest.skip("needs a CUDA device")
    model, x = smalt.Model(3, 3, IDENTITY, device), uniform(20, 3)
    tensor = WithoutStreams(torch.from_numpy(x).to(device))
    assert borrow(tensor, "x").device.name == device
    assert_array_equal(model(tensor), model(x))


JAX = """
import jax, numpy as np, pytest, smalt
model = smalt.Model(3, 3, {"network": {"n_neurons": 16}}, "cpu")
x = np.random.default_rng(0).random((64, 3), np.float32)
rows = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
for given in (jax.numpy.asarray(x), jax.device_put(x, rows)):
    result = model(given)
    assert isinstance(result, jax.Array) and np.array_equal(result, model(x))
    with pytest.raises(ValueError, match="writ"):
        model(x[::-1].copy(), out=given)
    assert np.array_equal(given, x)
"""


def test_jax_arrays_whole_and_sharded():
    run_python("-c", JAX, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


def test_masked_values_are_refused():
    model, x = smalt.Model(3, 3, IDENTITY, "cpu"), uniform(20, 3)
    masked = np.ma.masked_greater(x, 0.9)
    with pytest.raises(ValueError, match=f"y has {(x > 0.9).sum()} masked values"):
        model.train_step(x, masked)
    with pytest.raises(ValueError, match="masked values"):
        vincr(masked)
    assert_array_equal(model(np.ma.masked_greater(x, 2)), model(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_tensor_without_memory_is_refused():
    values = torch.ones(4)
    with pytest.raises(TypeError, match="MaskedTensor, which has no memory"):
        vincr(torch.masked.masked_tensor(values, values > 0))


def test_a_result_that_autograd_tracks_is_not_overwritten():
    doubled = 2 * torch.ones(4, requires_grad=True)
    with pytest.raises(ValueError, match="result of MulBackward0"):
        vincr(doubled)
    with torch.no_grad():
        vincr(doubled)
    assert doubled.tolist() == [3] * 4
