"""oneAPI arrays are used in place, and in order with their library's work.

PyTorch's XPU devices need an Intel GPU. Without one, a real SYCL queue on the CPU device stands
behind CPU tensors that claim to be XPU ones.
"""

import ctypes
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import smalt
from kmeans.support import assert_exact, blobs
from networks.support import config, error, mlp, uniform
from smalt import _interop, _oneapi
from smalt.sklearn import KMeans
from sycl.support import compiler, needs_sycl
from tcnn.support import check_loss, eikonal, make, rand

pytestmark = needs_sycl

vincr = smalt.load_kernel(Path(__file__).parents[3] / "examples" / "vincr.hpp")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    smalt.devices()
    path = tmp_path_factory.mktemp("other") / "other.so"
    source = Path(__file__).with_name("other_library.cpp")
    subprocess.run([compiler(), "-fsycl", "-shared", "-fPIC", source, "-o", path], check=True)
    library = ctypes.CDLL(str(path))
    pointer, size = ctypes.c_void_p, ctypes.c_long
    library.make_queue.restype = library.allocate.restype = pointer
    library.allocate.argtypes = pointer, size
    library.wait_for.argtypes = (pointer,)
    library.slow_copy.argtypes = pointer, pointer, pointer, size
    return library


class Queue:
    """As dpctl's."""

    def __init__(self, other, own_context=False):
        self.other, self.address = other, other.make_queue(False, own_context)

    def addressof_ref(self):
        return self.address

    def wait(self):
        self.other.wait_for(self.address)

    def shared(self, values):
        memory = self.other.allocate(self.address, values.nbytes)
        array = np.ctypeslib.as_array((ctypes.c_float * values.size).from_address(memory))
        array[:] = values.ravel()
        return array.reshape(values.shape)


class UsmArray:
    """A view of `base`, as dpnp describes it."""

    __sycl_usm_array_interface__ = None

    def __init__(self, queue, base, view):
        self.sycl_queue, self.flags = queue, SimpleNamespace(writable=True)
        self.__sycl_usm_array_interface__ = {
            "data": (base.ctypes.data, True),
            "offset": (view.ctypes.data - base.ctypes.data) // 4,
            "shape": view.shape,
            "strides": None if view.flags.c_contiguous else [step // 4 for step in view.strides],
            "typestr": "|f4",
        }

    def __dlpack__(self):
        raise AssertionError("it should not be needed")


def test_a_usm_array_is_written_in_place_between_its_library_s_work(other):
    queue = Queue(other)
    values, late = queue.shared(np.zeros(99, np.float32)), queue.shared(uniform(99))
    array = UsmArray(queue, values, values[9:])
    vincr(array)  # Compiling it would outlast the slow copy.
    other.slow_copy(queue.address, values.ctypes.data, late.ctypes.data, 99)
    vincr(array)
    assert_array_equal(values, late + (np.arange(99) >= 9))


def test_a_model_reads_and_writes_strided_usm_arrays(other):
    queue = Queue(other)
    x, y = queue.shared(uniform(50, 8)), queue.shared(np.zeros((3, 50), np.float32))
    rows = UsmArray(queue, x, x[5:, 1::2])
    model = smalt.Model(4, 3, config(mlp(16, 1)), _interop.borrow(rows, "x").device)
    model(rows, out=UsmArray(queue, y, y.T[5:]))
    assert_array_equal(y.T[5:], model(x[5:, 1::2]))
    assert not y[:, :5].any()


def test_memory_of_another_context_is_refused(other):
    queue = Queue(other, own_context=True)
    values = queue.shared(np.zeros(4, np.float32))
    with pytest.raises(ValueError, match="use the default context"):
        vincr(UsmArray(queue, values, values))


class Xpu(torch.Tensor):
    is_cpu, is_xpu, device = False, True, torch.device("xpu", 0)
    made = ()  # The CPU's allocator would reuse memory that the queue has yet to touch.

    def get_device(self):
        return 0

    def new_empty(self, *arguments, **options):
        Xpu.made += (super().new_empty(*arguments, **options),)
        return Xpu.made[-1]


def empty_on_xpu(empty, *arguments, **options):
    if options.get("device") != Xpu.device:
        return empty(*arguments, **options)
    Xpu.made += (empty(*arguments, **options | {"device": "cpu"}),)
    return Xpu.made[-1]


@pytest.fixture
def stream(other, monkeypatch):
    """The address of the in-order queue that PyTorch now calls current."""
    queue = other.make_queue(True, False)
    number = "{}{:0>2}{:0>2}".format(*_oneapi.built_release().split("."))
    monkeypatch.setattr(torch.version, "xpu", number)
    monkeypatch.setattr(torch.xpu, "init", lambda: None)
    monkeypatch.setattr(torch, "empty", partial(empty_on_xpu, torch.empty))
    monkeypatch.setattr(torch._C, "_xpu_getCurrentRawStream", lambda index: queue, raising=False)
    _interop.xpu_device.cache_clear()
    yield queue
    other.wait_for(queue)
    _interop.xpu_device.cache_clear()
    Xpu.made = ()


def test_modules_run_on_the_current_stream_with_pytorch_s_memory(other, stream):
    with smalt.use_device("cpu"):
        module, _ = make(network=mlp(19, 2, activation="Tanh"))
    late, upstream = rand(99, 3).requires_grad_(), rand(99, 2, seed=1)
    expected = module(late)
    gradients = torch.autograd.grad(expected, (late, module.params), upstream)

    function = smalt.tcnn._function.Function(module._spec)
    x, params, upstream = (
        t.detach().clone().as_subclass(Xpu) for t in (late, module.params, upstream)
    )
    # On few cores another queue's work may wait for the slow copy too, so results can hide this.
    assert smalt.tcnn._function._borrow(x, "x", False).device == _interop.xpu_device(0)
    function.forward(x, params, (), torch.float32)  # Compiling it would outlast the slow copy.
    other.wait_for(stream)
    x.zero_()
    device = _interop.xpu_device(0)
    smalt._core.reset_peak_memory(device)
    before = smalt._core.memory_stats(device).in_use
    other.slow_copy(stream, x.data_ptr(), late.data_ptr(), x.numel())
    with smalt.profile() as report:
        y = function.forward(x, params, (), torch.float32)
        results = function.backward(x, params, upstream, (), (True, True))
    other.wait_for(stream)
    assert {kernel.device for kernel in report.kernels} == {device.name}
    assert smalt._core.memory_stats(device).peak_in_use == before
    for actual, wanted in zip((y, *results), (expected, *gradients), strict=True):
        assert error(actual, wanted) < 2e-5


def test_another_release_of_the_runtime_is_refused_untouched(stream, monkeypatch):
    monkeypatch.setattr(torch.version, "xpu", "20240201")
    monkeypatch.setattr(torch._C, "_xpu_getCurrentRawStream", lambda index: 8)  # Not to be read.
    x = torch.zeros(4)
    with pytest.raises(RuntimeError, match=f"runtime 2024.2.1, .* {_oneapi.built_release()}"):
        vincr(x.as_subclass(Xpu))
    assert not x.any()


def test_two_runtimes_in_one_process_are_refused(monkeypatch):
    smalt.devices()
    (ours,) = _oneapi._loaded_runtimes()
    monkeypatch.setattr(_oneapi, "_loaded_runtimes", lambda: [ours, "/lib/libsycl.so.99"])
    with pytest.raises(RuntimeError, match=rf"{ours} and /lib/libsycl\.so\.99"):
        _oneapi.device_of_queue(8, "dpctl")


@pytest.mark.skipif(not torch.xpu.is_available(), reason="needs PyTorch for XPU and an Intel GPU")
def test_real_xpu_tensors():
    with torch.xpu.stream(torch.xpu.Stream()):
        module, expected = make()
        assert module.params.is_xpu
        check_loss(module, expected, eikonal, rand(999, 3))
        X = torch.from_numpy(blobs(3000, 20, np.float32)).to("xpu")
        model = KMeans(8).fit(X)
        assert_exact(X.cpu().numpy(), model.cluster_centers_, model.predict(X).cpu().numpy())


def test_real_dpnp_arrays():
    dpnp = pytest.importorskip("dpnp")
    host = blobs(3000, 20, np.float32)
    X = dpnp.asarray(host)
    vincr(X)
    assert_array_equal(dpnp.asnumpy(X), host + 1)
    for view in (lambda a: a, lambda a: a[7:, ::2], lambda a: a[::-1]):
        model = KMeans(8).fit(view(X))
        labels = model.predict(view(X))
        assert isinstance(labels, dpnp.ndarray)
        assert_exact(view(host + 1), model.cluster_centers_, dpnp.asnumpy(labels))
    network = smalt.Model(20, 2, config(mlp(16, 1)), _interop.borrow(X, "X").device)
    assert_allclose(dpnp.asnumpy(network(X)), network(host + 1), rtol=1e-6)
