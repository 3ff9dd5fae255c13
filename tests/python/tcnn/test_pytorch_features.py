"""Autocast, GradScaler, torch.compile, streams and CUDA graphs."""

import pytest
import torch

from networks.support import TOLERANCE, error, mlp
from smalt import _core
from tcnn.support import check_loss, eikonal, make, needs_cuda, rand, squares


def test_autocast_leaves_an_explicit_dtype(place):
    module, expected = make()
    with torch.autocast(torch.device(place).type):
        check_loss(module, expected, squares, rand(9, 3))


def test_inference_mode(place):
    (module, expected), x = make(), rand(9, 3)
    with torch.inference_mode():
        y = module(x.to(place))
    assert error(y, expected(x.double(), module.params.cpu().double())) < 2e-5


def test_grad_scaler_skips_an_overflow_and_then_steps(place):
    if place == "cpu" and not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this PyTorch scales gradients only on CUDA")
    module, expected = make(network=mlp(16, 1), precision="float16")
    options = {"init_scale": 2.0**40, "backoff_factor": 2.0**-30}
    if hasattr(torch.amp, "GradScaler"):
        scaler = torch.amp.GradScaler(torch.device(place).type, **options)
    else:
        scaler = torch.cuda.amp.GradScaler(**options)
    optimizer, x = torch.optim.SGD(module.parameters(), 1.0), rand(67, 3)
    start = module.params.detach().cpu().double().requires_grad_()
    squares(lambda points: expected(points, start), x.double()).backward()
    for change in (torch.zeros_like(start), start.grad):
        optimizer.zero_grad()
        scaler.scale(squares(module, x.to(place)).float()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert error(start - module.params.cpu(), change) < TOLERANCE["float16"]
        assert scaler.get_scale() == 2.0**10


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_takes_the_whole_graph(backend, place):
    torch._dynamo.reset()
    module, expected = make()
    compiled = torch.compile(module, fullgraph=True, backend=backend, dynamic=True)
    for rows in (9, 40):
        check_loss(module, expected, squares, rand(rows, 3), call=compiled)


def test_compile_with_frozen_parameters_and_without_gradients(place):
    torch._dynamo.reset()
    module, _ = make(precision="float16")
    module.requires_grad_(False)
    compiled = torch.compile(lambda x: module(2 * x) + 1, fullgraph=True, backend="aot_eager")
    x = rand(9, 3, device=place).requires_grad_()
    results = compiled(x), module(2 * x) + 1
    assert torch.equal(*results)
    assert error(*(torch.autograd.grad(y.sum(), x)[0] for y in results)) < 1e-6
    with torch.inference_mode():
        assert torch.equal(compiled(x.detach()), results[1])


@needs_cuda
def test_work_follows_the_current_stream():
    module, expected = make()
    x, late = rand(999, 3, device="cuda"), torch.zeros(999, 3, device="cuda")
    module(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = module(late.copy_(x)).cpu()
    assert error(y, expected(x.cpu().double(), module.params.cpu().double())) < 2e-5


@needs_cuda
@pytest.mark.parametrize("loss", [squares, eikonal])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_graph_replays_on_new_inputs(precision, loss):
    module, expected = make(precision=precision)
    x, device = rand(999, 3, device="cuda").requires_grad_(), _core.find_device("cuda:0")
    with torch.cuda.stream(torch.cuda.Stream()):
        loss(module, x).backward()
    torch.cuda.synchronize()
    module.zero_grad()
    x.grad = None
    _core.reset_peak_memory(device)
    before = _core.memory_stats(device).in_use
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss(module, x).backward()
    assert _core.memory_stats(device).peak_in_use == before  # Scratch came from the graph's pool.
    for seed in (1, 2):
        x.data.copy_(rand(999, 3, seed=seed))
        module.params.data.mul_(0.9)
        graph.replay()
        points, params = (t.detach().cpu().double().requires_grad_() for t in (x, module.params))
        loss(lambda rows, params=params: expected(rows, params), points).backward()
        assert error(module.params.grad, params.grad) < TOLERANCE[precision]
        assert error(x.grad, points.grad) < TOLERANCE[precision]
