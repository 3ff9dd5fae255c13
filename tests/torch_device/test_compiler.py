"""Fused kernels against PyTorch's CPU and the eager device. The profiler counts their launches."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

import smalt
from random_graphs import RandomGraph
from smalt.torch._compiler import operators
from smalt.torch._compiler.program import build
from support import TOLERANCE, assert_matches, gradients_of, is_emulated, moved, values

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def compiled(function, **options):
    """Compiled on the device, and eager for the CPU's tensors that it is compared with."""
    on_device = torch.compile(function, fullgraph=True, **options)
    return lambda *given: (function if tree_leaves(given)[0].is_cpu else on_device)(*given)


def launches(function):
    """How many of them are fused, and how many are not."""
    with smalt.profile() as report:
        function()
    fused = sum(kernel.launches for kernel in report.kernels if kernel.variant == "fused")
    return fused, sum(kernel.launches for kernel in report.kernels) - fused


def launches_of(function, device, *arguments):
    """Of the forward pass."""
    inputs = tree_map_only(torch.Tensor, lambda x: moved(x, device), arguments)
    return launches(lambda: function(*inputs))


def assert_accurate(function, device, *arguments):
    """Outputs and gradients, against float64 on the CPU."""

    def results(inputs):
        outputs = function(*inputs)
        return [x for x in tree_leaves((outputs, gradients_of(outputs, inputs))) if x is not None]

    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in arguments]
    ours = results([moved(x, device) for x in arguments])
    for one, theirs in zip(ours, results(exact), strict=True):
        allowed = TOLERANCE[arguments[0].dtype] * max(theirs.abs().max().item(), 1)
        torch.testing.assert_close(one.cpu().double(), theirs, rtol=0, atol=allowed)


# The last has a kernel whose results nothing reads.
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(k, marks=slow) for k in range(2, 60)), 101])
def test_random_graphs(seed, device):
    graph = RandomGraph(seed, length=10 if seed < 2 else 20)
    inputs = [x.requires_grad_() for x in graph.inputs]
    function = compiled(graph.__call__, dynamic=False)
    assert_accurate(function, device, *inputs)
    there = [moved(x, device) for x in inputs]
    both = [(y := run(*there), gradients_of(y, there)) for run in (function, graph)]
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)
    assert launches(lambda: function(*there))[0] > 0


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        *(pytest.param(t, marks=slow) for t in (torch.float16, torch.float32, torch.float64)),
    ],
    ids=str,
)
@pytest.mark.quick
def test_a_chain_is_one_kernel_with_the_bits_of_its_operators(dtype, device):
    def chain(x, y, counts):
        z = F.gelu(x * 1.7 + y, approximate="tanh").square() / (counts + 4)
        return (
            z.masked_fill(counts > 1, -2.5),
            (z > 0.3) ^ (counts != 0),
            counts.to(torch.int8) * 100,
        )

    inputs = [
        x.detach().to(device)
        for x in (
            values(7, 24, dtype=dtype),
            values(24, dtype=dtype),
            values(7, 24, dtype=torch.int32),
        )
    ]
    function = compiled(chain)
    torch.testing.assert_close(function(*inputs), chain(*inputs), rtol=0, atol=0)
    assert launches(lambda: function(*inputs)) == (1, 0)


def _example_for(argument, tensors):
    if str(argument.type) == "Tensor":
        return next(tensors)
    return (
        argument.default_value
        if argument.has_default_value()
        else {"number": 0.4, "bool": False}[str(argument.type)]
    )


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=slow)], ids=str)
def test_each_function_is_its_operators(dtype, device):
    names = [
        *operators.OF_ANY_TYPE,
        *operators.FLOATING,
        *operators.DIVIDING,
        *operators.PREDICATES,
    ]
    packets = [getattr(torch.ops.aten, name) for name in names if "bitwise" not in name]
    calls = [p.Tensor if "Tensor" in p.overloads() else p.default for p in packets]

    def run(*given):
        results = []
        for call in calls:
            tensors = iter(given)
            positional = [each for each in call._schema.arguments if not each.kwarg_only]
            results.append(call(*(_example_for(each, tensors) for each in positional)))
        return results

    inputs = [(torch.rand(40) * 3 - 1.5).to(device, dtype) for _ in range(3)]
    graph = make_fx(run, tracing_mode="fake")(*inputs)
    program = build(graph)
    torch.testing.assert_close(
        list(program(list(inputs))), run(*inputs), rtol=0, atol=0, equal_nan=True
    )
    assert launches(lambda: program(list(inputs)))[1] == 0


def rms_norm(x, weight):
    wide = x.float() if x.dtype == torch.bfloat16 else x
    return weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()).to(x.dtype)


# Lines that are short, of odd lengths, a warp's, a group's, and so long that they are split.
@pytest.mark.parametrize(
    "shape",
    [
        (9, 131),
        (2, 70_000),
        *(pytest.param(s, marks=slow) for s in [(70, 5), (37, 24), (5, 1000), (3, 70_001)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("turned", [False, True], ids=["along", "across"])
def test_lines(turned, shape, device):
    rows, length = (
        (min(shape[0], 9), min(shape[1], 9000 + shape[1] % 2)) if is_emulated(device) else shape
    )
    x = values(length, 4 * rows).T if turned else values(rows, length)
    function = compiled(lambda x: (x.log_softmax(1), x.abs().sum(1), x.var(1)), dynamic=False)
    assert_accurate(function, device, x.detach())
    fused, others = launches_of(function, device, x.detach())
    assert (fused, others) == (1 if length < 200 else fused, 0)
    assert fused in (1, 3)  # Split lines take a launch for each pass.


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)], ids=str
)
@pytest.mark.parametrize("kind", ["layer", pytest.param("rms", marks=slow)])
def test_a_residual_sum_and_its_normalisation_are_one_kernel(kind, dtype, device):
    def block(x, change, weight):
        x = x + change
        return x, F.layer_norm(x, [48], weight) if kind == "layer" else rms_norm(x, weight)

    inputs = values(2, 5, 48, dtype=dtype), values(2, 5, 48, dtype=dtype), values(48, dtype=dtype)
    function = compiled(block)
    assert_accurate(function, device, *inputs)
    assert launches_of(function, device, *inputs) == (1, 0)


def test_a_rotary_embedding_is_one_kernel_each_way(device):
    def rotate(x, cosines, sines):
        heads = x.view(2, 5, 3, 16).transpose(1, 2)
        return heads * cosines + torch.cat([-heads[..., 8:], heads[..., :8]], -1) * sines

    inputs = values(10, 48), torch.randn(5, 16), torch.randn(5, 16)
    function = compiled(rotate)
    assert_matches(function, device, *inputs)
    there = [moved(x, device) for x in inputs]
    assert launches(lambda: function(*there)) == (1, 0)
    result = function(*there)
    gradient = torch.ones(result.shape, device=device)
    assert launches(lambda: torch.autograd.grad(result, there[0], gradient)) == (1, 0)


@pytest.mark.parametrize(
    "reduction", ["mean", *(pytest.param(r, marks=slow) for r in ("sum", "none"))]
)
def test_cross_entropy_stores_no_row_and_refuses_a_bad_target(reduction, device):
    function = compiled(lambda x, y: F.cross_entropy(x, y, reduction=reduction))
    logits, targets = values(6, 4000), torch.tensor([3, 0, -100, 3999, 7, 7])
    assert_matches(function, device, logits, targets)
    x, y = moved(logits, device), targets.to(device)
    before = torch.smalt.memory_allocated(device)
    torch.smalt.reset_peak_memory_stats(device)
    function(x, y)
    assert torch.smalt.max_memory_allocated(device) - before < x.nbytes / 2
    with pytest.raises(IndexError, match="out of"):
        function(x, y + 1).cpu()


def test_draws_are_those_of_the_eager_operators(device):
    def noisy(x):
        return F.dropout(x.tanh(), 0.3).sum(0) + torch.rand(x.size(1), device=x.device), F.dropout(
            x[:, 1:], 0.5
        )

    x = values(6, 36).detach().to(device).requires_grad_()
    results = []
    for function in compiled(noisy), noisy:
        torch.manual_seed(1)
        outputs = [function(x), function(x)]
        results.append((outputs, gradients_of(outputs, x), torch.smalt.get_rng_state(device)))
    torch.testing.assert_close(*results)
    assert not torch.equal(results[0][0][0][1], results[0][0][1][1])


@pytest.mark.quick
def test_new_sizes_compile_nothing(device):
    function = compiled(
        lambda x, y: (x.flatten(0, 1) * 2).view_as(x).softmax(-1)[:, 1:] + y, dynamic=True
    )

    def check(rows, columns):
        assert_matches(function, device, torch.randn(rows, 5, columns), torch.randn(columns))

    check(3, 44)
    before = smalt._core.compile_stats().compilations
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, columns in (7, 48), (2, 100), (9, 36):
            check(rows, columns)
    assert smalt._core.compile_stats().compilations == before


@pytest.mark.parametrize("foreach", [True, pytest.param(False, marks=slow)])
def test_an_optimizer_updates_each_parameter_in_place_with_one_kernel(foreach, device):
    def train(place, prepare):
        torch.manual_seed(0)
        parameters = [torch.randn(shape).to(place).requires_grad_() for shape in [(5, 8), (16,)]]
        optimizer = torch.optim.AdamW(parameters, 0.1, foreach=foreach)
        step = prepare(optimizer.step)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn(parameter.shape).to(place)
            counts = launches(step)
        return [parameter.detach().cpu() for parameter in parameters], counts

    ours, counts = train(device, torch.compile)
    torch.testing.assert_close(ours, train("cpu", lambda step: step)[0])
    assert counts == (2, 0)


def test_changed_inputs_are_read_as_they_were(device):
    def change(a, b, square, cache, places):
        old = a.clone()
        a.copy_(b * 2)
        b.copy_(old + 1)
        square.copy_(square.T + 1)
        cache.index_copy_(0, places, a[:2, None].expand(2, 3))
        return old * a, cache.sum(1)

    inputs = (
        torch.randn(8),
        torch.randn(8),
        torch.randn(9, 9),
        torch.randn(6, 3),
        torch.tensor([4, 1]),
    )
    assert_matches(compiled(change), device, *inputs)


def test_a_log_sigmoid_fuses_each_way(device):
    function, x = compiled(lambda x: F.logsigmoid(x * 30) * x), values(5, 8)
    assert_accurate(function, device, x)
    x = moved(x, device)
    gradient = torch.ones_like(x)
    assert launches(lambda: torch.autograd.grad(function(x), x, gradient)) == (2, 0)


def test_a_dynamic_size_of_one_is_broadcast(device):
    assert_matches(compiled(lambda x: x + x[::5], dynamic=True), device, torch.randn(4, 8))


def test_numbers_take_the_type_of_their_tensor(device):
    def fill(x):
        kinds = [(2.7, torch.int32), (0.5, torch.bool), (-3, torch.bool), (0.1, torch.float16)]
        return [torch.full_like(x, value, dtype=dtype) for value, dtype in kinds]

    assert_matches(compiled(lambda x: [x + each for each in fill(x)]), device, torch.randn(8))


def test_what_cannot_be_fused_runs_eagerly(device):
    def mixed(x, y):
        picked = (x.cumsum(0) + 1)[x > 0]
        return (picked * 2).sum() + (x @ y).sort(1).values + torch.fft.rfft(y).abs().sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_matches(compiled(mixed), device, torch.randn(5, 4), torch.randn(4, 6))


def test_an_operator_may_lay_out_its_result_as_it_likes_but_not_shape_it(device):
    @torch.library.custom_op("smalt_tests::turned", mutates_args=())
    def turned(x: torch.Tensor, lost: int) -> torch.Tensor:
        return x[:, lost:].T.contiguous().T

    turned.register_fake(lambda x, lost: torch.empty_like(x))
    function = compiled(lambda x, lost: turned(x, lost) + 1, dynamic=False)
    assert_matches(lambda x: function(x, 0), device, torch.randn(3, 8))
    with pytest.raises(RuntimeError, match=r"shape \(3, 7\).*fake implementation"):
        function(torch.randn(3, 8).to(device), 1)


def test_the_source_can_be_printed_and_holds_nothing_of_the_users(device, capfd):
    def secret(x):
        hidden_name = x.sinh() * 1234.5
        return hidden_name.amin(0)

    with smalt.settings.override(print_compiled=True):
        assert_matches(compiled(secret), device, torch.randn(3, 8))
    printed = capfd.readouterr().err
    kernel = printed[printed.index("// Fused") :]
    assert "def program(inputs)" in printed
    assert "Sinh::at<float>" in kernel
    assert "1234" not in kernel
    assert not any(name in printed for name in ("secret", "hidden_name"))


def test_a_failed_compile_names_the_node(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    cpu = next(
        k
        for k in range(torch.smalt.device_count())
        if torch.smalt.get_device_properties(k).name == "cpu"
    )
    with pytest.raises(RuntimeError, match=r"(?s)kernel of acosh.*does not compile"):
        compiled(lambda x: x.lgamma().acosh())(torch.rand(3).to(f"smalt:{cpu}"))
