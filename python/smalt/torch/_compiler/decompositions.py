"""The operators that AOTAutograd writes out in simpler ones, so that their parts fuse.

An operator whose eager kernel is better than its parts stays whole: a batch normalisation in
training takes both moments of its few long lines in one pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from smalt.torch._compiler.builder import compute_type

_aten = torch.ops.aten
_Function = Callable[..., Any]
_NONE, _MEAN = 0, 1  # Of a loss's `reduction`.
_LOG_SIGMOID = -1, 40  # The beta and the threshold that make it of softplus.

_PYTORCHS_OWN = """
    _fused_rms_norm_backward _log_softmax _log_softmax_backward_data _safe_softmax _softmax
    _softmax_backward_data binary_cross_entropy_with_logits logsumexp mse_loss mse_loss_backward
    native_layer_norm native_layer_norm_backward stack
"""
_FOR_EACH = """
    abs add addcdiv addcmul clamp_max clamp_min copy div lerp maximum minimum mul neg pow
    reciprocal rsqrt sign sqrt sub
"""

DECOMPOSITIONS: dict[Any, _Function] = {}


def _decomposes(*operators: Any) -> Callable[[_Function], _Function]:
    """Complex tensors, and other devices', keep their operators: their parts would not fuse."""

    def add(function: _Function) -> _Function:
        def decompose(*arguments: Any, **keywords: Any) -> Any:
            tensors = [
                a for a in torch.utils._pytree.tree_leaves(arguments) if isinstance(a, Tensor)
            ]
            if all(each.device.type != "smalt" for each in tensors) or any(
                map(Tensor.is_complex, tensors)
            ):
                return NotImplemented
            return function(*arguments, **keywords)

        DECOMPOSITIONS.update(dict.fromkeys(operators, decompose))
        return function

    return add


@_decomposes(_aten.detach.default)
def _detach(x: Tensor) -> Any:
    """Autograd detaches a result that it saves. Only an alias of it could be computed again."""
    return _aten.alias(x)


@_decomposes(_aten.var_mean.correction)
def _variance_and_mean(
    x: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Any:
    """Two passes, of which the second finds its line in cache."""
    if x.numel() == 0:
        return NotImplemented
    dims = list(dim or range(x.dim()))
    wide = x.to(compute_type(x.dtype))
    mean = wide.mean(dims, keepdim=True)
    squares = ((wide - mean) * (wide - mean)).sum(dims, keepdim=keepdim)
    freedom = torch.sym_max(
        x.numel() // mean.numel() - (1 if correction is None else correction), 0
    )
    return (squares / freedom).to(x.dtype), mean.view(squares.shape).to(x.dtype)


@_decomposes(_aten.var.correction)
def _variance(*arguments: Any, **keywords: Any) -> Any:
    both = _variance_and_mean(*arguments, **keywords)
    return both if both is NotImplemented else both[0]


@_decomposes(_aten.std.correction)
def _deviation(x: Tensor, *arguments: Any, **keywords: Any) -> Any:
    variance = _variance(x.to(compute_type(x.dtype)), *arguments, **keywords)
    return variance if variance is NotImplemented else variance.sqrt().to(x.dtype)


@_decomposes(_aten._native_batch_norm_legit_no_training.default)
def _batch_norm_with_fixed_statistics(*arguments: Any) -> Any:
    """PyTorch's own rule for this stops at the general operator, which may write its inputs."""
    general = _aten._native_batch_norm_legit.default
    *tensors, momentum, epsilon = arguments
    return get_decompositions([general])[general](*tensors, False, momentum, epsilon)


@_decomposes(_aten.log_sigmoid_forward.default)
def _log_sigmoid(x: Tensor) -> Any:
    """As the eager operator, whose empty buffer is not what tracing would foretell."""
    return _aten.softplus(x, *_LOG_SIGMOID), x.new_empty(0)


@_decomposes(_aten.log_sigmoid_backward.default)
def _log_sigmoid_gradient(gradient: Tensor, x: Tensor, _buffer: Tensor) -> Any:
    return _aten.softplus_backward(gradient, x, *_LOG_SIGMOID)


def _is_target(x: Tensor, target: Tensor) -> Tensor:
    return torch.arange(x.size(1), device=x.device) == target.unsqueeze(1)


@_decomposes(_aten.nll_loss_forward.default)
def _negative_log_likelihood(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Any:
    """A sum picks each target's term. It joins the softmax's kernel, which then stores no row."""
    if x.dim() != 2 or weight is not None or target.dtype != torch.int64:
        return NotImplemented
    counts = target != ignored
    # The lookup refuses a bad target. An assertion would be dropped, since no result needs it.
    classes = torch.arange(x.size(1), device=x.device)
    target = classes.index_select(0, target.masked_fill(~counts, 0))
    picked = x.to(compute_type(x.dtype)).masked_fill(~_is_target(x, target), 0).sum(1)
    losses = (-picked).masked_fill(~counts, 0)
    if reduction == _NONE:
        return losses.to(x.dtype), x.new_zeros(())
    count = counts.sum().to(losses.dtype)
    return (losses.sum() / count if reduction == _MEAN else losses.sum()).to(x.dtype), count.to(
        x.dtype
    )


@_decomposes(_aten.nll_loss_backward.default)
def _negative_log_likelihood_gradient(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    count: Tensor,
) -> Any:
    if x.dim() != 2 or weight is not None or target.dtype != torch.int64:
        return NotImplemented
    share = (
        gradient.unsqueeze(1)
        if reduction == _NONE
        else gradient / count
        if reduction == _MEAN
        else gradient
    )
    return torch.where(_is_target(x, target.masked_fill(target == ignored, -1)), -share, 0)


def _for_each(name: str) -> _Function:
    """An optimizer's operators on lists. Each parameter's whole update then becomes one kernel."""

    def one(*arguments: Any, **keywords: Any) -> Any:
        if name in ("maximum", "minimum"):
            return (torch.clamp_min if name == "maximum" else torch.clamp_max)(*arguments)
        if name not in ("addcdiv", "addcmul"):
            return (_aten.copy if name == "copy" else getattr(torch, name))(*arguments, **keywords)
        x, a, b, factor = (*arguments, keywords.get("value", 1))[:4]
        if not isinstance(factor, Tensor):
            return getattr(torch, name)(x, a, b, value=factor)
        return x + (factor * a / b if name == "addcdiv" else factor * a * b)

    def each(*arguments: Any, **keywords: Any) -> Any:
        count = next(len(argument) for argument in arguments if isinstance(argument, list | tuple))
        # A vector on the host has a number for each.
        lists = [
            isinstance(a, list | tuple)
            or (isinstance(a, Tensor) and a.dim() == 1 and a.device.type == "cpu")
            for a in arguments
        ]
        return [
            one(
                *(a[k] if is_list else a for a, is_list in zip(arguments, lists, strict=True)),
                **keywords,
            )
            for k in range(count)
        ]

    return each


def _add_those_of_pytorch() -> None:
    packets = [getattr(_aten, name) for name in _PYTORCHS_OWN.split()]
    for operator, function in get_decompositions(packets).items():
        _decomposes(operator)(function)
    for name in _FOR_EACH.split():
        packet = getattr(_aten, f"_foreach_{name}")
        overloads = (getattr(packet, overload) for overload in packet.overloads())
        _decomposes(*(each for each in overloads if not each._schema.is_mutable))(_for_each(name))


_add_those_of_pytorch()
