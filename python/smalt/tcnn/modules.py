"""The classes and functions of `tinycudann.modules`."""

import gc
import json
import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from smalt import _core
from smalt._arrays import is_reachable, xpu_device
from smalt._config import Config, config_bytes, whole_number
from smalt._devices import device_was_chosen, resolve_device
from smalt._model import MAX_DIMS, MAX_SEED
from smalt.tcnn import _operators  # noqa: F401  (registers them)
from smalt.tcnn._autograd import outputs
from smalt.tcnn._export import as_sequential
from smalt.tcnn._function import DTYPE_NAMES, function_of, used_devices
from smalt.tcnn._handle import Handle, Precision

__all__ = [
    "Encoding",
    "Module",
    "Network",
    "NetworkWithInputEncoding",
    "free_temporary_memory",
    "rtc_set_cache_dir",
    "supports_jit_fusion",
]

_PICKLE_FORMAT = 1
_FLOATS = tuple(DTYPE_NAMES)

# The public name came with PyTorch 2.3.
_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


class Module(nn.Module):
    """What the three modules share.

    Attributes:
        params: Every parameter, flat and float32, in tiny-cuda-nn's layout.
        dtype: Of the weights and activations that enter products, which accumulate in float32.
        output_dtype: Of the result.
        loss_scale: Has no effect: the kernels scale 16-bit gradients themselves.
        jit_fusion: Has no effect: there is no other mode.
    """

    n_input_dims: int
    n_output_dims: int

    def __init__(
        self,
        seed: int = 1337,
        *,
        dtype: torch.dtype | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.seed = whole_number(seed, "seed", 0, MAX_SEED)
        self.dtype = _float_type(dtype, "dtype", torch.float16)
        self.output_dtype = _float_type(output_dtype, "output_dtype", self.dtype)
        self.loss_scale = 128.0 if self.dtype == torch.float16 else 1.0
        self.jit_fusion = False

    def _create(self) -> None:
        native = self._read_configs()
        initial = torch.from_numpy(native.initial_params(self.seed))
        self.params = nn.Parameter(initial.to(_starting_device()))

    def _read_configs(self) -> _core.Module:
        """Resolves the configs once, so that neither they nor the environment matter later."""
        encoding, network = (
            config_bytes(getattr(self, name), name).decode() if hasattr(self, name) else None
            for name in ("encoding_config", "network_config")
        )
        inputs = whole_number(self.n_input_dims, "n_input_dims", 1, MAX_DIMS)
        width = whole_number(self.n_output_dims, "n_output_dims", 1, MAX_DIMS) if network else None
        precision = DTYPE_NAMES[self.dtype]
        try:
            native = _core.Module(
                resolve_device("cpu"), inputs, width, encoding, network, precision
            )
        except ValueError as error:
            raise _ConfigError(str(error)) from None
        resolved = json.loads(native.hyperparams)
        self._spec = json.dumps(
            {
                "inputs": inputs,
                "outputs": width,
                "encoding": resolved["encoding"] if width else resolved,
                "network": resolved["network"] if width else None,
                "precision": precision,
            }
        )
        self._indexing_is_ambiguous = native.grid_indexing_is_ambiguous
        self.n_input_dims, self.n_output_dims = inputs, native.n_output_dims
        return native

    def forward(self, x: Tensor) -> Tensor:
        """Maps (batch, n_input_dims) to (batch, n_output_dims)."""
        params: Tensor = self.params
        if not isinstance(x, Tensor):
            raise TypeError(f"the input is a {type(x).__name__}; give a tensor")
        if x.dim() != 2 or x.shape[1] != self.n_input_dims:
            raise RuntimeError(
                f"the input has shape {tuple(x.shape)}; give (batch, {self.n_input_dims})"
            )
        if x.device != params.device or not is_reachable(x):
            x = _moved(x, params.device)
        if x.dtype not in _FLOATS:
            x = x.float()
        if params.dtype != torch.float32:
            params = params.float()
        if _is_compiling():
            y: Tensor = torch.ops.smalt.tcnn_module(x, params, self._spec, self.output_dtype)
            return y
        return outputs(function_of(self._spec), self.output_dtype, x, params)

    def named_views(self, flat: Tensor | None = None) -> dict[str, Tensor]:
        """Views of `params`, or of a tensor like it, such as its gradient.

        The names are "layers.N.weight" (outputs x inputs, padded), "layers.N.bias" and
        "levels.N" (entries x features), which a Composite prefixes with "nested.N.".
        """
        flat = self.params if flat is None else flat
        if flat.shape != self.params.shape:
            raise ValueError(f"flat has shape {tuple(flat.shape)}; give ({len(self.params)},)")
        views = {}
        for name, offset, rows, columns in function_of(self._spec).native().parameter_blocks():
            block = flat[offset : offset + rows * max(columns, 1)]
            views[name] = block.view(rows, columns) if columns else block
        return views

    @property
    def native_tcnn_module(self) -> Handle:
        return Handle(self._spec, self.params.device)

    def extra_repr(self) -> str:
        return (
            f"n_input_dims={self.n_input_dims}, n_output_dims={self.n_output_dims}, "
            f"seed={self.seed}, dtype={self.dtype}, "
            f"hyperparams={self.native_tcnn_module.hyperparams()}"
        )

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_compiled_call_impl"}
        return state | {"jit_fusion": False, "_format": _PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("_format", 0) > _PICKLE_FORMAT:
            raise ValueError(
                f"the pickle has format {state['_format']}, and this Smalt reads up to "
                f"{_PICKLE_FORMAT}; upgrade Smalt"
            )
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_format" not in state:  # tinycudann wrote it.
            self.output_dtype, self.jit_fusion = self.dtype, False
            self._read_configs()
            self._warn_of_indexing()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        given, errors = state_dict.get(prefix + "params"), rest[-1]
        if not isinstance(given, Tensor):
            return
        if given.shape == self.params.shape:
            self._warn_of_indexing()
            return
        snapped = self._spec.replace('"snap_resolutions": false', '"snap_resolutions": true')
        if given.shape == (function_of(snapped).native().n_params,):
            errors.append(
                f"{prefix}params comes from a machine that rounded a grid level's resolution "
                'differently; add "snap_resolutions": true to the grid\'s config.'
            )

    def _warn_of_indexing(self) -> None:
        if self._indexing_is_ambiguous:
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
        super().__init__(seed, dtype=dtype, output_dtype=output_dtype)
        self.n_input_dims, self.n_output_dims = n_input_dims, n_output_dims
        self.network_config = network_config
        self._create()

    def to_torch(self) -> nn.Sequential:
        """A copy in plain torch.nn layers, of `params`' dtype and on its device."""
        config = json.loads(self._spec)["network"]
        return as_sequential(self.named_views(), config, self.n_input_dims, self.n_output_dims)


class Encoding(Module):
    """An input encoding, whose config decides `n_output_dims`."""

    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Config,
        seed: int = 1337,
        dtype: torch.dtype | None = None,
        *,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(seed, dtype=dtype, output_dtype=output_dtype)
        self.n_input_dims, self.encoding_config = n_input_dims, encoding_config
        self._create()

    @property
    def precision(self) -> Precision:
        return Precision(DTYPE_NAMES[self.dtype])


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
        super().__init__(seed, dtype=dtype, output_dtype=output_dtype)
        self.n_input_dims, self.n_output_dims = n_input_dims, n_output_dims
        self.encoding_config, self.network_config = encoding_config, network_config
        self._create()


def free_temporary_memory() -> None:
    """Collects garbage, and returns cached scratch memory, PyTorch's included, to the system."""
    gc.collect()
    for device in tuple(used_devices):
        _core.release_cached_memory(device)
    torch.cuda.empty_cache()
    if _xpu_count():
        torch.xpu.empty_cache()


def supports_jit_fusion() -> bool:
    """Whether there is a CUDA device, where Smalt always compiles its kernels for the model."""
    return torch.cuda.is_available()


def rtc_set_cache_dir(dir: str | os.PathLike[str]) -> None:
    """Sets SMALT_CACHE_DIR, where compiled kernels are kept."""
    os.environ["SMALT_CACHE_DIR"] = os.fspath(dir)


class _ConfigError(ValueError, RuntimeError):
    """tinycudann's callers catch the second, and Smalt's the first."""


def _float_type(dtype: object, name: str, default: torch.dtype) -> torch.dtype:
    if dtype is None:
        return default
    if not isinstance(dtype, torch.dtype) or dtype not in _FLOATS:
        raise ValueError(f"{name} is {dtype!r}; choose from {', '.join(map(str, _FLOATS))}")
    return dtype


def _xpu_count() -> int:
    return torch.xpu.device_count() if hasattr(torch, "xpu") else 0  # It came with PyTorch 2.3.


def _starting_device() -> torch.device:
    if not device_was_chosen():
        return torch.device(
            "cuda" if torch.cuda.is_available() else "xpu" if _xpu_count() else "cpu"
        )
    chosen = resolve_device()
    if chosen.name.startswith(("cpu", "cuda")):
        return torch.device(chosen.name)
    for index in range(_xpu_count()):
        if xpu_device(index) == chosen:
            return torch.device("xpu", index)
    raise ValueError(
        f"the selected device is {chosen}; smalt.tcnn runs on cpu, cuda or PyTorch's xpu devices"
    )


def _moved(x: Tensor, device: torch.device) -> Tensor:
    """Moves a CPU input to the GPU, as tinycudann does, and refuses every other mismatch."""
    for each in (x.device, device):
        if each.type not in ("cpu", "cuda", "xpu", "smalt"):
            raise RuntimeError(
                f"smalt.tcnn cannot run on {each.type} tensors; "
                "move the module and its input to the CPU, or a CUDA, XPU or smalt device"
            )
    if not x.is_cpu:
        raise RuntimeError(
            f"the input is on {x.device} and the module on {device}; move one with .to()"
        )
    if not _is_compiling():
        warnings.warn(f"the input is on the CPU, so it is copied to {device}", stacklevel=2)
    return x.to(device)
