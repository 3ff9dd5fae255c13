"""ATen's operators as values, with the functions and the roundings of the eager operators.

Each rule returns the view of its result, or None for a case that it leaves to the eager operator.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from smalt.torch._compiler.builder import Builder, compute_type
from smalt.torch._compiler.sizes import Size, Sizes, canonical, exact_quotient, product
from smalt.torch._compiler.values import Number, View

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}  # By the operator's name, with its overload's unless that is plain.

_MOST_PIECES = 4  # A fused `cat` computes every piece for each element.

# The operator's arguments are the function's, in order.
OF_ANY_TYPE = {
    "abs": "Abs", "add": "Add", "addcmul": "AddProduct", "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor", "maximum": "Maximum",
    "minimum": "Minimum", "mul": "Multiply", "neg": "Negate", "relu": "Relu", "sgn": "Sign",
    "sign": "Sign", "sub": "Subtract",
}  # fmt: skip
FLOATING = {
    "acos": "Acos", "acosh": "Acosh", "addcdiv": "AddQuotient", "asin": "Asin", "asinh": "Asinh",
    "atan": "Atan", "atan2": "Atan2", "atanh": "Atanh", "ceil": "Ceil", "copysign": "CopySign",
    "cos": "Cos", "cosh": "Cosh", "div": "Divide", "elu": "Elu", "elu_backward": "EluGradient",
    "erf": "Erf", "erfc": "Erfc", "erfinv": "InverseErf", "exp": "Exp", "exp2": "Exp2",
    "expm1": "Expm1", "floor": "Floor", "fmax": "MaximumNumber", "fmin": "MinimumNumber",
    "frac": "Fraction", "hardsigmoid": "HardSigmoid", "hardsigmoid_backward": "HardSigmoidGradient",
    "hardswish": "HardSwish", "hardswish_backward": "HardSwishGradient", "hardtanh": "Clamp",
    "hardtanh_backward": "ClampGradient", "hypot": "Hypot", "leaky_relu": "LeakyRelu",
    "leaky_relu_backward": "LeakyReluGradient", "lerp": "Lerp", "lgamma": "LogGamma", "log": "Log",
    "log10": "Log10", "log1p": "Log1p", "log2": "Log2", "logaddexp": "LogAddExp", "mish": "Mish",
    "mish_backward": "MishGradient", "reciprocal": "Reciprocal", "round": "Round",
    "rsqrt": "InverseSqrt", "sigmoid": "Sigmoid", "sigmoid_backward": "SigmoidGradient",
    "silu": "Silu", "silu_backward": "SiluGradient", "sin": "Sin", "sinh": "Sinh",
    "softplus": "Softplus", "softplus_backward": "SoftplusGradient", "sqrt": "Sqrt", "tan": "Tan",
    "tanh": "Tanh", "tanh_backward": "TanhGradient", "threshold": "Threshold",
    "threshold_backward": "ThresholdGradient", "trunc": "Truncate", "xlogy": "XLogY",
}  # fmt: skip
DIVIDING = {
    "floor_divide": "FlooredQuotient",
    "fmod": "TruncatedRemainder",
    "remainder": "FlooredRemainder",
}
PREDICATES = {
    "eq": "Equal", "ge": "GreaterEqual", "gt": "Greater", "isnan": "IsNan", "le": "LessEqual",
    "logical_and": "LogicalAnd", "logical_not": "LogicalNot", "logical_or": "LogicalOr",
    "logical_xor": "LogicalXor", "lt": "Less", "ne": "NotEqual",
}  # fmt: skip
_FOLDS = {
    "sum": "sum", "sum.dim_IntList": "sum", "mean": "sum", "mean.dim": "sum", "prod": "product",
    "prod.dim_int": "product", "amax": "maximum", "max": "maximum", "amin": "minimum",
    "min": "minimum", "any": "maximum", "any.dim": "maximum", "any.dims": "maximum",
    "all": "minimum", "all.dim": "minimum", "all.dims": "minimum",
}  # fmt: skip


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return add


@_rule(*OF_ANY_TYPE, *FLOATING)
def _elementwise(make: Builder, **given: Any) -> View | None:
    if make.name in FLOATING and not make.dtype.is_floating_point:
        return None
    given.pop("self_is_result", None)
    return make.apply(FLOATING.get(make.name) or OF_ANY_TYPE[make.name], *given.values())


@_rule(*DIVIDING)
def _dividing(make: Builder, self: Any, other: Any, function: str = "") -> View | None:
    """Only the eager operator reports an integer divided by zero."""
    if not make.dtype.is_floating_point and not (isinstance(other, int) and 0 < abs(other) < 128):
        return None
    return make.apply(function or DIVIDING[make.name], self, other)


@_rule("div.Tensor_mode", "div.Scalar_mode")
def _divide(make: Builder, self: Any, other: Any, rounding_mode: str | None) -> Any:
    functions = {None: "Divide", "floor": "FlooredQuotient", "trunc": "TruncatedQuotient"}
    return _dividing(make, self, other, functions[rounding_mode])


@_rule(*PREDICATES)
def _predicate(make: Builder, **given: Any) -> View:
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    _, common = elementwise_dtypes(*make.examples, type_promotion_kind=kind)
    operands = [make.cast(operand, common) for operand in given.values()]
    return make.value(PREDICATES[make.name], operands, torch.bool)


@_rule("rsub")
def _subtract_from(make: Builder, self: Any, other: Any, alpha: Any) -> View:
    return make.apply("Subtract", other, self, alpha)


@_rule("bitwise_not")
def _invert(make: Builder, self: View) -> View:
    return make.apply("LogicalNot" if make.dtype == torch.bool else "BitwiseNot", self)


@_rule("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow")
def _power(make: Builder, self: Any, exponent: Any) -> View | None:
    is_plain = isinstance(exponent, int | float) and self.dtype == make.dtype
    if is_plain and exponent in (1, 2, 3):
        return make.apply("Product3", *(self if exponent >= n else 1 for n in (1, 2, 3)))
    if is_plain and exponent in (0.5, -0.5):
        return make.apply("Sqrt" if exponent > 0 else "InverseSqrt", self)
    if is_plain and exponent == -1 and make.dtype.is_floating_point:
        return make.apply("Reciprocal", self)
    return make.apply("Power", self, exponent) if make.dtype.is_floating_point else None


@_rule("clamp", "clamp_min", "clamp_max")
def _clamp(make: Builder, self: View, min: Any = None, max: Any = None) -> View | None:
    """PyTorch's versions differ on limits that a narrow integer cannot hold."""
    if not make.dtype.is_floating_point and make.dtype != torch.int64:
        return None
    raised = self if min is None else make.apply("Maximum", self, min)
    return raised if max is None else make.apply("Minimum", raised, max)


@_rule("gelu", "gelu_backward")
def _gelu(make: Builder, approximate: str, **given: View) -> View:
    function = {"none": "Gelu", "tanh": "TanhGelu"}[approximate]
    return make.apply(function + "Gradient" * (len(given) - 1), *given.values())


@_rule("where.self")
def _where(make: Builder, condition: Any, self: Any, other: Any) -> View:
    choices = make.cast(self, make.dtype), make.cast(other, make.dtype)
    return make.value("Where", [make.cast(condition, torch.bool), *choices], make.dtype)


@_rule("masked_fill")
def _masked_fill(make: Builder, self: View, mask: View, value: Any) -> Any:
    return _where(make, mask, value, self)


@_rule("clone", "_to_copy", "lift_fresh_copy")
def _clone(make: Builder, self: Any, **_options: Any) -> View:
    return make.copy(self)


@_rule("copy")
def _copy(make: Builder, src: Any, **_others: Any) -> View:
    return make.copy(src)


@_rule("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(make: Builder, **given: Any) -> View:
    return make.copy(next(given[name] for name in ("fill_value", "value", "s") if name in given))


@_rule("zeros", "zeros_like", "new_zeros", "zero", "ones", "ones_like", "new_ones")
def _constant(make: Builder, **_options: Any) -> View:
    return make.copy(int("ones" in make.name))


@_rule("arange", "arange.start", "arange.start_step")
def _arange(make: Builder, start: Any = 0, step: Any = 1, **_others: Any) -> View | None:
    """Whole numbers only: the eager operator takes fractional steps in float64."""
    if not all(isinstance(example, int | torch.SymInt) for example in make.examples):
        return None
    first, spacing = Number(start, torch.int64), Number(step, torch.int64)
    return make.copy(make.value("Add", [first, make.position(0), spacing], torch.int64))


@_rule(*_FOLDS)
def _reduce(
    make: Builder, self: Any, dim: Any = None, keepdim: bool = False, **_dtype: Any
) -> View | None:
    listed = [dim] if isinstance(dim, int) else dim
    # The eager operators differ on what an empty list means, and on a byte's truth.
    is_logical = make.name.startswith(("any", "all"))
    if not isinstance(self, View) or (is_logical and (listed == [] or make.dtype != torch.bool)):
        return None
    rank = len(self.sizes)
    dims = sorted(d % rank for d in listed or range(rank)) if rank else []
    total = make.reduce(_FOLDS[make.name], self, tuple(dims))
    if not keepdim:
        kept = [d for d in range(rank) if d not in dims]
        total = replace(
            total,
            sizes=tuple(total.sizes[d] for d in kept),
            strides=tuple(total.strides[d] for d in kept),
        )
    if not make.name.startswith("mean"):
        return make.copy(total)
    length = Number(product(self.sizes[d] for d in dims), compute_type(make.dtype))
    return make.value("Divide", [total, length], make.dtype)


def _choose_piece(
    make: Builder, dim: int, length: Size, pieces: dict[Size, View], base: Any = None
) -> View | None:
    """Cuts a dimension into pieces of one length. Those not given by number are the base's."""
    count = exact_quotient(make.sizes[dim], length)
    if count is None:
        return None

    def cut(sizes: Sizes, strides: Sizes) -> tuple[Sizes, Sizes]:
        return (*sizes[:dim], count, length, *sizes[dim + 1 :]), (
            *strides[:dim],
            canonical(strides[dim] * length),
            *strides[dim:],
        )

    cutting = make.with_layout(*cut(make.sizes, make.strides))
    if base is None:
        _, last = pieces.popitem()
        other = last.with_unit(dim)
    else:
        other = (
            View(base.value, *cut(base.sizes, base.strides), base.offset)
            if isinstance(base, View)
            else base
        )
    for number, piece in pieces.items():
        is_own = cutting.value(
            "Equal", [cutting.position(dim), Number(number, torch.int64)], torch.bool
        )
        other = _where(cutting, is_own, piece.with_unit(dim), other)
    return View(other.value, make.sizes, make.strides, 0)


@_rule("cat")
def _concatenate(make: Builder, tensors: list[View], dim: int) -> View | None:
    if len(tensors) == 1:
        return make.copy(tensors[0])
    if len(tensors) > _MOST_PIECES or len({piece.sizes for piece in tensors}) > 1:
        return None
    dim %= len(make.sizes)
    return _choose_piece(make, dim, tensors[0].sizes[dim], dict(enumerate(tensors)))


@_rule("slice_scatter", "slice_backward")
def _place_slice(make: Builder, dim: int, start: Any, step: Any, **given: Any) -> View | None:
    piece = given.get("src") or given["grad_output"]
    dim %= len(make.sizes)
    if not isinstance(start, int | None) or step != 1:
        return None
    if piece.sizes == make.sizes:
        return make.copy(piece)
    first = make.within(dim, start or 0)
    number = None if first is None else exact_quotient(first, piece.sizes[dim])
    if number is None:
        return None
    return _choose_piece(make, dim, piece.sizes[dim], {number: piece}, given.get("self", 0))


@_rule("select_scatter", "select_backward")
def _place_selection(make: Builder, dim: int, index: Any, **given: Any) -> View | None:
    piece = given.get("src") or given["grad_output"]
    dim %= len(make.sizes)
    if (
        not isinstance(piece, View)
        or not isinstance(index, int)
        or (number := make.within(dim, index)) is None
    ):
        return None
    return _choose_piece(make, dim, 1, {number: piece.with_unit(dim)}, given.get("self", 0))


@_rule("rand", "rand_like")
def _uniform(make: Builder, **_options: Any) -> View | None:
    if make.dtype != torch.float32 or not make.is_contiguous:
        return None
    bits = make.value("ShiftRight", [make.draw(), Number(8, torch.int64)], torch.int32)
    return make.apply("Multiply", bits, 2**-24)


@_rule("native_dropout")
def _dropout(make: Builder, input: View, p: Any, train: bool | None) -> list[View] | None:
    if train is False or not isinstance(p, float) or not 0 < p < 1:
        return None
    mask = make.value("Less", [make.draw(), Number(int((1 - p) * 2**32), torch.int64)], torch.bool)
    return [make.apply("Product3", input, mask, 1 / (1 - p)), mask]


@_rule("native_dropout_backward")
def _dropout_gradient(make: Builder, grad_output: View, mask: View, scale: Any) -> View:
    return make.apply("Product3", grad_output, mask, scale)
