"""Models and custom kernels within torch.cuda.graph."""

import gc

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import smalt
from networks.test_in_kernel import evaluate
from runtime.test_cuda import gpu, until  # noqa: F401
from runtime.test_recording import batch, make_model, vincr
from smalt import _core

# ruff: noqa: F811

DRAW = """
struct Draw {
  smalt::RandomSource source;
  smalt::View<float> x;
  void operator()(smalt::Group& group) const {
    for (const auto i : group.items(x.size())) x[i] += source.generator(i).uniform();
  }
};"""


def captured(step):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    return graph, result


def tensors(seed, gpu, rows=24):
    return [torch.from_numpy(values).to(gpu.name) for values in batch(seed, rows)]


def train_step(model, x, y):
    return model.train_step(x, y)


def own_loss(model, x, y):
    model.backward(x, model.forward(x) - y)
    model.step()


@pytest.mark.parametrize("train", [train_step, own_loss])
@pytest.mark.parametrize("warm_ups", [0, 2])
def test_replays_train_as_calls_do(train, warm_ups, gpu):
    replayed, plain = make_model(gpu), make_model(gpu)
    x, y = tensors(0, gpu)
    for model in [replayed, plain] * warm_ups:
        train(model, x, y)
    graph, (loss, prediction) = captured(lambda: (train(replayed, x, y), replayed(2 * x)))
    assert replayed.steps == warm_ups
    for seed in range(1, 8):
        x[:], y[:] = tensors(seed, gpu)
        if seed == 3:
            replayed.learning_rate = plain.learning_rate = 0.03
        train(replayed, x, y) if seed == 5 else graph.replay()
        expected = train(plain, x, y)
    assert replayed.steps == warm_ups + 7
    assert loss is None or float(loss) == float(expected)
    assert_array_equal(replayed.params, plain.params)
    assert torch.equal(prediction, plain(2 * x))


def test_kernels_take_any_arrays_on_the_gpu(gpu):
    draw, model = smalt.Kernel.from_source(DRAW), make_model(gpu)
    y = torch.empty(24, 1, device=gpu.name)

    def step(source):
        x = smalt.zeros((24, 2), device=gpu)
        draw(source, x)
        evaluate(model, x, y)
        return model(x)

    sources = [smalt.RandomSource(7, gpu) for _ in range(2)]
    graph, outputs = captured(lambda: step(sources[0]))
    for _ in range(3):
        model.train_step(*batch(0))
        graph.replay()
        found = y.clone()
        assert_array_equal(outputs.numpy(), step(sources[1]).numpy())
        assert torch.equal(found, y)


def test_a_graph_has_its_memory_to_itself_until_it_goes(gpu):
    def in_use():
        gc.collect()
        gpu.synchronize()
        return _core.memory_stats(gpu).in_use

    x, before = tensors(0, gpu, rows=1 << 16)[0], in_use()
    model = make_model(gpu)
    expected, stream, graph = model(x), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        found = model(x)
        for_one_call = _core.memory_stats(gpu).in_use
        for _ in range(5):
            model(x, out=found)
        assert _core.memory_stats(gpu).in_use == for_one_call
    del model
    smalt.empty_cache()
    litter = [smalt.array(np.full(2**n, np.nan, np.float32), device=gpu) for n in range(4, 21)]
    graph.replay()
    assert torch.equal(found, expected)
    assert all(np.isnan(array.numpy()).all() for array in litter)
    del litter
    assert in_use() > before
    del graph
    until(lambda: in_use() <= before)


def test_a_stall_is_reported_by_the_loss(gpu):
    model, (x, y) = make_model(gpu), tensors(0, gpu)
    graph, loss = captured(lambda: model.train_step(x, y))
    y[:] = torch.nan
    for _ in range(100):
        graph.replay()
    with pytest.raises(FloatingPointError, match="row 0 of y"):
        float(loss)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    "step",
    [
        lambda model, x, y: model.train_step(x, batch(0)[1]),
        lambda model, x, y: model.gradients(x, y),
        lambda model, x, y: smalt.zeros(2, device=model.device).numpy(),
        lambda model, x, y: smalt.array([1.0], device=model.device),
        lambda model, x, y: model(batch(0)[0]),
        lambda model, x, y: float(model.train_step(x, y)),
        lambda model, x, y: model.params,
        lambda model, x, y: model.steps,
        lambda model, x, y: smalt.record(lambda: vincr(x)),
    ],
)
def test_what_cannot_be_captured_raises_at_the_call(step, gpu):
    model, (x, y) = make_model(gpu), tensors(0, gpu)
    model.train_step(x, y)

    def attempt():
        with pytest.raises(RuntimeError, match=r"cannot be (captured|recorded).*because"):
            step(model, x, y)

    captured(attempt)
    assert np.isfinite(float(model.train_step(x, y)))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_replay_of_smalts_own_is_not_left_out(gpu):
    x = smalt.zeros(2, device=gpu)
    graph = smalt.record(lambda: vincr(x))
    with pytest.raises(RuntimeError, match="replays a graph"):
        captured(graph)
