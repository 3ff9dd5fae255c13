"""The classes and functions of `tinycudann.modules`."""

import gc
import warnings
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor, fx, nn

from smalt import _core
from smalt._config import MAX_SEED, Config, checked_max_level, whole_number
from smalt._interop import is_reachable
from smalt.tcnn import _C, _indexing
from smalt.tcnn._autograd import gradients
from smalt.tcnn._C import rtc_set_cache_dir, supports_jit_fusion
from smalt.tcnn._derivatives import derivatives
from smalt.tcnn._export import plain_copy
from smalt.tcnn._function import DTYPE_NAMES, function_of, unsupported
from smalt.tcnn._operators import call
from smalt.tcnn._places import moved

__all__ = [
    "Encoding",
    "Module",
    "Network",
    "NetworkWithInputEncoding",
    "free_temporary_memory",
    "rtc_set_cache_dir",
    "supports_jit_fusion",
]

_PICKLE_FORMAT = 3
_MAX_LEVEL = "max_level"  # A key of state dicts, while there is one.
_RECORD = "_extra_state"  # PyTorch's key for what `get_extra_state` gives.
_HAS_AUTOCAST_BY_NAME = hasattr(torch, "get_autocast_dtype")  # It came with PyTorch 2.4.

_Value = TypeVar("_Value")


class _Derived(Generic[_Value]):
    """A property that gives way to a subclass's attribute of the same name."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute

    def __get__(self, module: object, owner: type | None = None) -> _Value:
        return self if module is None else self._compute(module)  # type: ignore[return-value]


class Module(nn.Module):
    """What the three modules share. As in tinycudann, a subclass sets its configs first.

    Attributes:
        params: Every parameter, flat and float32, in tiny-cuda-nn's layout.
        dtype: As asked for: of the result, and of the weights and activations that enter
            products. If none was, this is float32, and the products' type is the device's "auto".
        loss_scale: Has no effect: the kernels scale 16-bit gradients themselves.
        jit_fusion: Has no effect: there is no other mode.
    """

    n_input_dims: int
    n_output_dims: int
    _max_level: Tensor | None = None

    def __init__(
        self,
        seed: int = 1337,
        *,
        dtype: torch.dtype | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.seed = whole_number(seed, "seed", 0, MAX_SEED)
        self._asked_dtype = _float_type(dtype, "dtype")
        self.native_tcnn_module = handle = self._native_tcnn_module()
        if output_dtype is not None:
            self.output_dtype = output_dtype
        function = function_of(self._spec)
        self.n_input_dims, self.n_output_dims = function.inputs, function.outputs
        self.params = nn.Parameter(handle.initial_params(self.seed))
        self.loss_scale = _C.default_loss_scale(handle.param_precision())
        self.jit_fusion = False
        self._max_level = None

    def _native_tcnn_module(self) -> _C.Module:
        raise NotImplementedError("use Network, Encoding or NetworkWithInputEncoding")

    @property
    def native_tcnn_module(self) -> _C.Module:
        handle = _C.Module(self._spec, self._spec == self._doubtful_spec, self.params.device)
        handle.max_level = self._max_level
        return handle

    @native_tcnn_module.setter
    def native_tcnn_module(self, handle: _C.Module) -> None:
        self._spec, self.dtype = handle.spec, handle.dtype
        # The spec of a grid whose indexing was left to the default, and so to a checkpoint.
        self._doubtful_spec = handle.spec if handle.indexing_is_ambiguous else None
        self._output_dtype = None if handle.is_auto else handle.dtype

    @property
    def output_dtype(self) -> torch.dtype:
        """Of the result: as asked for, or else float32, but float16 under float16 autocast."""
        return self._output_dtype or _default_output_dtype(self.params)

    @output_dtype.setter
    def output_dtype(self, dtype: torch.dtype | None) -> None:
        self._output_dtype = _float_type(dtype, "output_dtype")

    @property
    def max_level(self) -> int | None:
        """How many of each grid's levels are used, or None for all. The finer ones give zeros."""
        return None if self._max_level is None else int(self._max_level)

    @max_level.setter
    def max_level(self, levels: int | None) -> None:
        levels = checked_max_level(levels)
        if levels is not None and function_of(self._spec).native().n_levels == 0:
            raise ValueError(f"max_level is {levels}, but the encoding has no grid; leave it unset")
        with torch.inference_mode(False):  # A compiled graph may save it for its backward pass.
            self._max_level = None if levels is None else torch.tensor(levels, device="cpu")

    def forward(self, x: Tensor) -> Tensor:
        """Maps (batch, n_input_dims) to (batch, n_output_dims)."""
        params, dtype, levels = self.params, self._output_dtype, self._max_level
        if isinstance(x, Tensor) and isinstance(params, Tensor):
            if x.device != params.device or not is_reachable(x):
                x = moved(x, params.device)
            return call(x, params, self._spec, dtype or _default_output_dtype(params), levels)
        if isinstance(x, Tensor | fx.Proxy):  # Symbolic tracing knows no devices.
            return call(x, params, self._spec, dtype or torch.float32, levels)
        raise TypeError(f"the input is a {type(x).__name__}; give a tensor")

    def derivatives(self, x: Tensor, order: int = 1) -> tuple[Tensor, ...]:
        """The outputs and their derivatives for the input, all differentiable, in one call.

        Returns:
            The outputs (batch, n_output_dims), the Jacobian (batch, n_output_dims, n_input_dims),
            and at order 2 the diagonals of the Hessians, in the Jacobian's shape.
        """
        order, params = whole_number(order, "order", 1, 2), self.params
        if not isinstance(x, Tensor):
            raise TypeError(f"the input is a {type(x).__name__}; give a tensor")
        if x.device != params.device or not is_reachable(x):
            x = moved(x, params.device)
        return derivatives(x, params, self._spec, self.output_dtype, self._max_level, order)

    def to_torch(self) -> nn.Module:
        """A copy in plain PyTorch, which needs no Smalt to run, unpickle or export.

        It is on `params`' device, and has the levels that `max_level` leaves.
        """
        return plain_copy(self._spec, self.params, self.max_level)

    def named_views(self, flat: Tensor | None = None) -> dict[str, Tensor]:
        """Views of `params`, or of a tensor like it, such as its gradient.

        The names are "layers.N.weight" (outputs x inputs, padded), "layers.N.bias" and
        "levels.N" (entries x features), which a Composite prefixes with "nested.N.".
        """
        flat = self.params if flat is None else flat
        if flat.shape != self.params.shape:
            raise ValueError(f"flat has shape {tuple(flat.shape)}; give ({len(self.params)},)")
        return function_of(self._spec).named_views(flat)

    def extra_repr(self) -> str:
        return (
            f"n_input_dims={self.n_input_dims}, n_output_dims={self.n_output_dims}, "
            f"seed={self.seed}, dtype={self.dtype}, "
            f"hyperparams={self.native_tcnn_module.hyperparams()}"
        )

    def __prepare_scriptable__(self) -> NoReturn:
        raise unsupported("torch.jit.script cannot compile")

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_compiled_call_impl"}
        # As a tensor, `map_location` would move the level off the CPU.
        return state | {
            "jit_fusion": False,
            "_max_level": self.max_level,
            "_format": _PICKLE_FORMAT,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        # A subclass may have pickled its attributes itself.
        version = state.pop("_format", _PICKLE_FORMAT if "_doubtful_spec" in state else None)
        if version is None:  # tinycudann wrote it, and there float16 is the default, not a choice.
            state.pop("precision", None)
            dtype = None if state["dtype"] == torch.float16 else state["dtype"]
            state |= {"_asked_dtype": dtype, "jit_fusion": False}
        elif version == 1:
            doubtful = state.pop("_indexing_is_ambiguous")
            state["_doubtful_spec"] = state["_spec"] if doubtful else None
            state["_asked_dtype"], state["_output_dtype"] = (
                state["dtype"],
                state.pop("output_dtype"),
            )
        elif version > _PICKLE_FORMAT:
            raise ValueError(
                f"the pickle has format {version}, and this Smalt reads up to {_PICKLE_FORMAT}; "
                "upgrade Smalt"
            )
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if version is None:
            self.native_tcnn_module = self._native_tcnn_module()
            self._assume_default_indexing()
        self.max_level = state.get("_max_level")

    def get_extra_state(self) -> Tensor:
        """Each grid's indexing rule: 1 for tiny-cuda-nn 1.x's, and 2 for 2.0's."""
        return _indexing.record_of(self._spec)

    def set_extra_state(self, state: Tensor) -> None:
        """Follows a checkpoint's rules, unless others were asked for."""
        spec = _indexing.spec_for(state, self._spec)
        if self._doubtful_spec is not None:
            self._spec = spec
        elif spec != self._spec and _indexing.rule_matters(spec):
            raise RuntimeError(
                f"the checkpoint's grids have the indexing {_indexing.rules_of(spec)}, and this "
                f"module was given {_indexing.rules_of(self._spec)}; change or remove "
                '"indexing" in its config, or SMALT_GRID_INDEXING'
            )

    def _keeps_the_record(self) -> bool:
        """False if a subclass has extra state of its own."""
        return type(self).get_extra_state is Module.get_extra_state

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._keeps_the_record() and not _indexing.rule_matters(self._spec):
            del destination[prefix + _RECORD]  # tinycudann can then load it strictly.
        if self._max_level is not None:  # A float survives averaging and casting.
            destination[prefix + _MAX_LEVEL] = self._max_level.float()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        *_, missing, unexpected, errors = rest
        key, given = prefix + _RECORD, state_dict.get(prefix + "params")
        has_record = key in state_dict and self._keeps_the_record()
        if has_record:  # A refusal must come before the parameters are overwritten.
            self.set_extra_state(state_dict[key])
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if key in missing and self._keeps_the_record():
            missing.remove(key)
        if not isinstance(given, Tensor):
            return
        if given.shape == self.params.shape:
            levels = state_dict.get(prefix + _MAX_LEVEL)
            self.max_level = None if levels is None else round(float(levels))
            unexpected[:] = [name for name in unexpected if name != prefix + _MAX_LEVEL]
            if not has_record:
                self._assume_default_indexing()
            return
        snapped = self._spec.replace('"snap_resolutions": false', '"snap_resolutions": true')
        if given.shape == (function_of(snapped).native().n_params,):
            errors.append(
                f"{prefix}params comes from a machine that rounded a grid level's resolution "
                'differently; add "snap_resolutions": true to the grid\'s config.'
            )

    def _assume_default_indexing(self) -> None:
        if self._doubtful_spec is not None:
            self._spec = self._doubtful_spec
            warnings.warn(_core.GRID_INDEXING_WARNING, RuntimeWarning, stacklevel=2)


class Network(Module):
    """A fused MLP."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        network_config: Config,
        seed: int = 1337,
        *,
        dtype: torch.dtype | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        self.n_input_dims, self.n_output_dims = n_input_dims, n_output_dims
        self.network_config = network_config
        super().__init__(seed, dtype=dtype, output_dtype=output_dtype)

    def _native_tcnn_module(self) -> _C.Module:
        return _C.create(
            self.n_input_dims,
            self._asked_dtype,
            n_output_dims=self.n_output_dims,
            network_config=self.network_config,
        )


class Encoding(Module):
    """An input encoding, whose config decides `n_output_dims`."""

    precision = _Derived(lambda self: _C.Precision.of(self.dtype))

    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Config,
        seed: int = 1337,
        dtype: torch.dtype | None = None,
        *,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        self.n_input_dims, self.encoding_config = n_input_dims, encoding_config
        super().__init__(seed, dtype=dtype, output_dtype=output_dtype)

    def _native_tcnn_module(self) -> _C.Module:
        return _C.create(self.n_input_dims, self._asked_dtype, encoding_config=self.encoding_config)


class NetworkWithInputEncoding(Module):
    """An encoding, then a fused MLP. `params` holds the MLP's first."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        encoding_config: Config,
        network_config: Config,
        seed: int = 1337,
        *,
        dtype: torch.dtype | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        self.n_input_dims, self.n_output_dims = n_input_dims, n_output_dims
        self.encoding_config, self.network_config = encoding_config, network_config
        super().__init__(seed, dtype=dtype, output_dtype=output_dtype)

    def _native_tcnn_module(self) -> _C.Module:
        return _C.create(
            self.n_input_dims,
            self._asked_dtype,
            n_output_dims=self.n_output_dims,
            encoding_config=self.encoding_config,
            network_config=self.network_config,
        )


def free_temporary_memory() -> None:
    """Collects garbage, and returns cached scratch memory, PyTorch's included, to the system."""
    gc.collect()
    _C.free_temporary_memory()


class _module_function:
    """tinycudann's autograd function, which hypernetworks call with parameters of their own."""

    @staticmethod
    def apply(handle: _C.Module, x: Tensor, params: Tensor, loss_scale: float) -> Tensor:
        _C.check_devices(x, params)
        return call(x, params, handle.padded_spec, handle.dtype, handle.max_level)


class _module_function_backward:
    """Its backward pass, as a differentiable function."""

    @staticmethod
    def apply(
        ctx: Any, upstream: Tensor, x: Tensor, params: Tensor, y: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients for x and params. A scalar stands for one that is not required."""
        _C.check_devices(x, params, upstream)
        function, wanted = ctx.native_tcnn_module.function, (x.requires_grad, params.requires_grad)
        dx, dparams = gradients(function, wanted, x.float(), params.float(), upstream.float())
        return (
            x.new_zeros(()) if dx is None else dx.to(x.dtype),
            params.new_zeros(()) if dparams is None else dparams.to(params.dtype),
        )


def _torch_precision(precision: _C.Precision) -> torch.dtype:
    return precision.dtype


def _float_type(dtype: object, name: str) -> torch.dtype | None:
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype in DTYPE_NAMES):
        return dtype
    raise ValueError(f"{name} is {dtype!r}; choose from {', '.join(map(str, DTYPE_NAMES))}")


def _default_output_dtype(params: Tensor) -> torch.dtype:
    """Autograd holds a result's gradient in its type, and a mean's underflows in float16.

    Programs that turn on float16 autocast scale their losses against that.
    """
    if not torch._C._is_any_autocast_enabled():  # The rest takes a tenth of a small call's time.
        return torch.float32
    kind = params.device.type
    if kind == "meta":
        narrow = False
    elif _HAS_AUTOCAST_BY_NAME:
        narrow = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
    elif kind == "cpu":
        narrow = torch.is_autocast_cpu_enabled() and torch.get_autocast_cpu_dtype() == torch.float16
    else:
        narrow = torch.is_autocast_enabled() and torch.get_autocast_gpu_dtype() == torch.float16
    return torch.float16 if narrow else torch.float32
