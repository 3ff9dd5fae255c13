"""`tinycudann.modules._C`: that library's native layer, where the caller keeps the parameters."""

import json
import os
from typing import Any, ClassVar

import torch
from torch import Tensor

import smalt
from smalt import _core
from smalt._config import MAX_DIMS, Config, config_bytes, whole_number
from smalt.tcnn._function import DTYPE_NAMES, Direction, Function, function_of
from smalt.tcnn._operators import call
from smalt.tcnn._places import starting_device, xpu_count

__all__ = [
    "Module",
    "Precision",
    "batch_size_granularity",
    "create_encoding",
    "create_network",
    "create_network_with_input_encoding",
    "default_loss_scale",
    "free_temporary_memory",
    "has_networks",
    "preferred_precision",
    "rtc_set_cache_dir",
    "supports_jit_fusion",
]

_PADDING = 16
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # In the order of Precision's values.


class Precision:
    """Not an Enum, since tinycudann's pickles make a blank one and then give it its value."""

    Fp32: ClassVar["Precision"]
    Fp16: ClassVar["Precision"]
    Bf16: ClassVar["Precision"]

    def __init__(self, value: int) -> None:
        self.value = value

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Precision":
        return cls(_DTYPES.index(dtype))

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.value]

    @property
    def name(self) -> str:
        return ("Fp32", "Fp16", "Bf16")[self.value]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Precision) and other.value == self.value

    def __hash__(self) -> int:
        return self.value

    def __repr__(self) -> str:
        return f"Precision.{self.name}"

    def __reduce__(self) -> tuple[type["Precision"], tuple[int]]:
        return Precision, (self.value,)

    def __setstate__(self, value: int) -> None:
        self.value = value


Precision.Fp32, Precision.Fp16, Precision.Bf16 = map(Precision.of, _DTYPES)


class Module:
    """A `native_tcnn_module`. It calls outside autograd, and pads a network's outputs to 16.

    Attributes:
        spec: What `Function` takes, without that padding.
        padded_spec: The same with it.
        is_auto: Whether no precision was asked for.
        dtype: Of the outputs, and what callers should give the parameters in.
        indexing_is_ambiguous: Whether a grid's rule matters, and was left to the default.
        max_level: As `Function` has it.
    """

    max_level: Tensor | None = None

    def __init__(
        self, spec: str, indexing_is_ambiguous: bool, device: torch.device | None = None
    ) -> None:
        self.spec, self.indexing_is_ambiguous, self._device = spec, indexing_is_ambiguous, device
        parts = json.loads(spec)
        if parts["outputs"] is not None:
            parts["outputs"] += -parts["outputs"] % _PADDING
        self.padded_spec = json.dumps(parts)
        self.is_auto = parts["precision"] == "auto"
        self.dtype = torch.float32 if self.is_auto else getattr(torch, parts["precision"])
        self.jit_fusion = False

    @property
    def function(self) -> Function:
        return function_of(self.padded_spec).up_to(self.max_level)

    def fwd(self, x: Tensor, params: Tensor) -> tuple[None, Tensor]:
        """A context, which holds nothing, and the outputs."""
        check_devices(x, params)
        return None, call(x.detach(), params.detach(), self.padded_spec, self.dtype, self.max_level)

    def bwd(self, ctx: None, x: Tensor, params: Tensor, y: Tensor, upstream: Tensor) -> Direction:
        """The gradients for whichever of x and params require one."""
        return self._gradients(x, params, upstream, [])

    def bwd_bwd_input(
        self, ctx: None, x: Tensor, params: Tensor, cotangent: Tensor, upstream: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Given a cotangent of x's gradient, the gradients for upstream, params and x."""
        check_devices(x, cotangent)
        directions: list[Direction] = [(cotangent, None)]
        dx, dparams = self._gradients(x, params, upstream, directions)
        if not upstream.requires_grad:
            return None, dparams, dx
        return self.function.forward(x, params.float(), directions, upstream.dtype), dparams, dx

    def initial_params(self, seed: int) -> Tensor:
        values = torch.from_numpy(self.function.native().initial_params(seed))
        return values.to(self._device or starting_device())

    def n_params(self) -> int:
        return self.function.native().n_params

    def n_input_dims(self) -> int:
        return self.function.inputs

    def n_output_dims(self) -> int:
        return self.function.outputs

    def param_precision(self) -> Precision:
        return Precision.of(self.dtype)

    output_precision = param_precision

    def hyperparams(self) -> dict[str, Any]:
        return dict(json.loads(self.function.native().hyperparams))

    def name(self) -> str:
        return str(self.hyperparams()["otype"])

    def _gradients(
        self, x: Tensor, params: Tensor, upstream: Tensor, directions: list[Direction]
    ) -> Direction:
        check_devices(x, params, upstream)
        wanted = x.requires_grad, params.requires_grad
        dx, dparams = self.function.backward(x, params.float(), upstream, directions, wanted)
        return dx, None if dparams is None else dparams.to(params.dtype)


def create_network(n_input_dims: int, n_output_dims: int, network: Config) -> Module:
    return create(n_input_dims, n_output_dims=n_output_dims, network_config=network)


def create_encoding(n_input_dims: int, encoding: Config, precision: Precision) -> Module:
    return create(n_input_dims, precision.dtype, encoding_config=encoding)


def create_network_with_input_encoding(
    n_input_dims: int, n_output_dims: int, encoding: Config, network: Config
) -> Module:
    return create(
        n_input_dims, n_output_dims=n_output_dims, encoding_config=encoding, network_config=network
    )


def create(n_input_dims: int, dtype: torch.dtype | None = None, **parts: Any) -> Module:
    """Resolves the configs once, so that neither they nor the environment matter later.

    `parts` are `encoding_config`, or `network_config` with `n_output_dims`, or all three.
    """
    inputs, outputs = whole_number(n_input_dims, "n_input_dims", 1, MAX_DIMS), None
    if "network_config" in parts:
        outputs = whole_number(parts["n_output_dims"], "n_output_dims", 1, MAX_DIMS)
    encoding, network = (
        config_bytes(parts[name], name).decode() if name in parts else None
        for name in ("encoding_config", "network_config")
    )
    try:
        native = _core.Module(
            _core.find_device("cpu"), inputs, outputs, encoding, network, "float32"
        )
    except ValueError as error:
        raise _ConfigError(str(error)) from None
    if dtype is None and smalt.settings.tcnn_float16:
        dtype = torch.float16
    resolved = json.loads(native.hyperparams)
    spec = {
        "inputs": inputs,
        "outputs": outputs,
        "encoding": resolved["encoding"] if outputs else resolved,
        "network": resolved["network"] if outputs else None,
        "precision": "auto" if dtype is None else DTYPE_NAMES[dtype],
    }
    return Module(json.dumps(spec), native.grid_indexing_is_ambiguous)


def preferred_precision() -> Precision:
    return Precision.Fp16 if smalt.settings.tcnn_float16 else Precision.Fp32


def default_loss_scale(precision: Precision) -> float:
    return 128.0 if precision == Precision.Fp16 else 1.0


def batch_size_granularity() -> int:
    """tinycudann's. Smalt takes any number of rows."""
    return 256


def has_networks() -> bool:
    return True


def free_temporary_memory() -> None:
    """Returns cached scratch memory, PyTorch's included, to the system."""
    smalt.empty_cache()
    torch.cuda.empty_cache()
    if xpu_count():
        torch.xpu.empty_cache()


def supports_jit_fusion() -> bool:
    """Whether there is a CUDA device, where Smalt always compiles its kernels for the model."""
    return torch.cuda.is_available()


def rtc_set_cache_dir(dir: str | os.PathLike[str]) -> None:
    """Sets `smalt.settings.cache_dir`, where compiled kernels are kept."""
    smalt.settings.cache_dir = dir


def check_devices(x: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.device != x.device:
            raise RuntimeError(f"the tensors are on {x.device} and {other.device}; use one device")


class _ConfigError(ValueError, RuntimeError):
    """tinycudann's callers catch the second, and Smalt's the first."""
