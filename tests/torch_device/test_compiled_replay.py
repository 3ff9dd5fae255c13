"""torch.compile(mode="reduce-overhead"), and torch.smalt.graph."""

import copy
import gc
import threading
from collections import Counter

import pytest
import torch
from torch import nn

import smalt

# The recordings' own tests use products, which need no kernel compiled.
pytestmark = pytest.mark.usefixtures("fresh_compiler")
runs = Counter()


@torch.library.custom_op("test_replay::counted", mutates_args=())
def counted(x: torch.Tensor, name: str) -> torch.Tensor:
    """A copy. A replay makes it without running this."""
    runs[name] += 1
    return x.clone()


counted.register_fake(lambda x, name: torch.empty_like(x))
counted.register_autograd(lambda ctx, gradient: (counted(gradient, "backward"), None))


@torch.library.custom_op("test_replay::read_back", mutates_args=())
def read_back(x: torch.Tensor) -> torch.Tensor:
    return x * x.sum().item()


read_back.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def no_runs_yet():
    runs.clear()


def recorded(function, **options):
    return torch.compile(function, mode="reduce-overhead", fullgraph=True, **options)


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(4, 4)) for _ in range(2))

    def forward(self, x):
        return counted(x @ self.first, "forward") @ self.second


def chains(device):
    model = Chain()
    return copy.deepcopy(model).to(device), model


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, check_device=False, rtol=1e-4, atol=1e-4)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.quick
def test_both_passes_replay_and_results_that_are_kept_stay_right(device):
    model, reference = chains(device)
    compiled, batches = recorded(model), torch.randn(5, 3, 4)
    kept = []
    for x in batches:
        kept.append(compiled(x.to(device)))
        kept[-1].backward(x.to(device))  # Gradients add up in those of the first pass.
    assert runs == {"forward": 2, "backward": 2}
    expected = reference(batches)
    expected.backward(batches)
    assert_same(torch.stack(kept), expected)
    assert_same(gradients(model), gradients(reference))


def test_two_forward_passes_before_their_backward_passes(device):
    model, reference = chains(device)
    compiled, batches = recorded(model), torch.randn(5, 2, 3, 4)
    for pair in batches:
        one, other = (compiled(x.to(device)) for x in pair)
        (one * other).sum().backward()
    assert runs == {"forward": 3, "backward": 4}  # Two recordings of each, after the first calls.
    (reference(batches[:, 0]) * reference(batches[:, 1])).sum().backward()
    assert_same(gradients(model), gradients(reference))


def test_a_retained_graph_outlasts_later_steps(device):
    model, reference = chains(device)
    compiled, batches = recorded(model), torch.randn(6, 3, 4)
    losses = []
    for x in batches:
        losses.append(compiled(x.to(device)).sum())
        losses[-1].backward(retain_graph=len(losses) in (1, 3))
    model.zero_grad()
    losses[2].backward()
    reference(batches[2]).sum().backward()
    assert_same(gradients(model), gradients(reference))


@torch.no_grad()
def test_parameters_may_change_and_move(device):
    model, reference = chains(device)
    compiled, x = recorded(model), torch.randn(3, 4)
    for step in range(8):
        reference.first.normal_()
        if step == 4:
            model.first.data = reference.first.to(device)
        else:
            model.first.copy_(reference.first)
        ours = compiled(x.to(device))
        assert_same(ours, x @ reference.first @ reference.second)
    assert runs["forward"] == 3


@pytest.mark.parametrize("is_static", [False, True])
def test_a_changed_input_and_results_that_share_memory(device, is_static):
    def step(state, x):
        state.copy_(counted(state @ x, "forward"))
        y = x @ x
        return state[1:], x.t(), y, y[1], y, y.view(torch.int32)

    expected, compiled = torch.randn(6, 4), recorded(step)
    state = expected.to(device)
    ours, theirs = state[1::2], expected[1::2]
    if is_static:
        torch._dynamo.mark_static_address(ours)
    for values in torch.randn(4, 5, 4):
        x = values.to(device)[1:]
        found = compiled(ours, x)
        theirs.copy_(theirs @ values[1:])
        square = values[1:] @ values[1:]
        assert_same(found[:5], (theirs[1:], values[1:].t(), square, square[1], square))
        assert_same(state, expected)
        places = [ours[1:], x, found[2], found[2][1], found[2], found[2]]
        assert [y.data_ptr() for y in found] == [y.data_ptr() for y in places]
    assert runs["forward"] == 2


@pytest.mark.parametrize(
    "view", [lambda x: x[0].expand(4, 4), lambda x: x.flatten().unfold(0, 4, 1), lambda x: x[:0]]
)
def test_inputs_whose_elements_overlap(device, view):
    compiled = recorded(lambda x: counted(x @ x.t(), "forward"))
    for x in torch.randn(4, 4, 4):
        assert_same(compiled(view(x.to(device))), view(x) @ view(x).t())
    assert runs["forward"] == 2


def test_an_input_that_is_read_beyond_its_own_elements(device):
    compiled = recorded(lambda x: counted(x.as_strided((6,), (1,), 1), "forward"))
    whole = torch.empty(8, device=device)
    for x in torch.randn(4, 8):
        assert_same(compiled(whole.copy_(x)[2:4]), x[1:7])
    assert runs["forward"] == 2


def test_replays_draw_what_calls_would(device):
    def draw(x):
        return counted(torch.rand_like(x), "forward")

    x, draws = torch.zeros(9, device=device), []
    for compiled in recorded(draw), torch.compile(draw):
        torch.manual_seed(1)
        draws.append([compiled(x) for _ in range(5)] + [torch.rand_like(x)])
    assert runs["forward"] == 2 + 5
    torch.testing.assert_close(*draws, rtol=0, atol=0)


def test_literal_tensors_are_uploaded_once_and_are_new_in_each_call(device):
    def work(x):
        literals = [x.new_tensor(values) for values in ([], 2.5, [[1, 2], [3, 4]])]
        return counted(x[[1, 0]], "forward"), *literals

    compiled = recorded(work)
    for x in torch.randn(4, 2):
        assert_same(found := compiled(x.to(device)), work(x))
        found[-1].zero_()
    assert runs["forward"] == 2 + 4


def test_a_scalar_on_the_cpu_is_followed(device):
    compiled, x = recorded(lambda x, scale: counted(x * scale, "forward")), torch.randn(5)
    for scale in [2.0, 3.0] * 4:
        assert_same(compiled(x.to(device), torch.tensor(scale)), x * scale)
    assert runs["forward"] == 4


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (read_back, "reads a result on the host"),
        (lambda x: (x.cpu() @ x.cpu()).to(x.device), "is on cpu"),
    ],
)
def test_what_cannot_be_recorded_runs_once_for_each_call(device, work, reason):
    def step(state, x):
        state.copy_(state @ x)
        return work(state)

    expected, compiled = torch.randn(2, 2), recorded(step)
    state = expected.to(device)
    torch._dynamo.mark_static_address(state)
    with pytest.warns(RuntimeWarning, match=reason) as caught:  # noqa: PT031
        for x in torch.randn(5, 2, 2):
            assert_same(compiled(state, x.to(device)), step(expected, x))
    assert [each.category for each in caught].count(RuntimeWarning) == 1


@torch.no_grad()
def test_memory_is_bounded_with_ever_new_sizes_and_freed_with_the_model(device):
    gc.collect()
    start = torch.smalt.memory_allocated(device)
    model, reference = chains(device)
    compiled, held = recorded(model, dynamic=True), []
    with pytest.warns(RuntimeWarning, match="8 other sizes"):  # noqa: PT031
        for rows in range(5, 25):
            for x in torch.randn(3, rows, 4):
                assert_same(compiled(x.to(device)), x @ reference.first @ reference.second)
            held.append(torch.smalt.memory_allocated(device))
    assert runs["forward"] == 8 * 2 + 12 * 3
    assert held[-1] == held[7] > held[0]
    del model, compiled
    gc.collect()
    assert torch.smalt.memory_allocated(device) <= start


def test_threads_and_streams_share_a_compiled_function(device):
    # With fullgraph=True, threads race on a switch of Dynamo's, which may then stay off for good.
    compiled = torch.compile(lambda x: x @ x, mode="reduce-overhead")
    batches = torch.randn(3, 20, 4, 4)
    compiled(batches[0, 0].to(device))
    found = {}

    def work(index):
        with torch.smalt.stream(torch.Stream(device) if index == 2 else None):
            found[index] = torch.stack([compiled(x.to(device)) for x in batches[index]]).cpu()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(torch.stack([found[index] for index in range(3)]), batches @ batches)


def test_a_compiled_model_within_a_recorded_step(device):
    model, reference = chains(device)
    compiled, x = recorded(model), torch.zeros(3, 4, device=device)

    def step():
        model.zero_grad()
        assert compiled(x).grad_fn.name() == "CompiledFunctionBackward"
        compiled(x).backward(x)

    graph, values = smalt.record(step), torch.randn(3, 4)
    x.copy_(values)
    graph()
    reference(values).backward(values)
    assert_same(gradients(model), gradients(reference))


@pytest.mark.quick
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_capture_does_no_work_and_each_replay_does_one_step(device, is_compiled):
    start, batches = Chain(), torch.randn(3, 3, 4)
    ends = []
    for is_captured in False, True:
        model, x = copy.deepcopy(start).to(device), batches[0].to(device)
        forward = recorded(model) if is_compiled else model
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
        rows = torch.tensor([2, 0], device=device)

        def step(forward=forward, optimizer=optimizer, x=x, rows=rows):
            optimizer.zero_grad()
            loss = nn.functional.dropout(forward(x))[rows].square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        torch.manual_seed(1)
        step()
        graph = torch.smalt.SmaltGraph()
        if is_captured:
            with torch.smalt.device(device), torch.smalt.graph(graph, stream=torch.Stream(device)):
                assert torch.smalt.is_current_stream_capturing()
                loss = step()
        for values in batches:
            x.copy_(values)
            if is_captured:
                graph.replay()
            else:
                loss = step()
        ends.append([y.cpu() for y in (loss, torch.rand_like(x), *model.parameters())])
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_a_failed_capture_changes_nothing_and_may_be_tried_again(device):
    x, graph = torch.ones(3, device=device), torch.smalt.SmaltGraph()
    with torch.smalt.device(device):
        with pytest.raises(RuntimeError, match="reads a result"), torch.smalt.graph(graph):
            x.add_(1).sum().item()
        with pytest.raises(RuntimeError, match="has no capture"):
            graph.replay()
        with torch.smalt.graph(graph, pool=torch.smalt.graph_pool_handle()):
            x.mul_(2)
        with pytest.raises(RuntimeError, match="has a capture already"):
            graph.capture_begin()
    assert x.tolist() == [1, 1, 1]
    graph.replay()
    assert x.tolist() == [2, 2, 2]
