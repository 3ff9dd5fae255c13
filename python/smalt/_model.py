"""smalt.Model."""

import json
import numbers
import os
from collections.abc import Callable, Mapping
from types import MemberDescriptorType
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smalt import _core
from smalt._config import MAX_DIMS, MAX_SEED, Config, checked_max_level, config_bytes, whole_number
from smalt._core import Array, Device, PendingLoss
from smalt._devices import resolve_device
from smalt._interop import borrow, empty_of_kind, finish
from smalt._read_only import read_only_array, read_only_config, read_only_params
from smalt._snapshots import read_snapshot, split_snapshot

if TYPE_CHECKING:
    import torch

Precision = Literal["auto", "float16", "bfloat16", "float32"]

_SEQUENCES = (list, tuple)
_PICKLE_VERSION = 2  # Version 1 had neither a number nor attributes.


class Model:
    """A network with its loss and optimizer, built from a tiny-cuda-nn config.

    Arrays have one row for each sample. Those on a GPU are used in place, on their current stream.

    Args:
        n_input_dims: Columns of the input.
        n_output_dims: Columns of the output and the target.
        config: A dict, or the path of a JSON file.
        device: Where the model lives.
        precision: Of the weights and activations that enter products, which always accumulate in
            float32. "auto" is the device's fastest that is as accurate as float16.
        seed: For the initial parameters.
        deterministic: Makes a grid's gradient repeatable on a GPU, at some cost.
    """

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        config: Config,
        device: str | Device = "auto",
        precision: Precision = "auto",
        seed: int = 1337,
        *,
        deterministic: bool = False,
    ) -> None:
        self._native = _core.Model(
            whole_number(n_input_dims, "n_input_dims", 1, MAX_DIMS),
            whole_number(n_output_dims, "n_output_dims", 1, MAX_DIMS),
            config_bytes(config),
            resolve_device(device),
            _checked(precision),
            whole_number(seed, "seed", 0, MAX_SEED),
            bool(deterministic),
        )

    def train_step(self, x: Any, y: Any, weights: Any = None) -> PendingLoss:
        """Starts one optimizer step, and returns its loss; `float(loss)` waits for it.

        A step whose loss or gradient is not finite changes nothing but `skipped_steps`. The step
        also takes whatever `backward` has added up.

        Args:
            x: The inputs.
            y: The targets.
            weights: One for each row, or for each value. The loss is the mean of each value's loss
                times its weight. Where that is 0, the target may be NaN.

        Raises:
            FloatingPointError: 100 steps in a row were skipped. No step waits for a GPU, so there
                it comes once the GPU has caught up, from a later step or from `float(loss)`.
        """
        return self._native.train_step(
            _borrow_reals(x, "x"), _borrow_reals(y, "y"), _borrow_weights(weights)
        )

    def __call__(self, x: Any, *, out: Any = None) -> Any:
        """The outputs, as a float32 array of `x`'s kind, or in `out`, which may be 16-bit."""
        return self._evaluate(self._native.inference, x, out)

    def forward(self, x: Any, *, out: Any = None) -> Any:
        """As `model(x)`, but always with `params`, which are what `backward` differentiates."""
        return self._evaluate(self._native.forward, x, out)

    def backward(self, x: Any, dy: Any, dx: Any = None) -> None:
        """Adds the gradient of a loss of your own to the sum that the next step takes.

        Args:
            x: The inputs.
            dy: The loss's gradient with respect to `forward(x)`. It is not divided by anything.
            dx: An array like `x`, which is overwritten with the loss's gradient for `x`.
        """
        result = None if dx is None else _borrow_result(dx, "dx")
        self._native.backward(_borrow_reals(x, "x"), _borrow_reals(dy, "dy"), result)

    def step(self) -> None:
        """Gives the optimizer what `backward` has added up, and clears that.

        Without a `backward` since the last step it does nothing. It fails as `train_step` does.
        """
        self._native.step()

    def gradients(self, x: Any, y: Any, weights: Any = None) -> NDArray[np.float32]:
        """The gradient of `train_step`'s loss with respect to `params`, without an update."""
        return self._native.gradients(
            _borrow_reals(x, "x"), _borrow_reals(y, "y"), _borrow_weights(weights)
        )

    def _evaluate(self, run: Callable[[Array, Array], None], x: Any, out: Any) -> Any:
        rows = _borrow_reals(x, "x")
        if out is not None:
            run(rows, _borrow_result(out, "out"))
            return out
        result = empty_of_kind(x, (*rows.shape[:1], self._native.n_output_dims), "float32")
        run(rows, borrow(result, "out"))
        return finish(x, result)

    @property
    def learning_rate(self) -> float:
        """It starts as the config's, and a schedule multiplies it. Recorded steps follow it."""
        return float(str(np.float32(self._native.learning_rate())))  # As it was most likely given.

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if not (isinstance(rate, numbers.Real) or getattr(rate, "shape", None) == ()):
            raise TypeError(f"learning_rate is a {type(rate).__name__}; give a number")
        self._native.set_learning_rate(float(rate))

    @property
    def params(self) -> NDArray[np.float32]:
        """A read-only copy of the parameters, in tiny-cuda-nn's layout. Assign to change them."""
        return read_only_params(self._native.params())

    @params.setter
    def params(self, values: ArrayLike) -> None:
        if hasattr(values, "detach"):
            values = values.detach().cpu().float()
        if np.ma.is_masked(values):
            raise ValueError("params has masked values; fill them in, as with .filled(0)")
        array = np.asarray(values)
        if array.dtype.kind not in "fiu":
            raise TypeError(f"params has dtype {array.dtype}; give real numbers")
        if array.shape != (self.n_params,):
            raise ValueError(f"params has shape {array.shape}; the model needs ({self.n_params},)")
        with np.errstate(over="ignore"):  # The core names the value that overflowed.
            self._native.set_params(np.ascontiguousarray(array, np.float32))

    @property
    def inference_params(self) -> NDArray[np.float32]:
        """A read-only copy of what `model(x)` uses: the optimizer's average, or else `params`."""
        return read_only_array(self._native.inference_params())

    @property
    def max_level(self) -> int | None:
        """How many of each grid's levels are used, or None for all. The finer ones give zeros."""
        return self._native.max_level()

    @max_level.setter
    def max_level(self, levels: int | None) -> None:
        self._native.set_max_level(checked_max_level(levels))

    @property
    def n_params(self) -> int:
        return self._native.n_params

    @property
    def n_input_dims(self) -> int:
        return self._native.n_input_dims

    @property
    def n_output_dims(self) -> int:
        return self._native.n_output_dims

    @property
    def device(self) -> Device:
        return self._native.device

    @property
    def precision(self) -> str:
        """The precision in use, never "auto"."""
        return self._native.precision

    @property
    def config(self) -> dict[str, Any]:
        """The config, with every default filled in. It is read-only; its `copy()` is not."""
        config: dict[str, Any] = read_only_config(json.loads(self._native.config))
        return config

    @property
    def steps(self) -> int:
        """How many steps have been taken, not counting skipped ones."""
        return self._native.steps()

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped because their loss or gradient was not finite."""
        return self._native.skipped_steps()

    def save(self, path: str | os.PathLike[str], *, weights_only: bool = False) -> None:
        """Writes a safetensors file, atomically, from which training resumes exactly.

        Args:
            path: The file.
            weights_only: Keeps `inference_params` without the optimizer's state. The loaded model
                gives the same outputs, and its optimizer starts afresh.
        """
        self._native.save(os.fsencode(path), bool(weights_only))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | Device = "auto",
        precision: Precision = "auto",
    ) -> "Model":
        """Reads what `save` wrote, on any device. Here "auto" is the saved model's precision."""
        model = cls.__new__(cls)
        model._native = _core.Model.load(
            os.fsencode(path), resolve_device(device), _checked(precision)
        )
        return model

    def to_torch(self) -> "torch.nn.Module":
        """What `model(x)` computes, in plain float32 PyTorch on the CPU. It needs no Smalt."""
        from smalt.tcnn._export import copy_of_model

        return copy_of_model(self)

    def import_tcnn(self, snapshot: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Takes the weights and Adam's state from tiny-cuda-nn's `Trainer::serialize`.

        Args:
            snapshot: A JSON, MessagePack or `.ingp` file, or its contents as a dict.
        """
        if isinstance(snapshot, Mapping):
            self._native.import_tcnn(*split_snapshot(snapshot))
        else:
            self._native.import_tcnn(read_snapshot(snapshot, self.n_params), [])

    def __getstate__(self) -> dict[str, Any]:
        slots = {
            name
            for kind in type(self).__mro__
            for name, member in vars(kind).items()
            if isinstance(member, MemberDescriptorType) and hasattr(self, name)
        }
        return {
            "pickle_version": _PICKLE_VERSION,
            "file": self._native.to_bytes(),
            "device": self.device.name,
            "attributes": {name: value for name, value in vars(self).items() if name != "_native"},
            "slots": {name: getattr(self, name) for name in sorted(slots - {"_native"})},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("pickle_version", 1)) > _PICKLE_VERSION:
            raise ValueError(
                f"the model's pickle has version {version}, and this Smalt reads up to "
                f"{_PICKLE_VERSION}; upgrade Smalt"
            )
        try:
            device = resolve_device(state["device"])
        except (RuntimeError, ValueError):  # A pickle must open on a machine without that device.
            device = resolve_device()
        self._native = _core.Model.from_bytes(state["file"], device)
        vars(self).update(state.get("attributes", {}))
        for name, value in state.get("slots", {}).items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return (
            f"<smalt.Model {self.n_input_dims} -> {self.n_output_dims}, {self.n_params} parameters,"
            f" {self.precision} on {self.device}>"
        )


def _checked(precision: str) -> str:
    choices = get_args(Precision)
    if not isinstance(precision, str) or precision not in choices:
        raise ValueError(f"precision is {precision!r}; choose from {', '.join(choices)}")
    return precision


def _borrow_result(array: Any, what: str) -> Array:
    if not (hasattr(array, "__dlpack__") or isinstance(array, Array)):
        raise TypeError(f"{what} is a {type(array).__name__}; give an array")
    return borrow(array, what, write=True)


def _borrow_weights(weights: Any) -> Array | None:
    """Masks and counts are weights too."""
    if weights is None:
        return None
    borrowed = borrow(weights, "weights")
    if "float" in borrowed.dtype or "complex" in borrowed.dtype:
        return _borrow_reals(weights, "weights")
    return _as_float32(weights, borrowed, "weights")


def _borrow_reals(array: Any, what: str) -> Array:
    """Narrows float64 and lists. Integer arrays are left to be refused: pixels need scaling."""
    borrowed = borrow(array, what)
    if borrowed.dtype != "float64" and not isinstance(array, _SEQUENCES):
        return borrowed
    return _as_float32(array, borrowed, what)


def _as_float32(array: Any, borrowed: Array, what: str) -> Array:
    _core.refuse_if_recording(f"{what} must first be converted; give a float32 array")
    if hasattr(array, "detach"):
        return borrow(array.detach().float(), what)
    with np.errstate(over="ignore"):
        if borrowed.device is None:
            return borrow(np.asarray(array, np.float32), what)
        # One that cannot be converted is left to be refused.
        return borrow(array.astype("float32"), what) if hasattr(array, "astype") else borrowed
