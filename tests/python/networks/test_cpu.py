"""The CPU's networks on each matrix unit, with a tape and layer by layer, against float64."""

import os
import subprocess
import sys

import pytest
import torch

import smalt
from networks import reference
from networks.support import IDENTITY, PRECISIONS, TOLERANCE, check_model, config, error, mlp
from networks.test_derivatives import check_derivatives
from smalt import tcnn

SET = smalt.devices()[0].architecture
HAS_TILES = SET in ("amx", "plain-tiles")

ODD = {"use_biases": True, "skip_connections": [2], "output_activation": "Sigmoid"}
NETWORKS = {
    "fused": mlp([150, 140, 131], 3, **ODD),
    "fused-plain": mlp(144, 3),
    "wide": mlp([390, 70, 49], 3, **ODD),
    "wide-plain": mlp([64, 384], 2),
}


@pytest.fixture(autouse=True)
def tuned(monkeypatch):
    monkeypatch.setattr("smalt.settings.portable", False)


def assert_ran(report, name, precision):
    kernel, variant = ("TiledGemm", "tiled") if "wide" in name else ("FusedMlp", "fused")
    if HAS_TILES:
        variant += f" {SET}"
    elif (SET, precision) == ("avx512bf16", "bfloat16"):
        variant += " bf16"
    assert (f"cpu::{kernel}", variant) in {(k.name, k.variant) for k in report.kernels}, report


def run(*arguments, **variables):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", NETWORKS)
def test_a_model_runs_on_the_best_matrix_unit(name, precision):
    network = NETWORKS[name] | {"activation": "ReLU" if precision == "float32" else "Softplus"}
    with smalt.profile() as report:
        check_model(5, 3, config(network), "cpu", precision, rows=77)
    assert_ran(report, name, precision)


# A Laplacian's terms are pure second derivatives, which have a shorter way than a Hessian's row.
LOSSES = {"values": 0, "gradient": 1, "hessian": 2, "laplacian": 2}


def loss_of(model, x, kind):
    y = total = model(x)
    for step in range(LOSSES[kind]):
        y = torch.autograd.grad(y[:, 1].sum(), x, create_graph=True)[0]
        total = torch.cat([total, y[:, 1:2] if (step, kind) == (1, "laplacian") else y], 1)
    return (total - 1).square().mean()


def check_module(network, precision, kind, rows=37):
    dtype = getattr(torch, precision)
    module = tcnn.Network(3, 2, network, dtype=dtype, output_dtype=torch.float32).cpu()
    expected = reference.Network(3, 2, IDENTITY, network, precision)
    x = torch.rand(rows, 3, generator=torch.Generator().manual_seed(0)).requires_grad_()
    exact_x, exact_params = (each.detach().double().requires_grad_() for each in (x, module.params))
    with smalt.profile() as report:
        loss_of(module, x, kind).backward()
    loss_of(lambda at: expected(at, exact_params), exact_x, kind).backward()
    assert error(module.params.grad, exact_params.grad) < TOLERANCE[precision]
    assert error(x.grad, exact_x.grad) < TOLERANCE[precision]
    y = module(x)
    return report, len(y.grad_fn.saved_tensors) > 2


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("activation", ["ReLU", "Tanh"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_tape_gives_the_same_derivatives(name, activation, kind):
    report, has_tape = check_module(NETWORKS[name] | {"activation": activation}, "float32", kind)
    assert has_tape
    assert_ran(report, name, "float32")


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["fused", "wide"])
def test_derivatives_in_16_bits(name, precision):
    report, _ = check_module(NETWORKS[name] | {"activation": "Tanh"}, precision, "hessian")
    assert_ran(report, name, precision)


@pytest.mark.parametrize("name", ["fused-plain", "wide-plain"])
def test_a_tape_spans_tasks_and_chunks(name):
    check_module(NETWORKS[name] | {"activation": "Tanh"}, "float32", "laplacian", rows=1400)


def twice_along_everything(f, x, params):
    """The gradient of a second derivative, in whose directions both x and params vary."""
    leaves = x.requires_grad_(), params.requires_grad_()
    slopes = [f(*leaves).sin()]
    for _ in range(3):
        slopes = torch.autograd.grad(
            sum(s.square().sum() for s in slopes), leaves, create_graph=True
        )
    return slopes


@pytest.mark.parametrize(
    "network",
    [mlp([21, 3, 35], 3, **ODD), mlp(16, 2), mlp(16, 0, **ODD | {"skip_connections": []})],
)
def test_parameters_that_vary_stay_on_the_tuned_kernels(network):
    network = network | {"activation": "Tanh"}
    module, expected = tcnn.Network(3, 2, network).cpu(), reference.Network(3, 2, IDENTITY, network)
    x = torch.rand(1100, 3, generator=torch.Generator().manual_seed(0))
    params = module.params.detach() / 2
    wanted = twice_along_everything(expected, x.double(), params.double())
    with smalt.profile() as report:
        actual = twice_along_everything(
            lambda at, own: torch.func.functional_call(module, {"params": own}, at), x, params
        )
    assert all(error(*pair) < TOLERANCE["float32"] for pair in zip(actual, wanted, strict=True))
    names = {kernel.name.partition("<")[0] for kernel in report.kernels}
    assert "cpu::ChainRule" in names
    assert not names & {"nn::Activate", "nn::ApplySlopes"}


@pytest.mark.parametrize(("inputs", "depth", "outputs"), [(1030, 0, 3), (1024, 1, 5), (3, 2, 1027)])
def test_many_inputs_or_outputs_go_layer_by_layer(inputs, depth, outputs):
    network = mlp(24, depth, use_biases=True, activation="Tanh")
    with smalt.profile() as report:
        check_model(inputs, outputs, config(network), "cpu", "float32", rows=77)
        check_derivatives("cpu", inputs, outputs, IDENTITY, network, moves_params=False)
    assert {"cpu::TiledGemm", "cpu::MapRows"} <= {kernel.name for kernel in report.kernels}


@pytest.mark.parametrize(("width", "rows"), [(16, 1400), (64, 37)])
def test_a_narrow_network_or_a_small_call_keeps_no_tape(width, rows):
    assert not check_module(mlp(width, 2), "float32", "values", rows)[1]


def test_a_wide_networks_gradient_is_summed_in_place():
    network = NETWORKS["wide"] | {"activation": "Sine", "sine_frequency": 2}
    report, _ = check_module(network, "float32", "values")
    assert "nn::SumPartials" not in {kernel.name for kernel in report.kernels}


@pytest.mark.parametrize(
    ("inputs", "widths", "outputs"), [(21, [], 4), (21, [], 3), (2, [], 1), (4, [19, 2, 35], 2)]
)
def test_thin_layers(inputs, widths, outputs):
    network = mlp(widths, len(widths), use_biases=True, activation="Tanh")
    check_model(inputs, outputs, config(network), "cpu", "float32", rows=333)


@pytest.mark.parametrize("name", ["fused", "wide"])
def test_a_row_has_the_same_bits_in_any_batch(name):
    module, x = tcnn.Network(3, 2, NETWORKS[name]).cpu(), torch.rand(100, 3)
    assert torch.equal(module(x)[70:73], module(x[70:73]))


@pytest.mark.skipif(HAS_TILES, reason="the tests above have run on tiles")
def test_the_same_on_plain_tiles():
    selection = "not spans and not openmp and (not tape or Tanh-laplacian)"
    run("-m", "pytest", "-q", __file__, "-k", selection, SMALT_CPU_ISA="plain-tiles")


WITH_A_SIGNAL_STACK = """
import ctypes, faulthandler, sys, numpy as np, smalt
if sys.argv[1] == "small":
    memory = ctypes.create_string_buffer(8192)
    stack = (ctypes.c_size_t * 3)(ctypes.addressof(memory), 0, len(memory))
    assert ctypes.CDLL(None).sigaltstack(stack, None) == 0
model = smalt.Model(64, 64, {"encoding": {"otype": "Identity"}}, "cpu", "bfloat16")
with smalt.profile() as report:
    for _ in range(2):
        assert np.isfinite(model(np.ones((99, 64), np.float32))).all()
faulthandler.enable()
print(*{k.variant for k in report.kernels if k.name == "cpu::FusedMlp"})
"""


@pytest.mark.skipif(SET != "amx", reason="needs a processor with AMX")
def test_amx_is_used_if_linux_allows_it():
    allowed, refused = (run("-c", WITH_A_SIGNAL_STACK, stack) for stack in ("none", "small"))
    assert (allowed.stdout, allowed.stderr) == ("fused amx\n", "")
    assert refused.stdout == "fused bf16\n"
    assert refused.stderr.count("sigaltstack is too small") == 1


WITH_OPENMP = """
import ctypes, hashlib, os, signal, sys
openmp = ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
if sys.argv[1] == "forked" and os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
import numpy as np, smalt
smalt.settings.num_threads = 3
model = smalt.Model(2, 1, {"encoding": {"otype": "Identity"}, "network": {"n_neurons": 16}}, "cpu")
y = model(np.random.default_rng(0).random((9000, 2), np.float32))
print(len(os.listdir("/proc/self/task")), hashlib.sha256(y).hexdigest())
"""


def test_an_openmp_team_of_the_same_size_is_borrowed_but_not_after_a_fork():
    def threads_and_bits(team, how):
        variables = {
            "OMP_NUM_THREADS": team,
            "OPENBLAS_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        return run("-c", WITH_OPENMP, how, **variables).stdout.split()

    borrowed, smaller, forked = map(threads_and_bits, "323", ("", "", "forked"))
    assert borrowed[1] == smaller[1] == forked[1]
    assert int(smaller[0]) == int(borrowed[0]) + 1  # One fewer of OpenMP's, and two of Smalt's.
    assert forked[0] == borrowed[0]
