"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, with one call into C++ for each layer and direction.

Left alone, PyTorch would make three operators and as many nodes for autograd of each step. It still
does for an LSTM with a projection, and for tensors that a transform or a tracer stands in for.
"""

import enum
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

_LAYER = (
    "int cell, int[] batch_sizes, bool reverse, Tensor weight, Tensor(a!) hidden, "
    "Tensor(b!) memory, Tensor(c!) gates, Tensor(d!) kept_hidden, Tensor(e!) kept_memory"
)
_SCHEMAS = (
    f"recur_({_LAYER}, Tensor(f!) output, Tensor from_input, Tensor? bias) -> ()",
    f"recur_backward_({_LAYER}, Tensor(f!) of_from_input, Tensor(g!) of_from_hidden, "
    "Tensor of_output) -> ()",
)
_own = torch.library.Library("smalt_device", "FRAGMENT")
_aten = torch.library.Library("aten", "IMPL")


class _Cell(enum.IntEnum):
    """In the order of the kernels' Cell, under the names of PyTorch's operators."""

    rnn_tanh = 0
    rnn_relu = 1
    gru = 2
    lstm = 3


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


class _Layer(torch.autograd.Function):
    """The steps of packed sequences, given their inputs' products. An LSTM's memory adds up over
    all of them, so it has at least 32 bits; for other cells it is empty.
    """

    @staticmethod
    def forward(ctx: Any, plan: tuple[_Cell, list[int], bool], *tensors: Tensor) -> Any:
        from_input, weight, bias, first_hidden, first_memory = tensors
        cell, rows, units = plan[0], len(from_input), weight.size(1)
        hidden = _copy(first_hidden, weight.dtype)
        memory = _copy(first_memory, torch.promote_types(weight.dtype, torch.float32))
        kept_rows = rows if ctx.needs_input_grad.count(True) else 0
        kept = (
            weight.new_empty(kept_rows, units * (4 if cell >= _Cell.gru else 1)),
            weight.new_empty(kept_rows, units),
            memory.new_empty(kept_rows, units if cell == _Cell.lstm else 0),
        )
        output = weight.new_empty(rows, units)
        torch.ops.smalt_device.recur_(
            *plan, weight, hidden, memory, *kept, output, from_input, bias
        )
        ctx.plan = plan
        ctx.save_for_backward(*tensors, *kept)
        return output, hidden, memory.to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor) -> Any:
        *tensors, gates, kept_hidden, kept_memory = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        if torch.is_grad_enabled() or not _are_plain(of_results):
            return None, *_differentiate_by_steps(ctx.plan, tensors, wanted, of_results)
        from_input, weight = tensors[:2]
        of_hidden = _copy(of_results[1], weight.dtype)
        of_memory = _copy(of_results[2], kept_memory.dtype)
        of_input = weight.new_empty(from_input.shape)
        of_product = torch.empty_like(of_input) if ctx.plan[0] == _Cell.gru else of_input
        kept = gates, kept_hidden, kept_memory
        torch.ops.smalt_device.recur_backward_(
            *ctx.plan, weight, of_hidden, of_memory, *kept, of_input, of_product, of_results[0]
        )
        of_weight = of_product.T @ kept_hidden if wanted[1] else None
        of_bias = of_product.sum(0) if wanted[2] else None
        return None, of_input, of_weight, of_bias, of_hidden, of_memory


def _differentiate_by_steps(
    plan: tuple[_Cell, list[int], bool],
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
    of_results: Sequence[Tensor],
) -> list[Tensor | None]:
    """The same gradients from PyTorch's own operators, which can be differentiated again."""
    cell, batch_sizes, reverse = plan
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that one input's gradient does not include what passes through another.
        inputs: list[Any] = [None if each is None else each.view_as(each) for each in tensors]
        from_input, weight, bias, hidden, memory = inputs
        outputs = []
        for block in from_input.split(batch_sizes)[:: -1 if reverse else 1]:
            count = len(block)
            product = F.linear(hidden[:count], weight, bias)
            if cell == _Cell.lstm:
                new, held, _ = torch.ops.aten._thnn_fused_lstm_cell(block, product, memory[:count])
                memory = torch.cat([held, memory[count:]])
            elif cell == _Cell.gru:
                new, _ = torch.ops.aten._thnn_fused_gru_cell(block, product, hidden[:count])
            else:
                new = (torch.tanh if cell == _Cell.rnn_tanh else torch.relu)(block + product)
            hidden = torch.cat([new, hidden[count:]])
            outputs.append(new)
        results = [torch.cat(outputs[:: -1 if reverse else 1]), hidden, memory]
    used = 3 if cell == _Cell.lstm else 2
    leaves = [
        each for each, wants in zip(inputs, wanted, strict=True) if wants and each is not None
    ]
    found = iter(
        torch.autograd.grad(results[:used], leaves, of_results[:used], create_graph=differentiable)
    )
    return [next(found) if wants else None for wants in wanted]


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    return (
        not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and all(
            type(each) in (Tensor, torch.nn.Parameter)
            and not torch._C._functorch.is_legacy_batchedtensor(each)
            for each in tensors
        )
    )


def _run_layers(
    cell: _Cell,
    x: Tensor,
    batch_sizes: list[int],
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    dropout: float,
    directions: int,
) -> tuple[Tensor, ...]:
    """From packed rows to packed rows, and the last states."""
    count = len(states[0])
    each = len(parameters) // count
    last = []
    for first in range(0, count, directions):
        x = F.dropout(x, dropout, training=first > 0 and dropout > 0)
        outputs = []
        for at in range(first, first + directions):
            input_weight, weight, *biases = parameters[at * each : (at + 1) * each]
            input_bias, bias = biases or (None, None)
            output, *ends = _Layer.apply(
                (cell, batch_sizes, at > first),
                F.linear(x, input_weight, input_bias),
                weight,
                bias,
                states[0][at],
                states[1][at] if cell == _Cell.lstm else x.new_empty(0),
            )
            outputs.append(output)
            last.append(ends[: len(states)])
        x = torch.cat(outputs, 1) if directions > 1 else outputs[0]
    return x, *map(torch.stack, zip(*last, strict=True))


def _run(cell: _Cell, operator: Any, packed: bool, x: Tensor, *arguments: Any) -> Any:
    hx, parameters, has_biases, layers, dropout, train, bidirectional, *rest = arguments[packed:]
    states = list(hx) if cell == _Cell.lstm else [hx]
    tensors = [x, *states, *parameters]
    if torch.is_autocast_enabled("smalt") and x.dtype != torch.float64:
        tensors = [each.to(torch.get_autocast_dtype("smalt")) for each in tensors]
    count = layers * (1 + bidirectional)
    if not (
        _are_plain(tensors)
        and all(each.dtype == tensors[0].dtype for each in tensors)
        and x.dim() == (2 if packed else 3)
        and x.numel() > 0
        and all(state.dim() == 3 and len(state) == count for state in states)
        and len(parameters) == count * (4 if has_biases else 2)
    ):  # PyTorch has the steps, or the error, for the rest.
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, x, *arguments)
    x, states, parameters = tensors[0], tensors[1 : 1 + len(states)], tensors[1 + len(states) :]
    settings = states, parameters, dropout if train else 0.0, 1 + bidirectional
    if packed:
        return _run_layers(cell, x, arguments[0].tolist(), *settings)
    (batch_first,) = rest
    x = x.transpose(0, 1) if batch_first else x
    rows, *last = _run_layers(cell, x.flatten(0, 1), [x.size(1)] * len(x), *settings)
    output = rows.unflatten(0, x.shape[:2])
    return output.transpose(0, 1) if batch_first else output, *last


def register() -> None:
    # Dynamo leaves these layers to eager mode, but would then trace their kernel. Importing it for
    # torch.compiler.disable would take seconds.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in _run, _Layer.backward:
        frames.set_code_exec_strategy(function.__code__, skip)
    for schema in _SCHEMAS:
        _own.define(schema)
    for cell in _Cell:
        packet = getattr(torch.ops.aten, cell.name)
        for operator in (packet.input, packet.data):
            kernel = partial(_run, cell, operator, operator is packet.data)
            for key in ("AutogradPrivateUse1", "PrivateUse1"):
                _aten.impl(operator, kernel, key)
