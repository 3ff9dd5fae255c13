"""smalt.Model."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smalt import _core
from smalt._arrays import borrow, empty_of_kind, finish
from smalt._config import Config, config_bytes, whole_number
from smalt._core import Array, Device, PendingLoss
from smalt._devices import resolve_device

Precision = Literal["auto", "float16", "bfloat16", "float32"]

MAX_DIMS = 1 << 16
MAX_SEED = 2**64 - 1
_SEQUENCES = (list, tuple)


class Model:
    """A network with its loss and optimizer, built from a tiny-cuda-nn config.

    Arrays have one row for each sample. Those on a GPU are used in place, on their current stream.

    Args:
        n_input_dims: Columns of the input.
        n_output_dims: Columns of the output and the target.
        config: A dict, or the path of a JSON file.
        device: Where the model lives.
        precision: Of the weights and activations that enter products, which always accumulate in
            float32. "auto" is the device's fastest.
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

    def train_step(self, x: Any, y: Any) -> PendingLoss:
        """Starts one optimizer step, and returns its loss; `float(loss)` waits for it.

        A step whose loss or gradient is not finite changes nothing but `skipped_steps`.
        """
        return self._native.train_step(_borrow_reals(x, "x"), _borrow_reals(y, "y"))

    def __call__(self, x: Any, *, out: Any = None) -> Any:
        """The outputs, as a float32 array of `x`'s kind, or in `out`, which may be 16-bit."""
        rows = _borrow_reals(x, "x")
        if out is not None:
            if not (hasattr(out, "__dlpack__") or isinstance(out, Array)):
                raise TypeError(f"out is a {type(out).__name__}; give an array")
            self._native.inference(rows, borrow(out, "out"))
            return out
        result = empty_of_kind(x, (*rows.shape[:1], self._native.n_output_dims), "float32")
        self._native.inference(rows, borrow(result, "out"))
        return finish(x, result)

    def gradients(self, x: Any, y: Any) -> NDArray[np.float32]:
        """The mean loss's gradient with respect to `params`, without an update."""
        return self._native.gradients(_borrow_reals(x, "x"), _borrow_reals(y, "y"))

    @property
    def params(self) -> NDArray[np.float32]:
        """A copy of the flat parameters, in tiny-cuda-nn's layout. Assign to change them."""
        return self._native.params()

    @params.setter
    def params(self, values: ArrayLike) -> None:
        if hasattr(values, "detach"):
            values = values.detach().cpu().float()
        array = np.asarray(values)
        if array.dtype.kind not in "fiu":
            raise TypeError(f"params has dtype {array.dtype}; give real numbers")
        if array.shape != (self.n_params,):
            raise ValueError(f"params has shape {array.shape}; the model needs ({self.n_params},)")
        self._native.set_params(np.ascontiguousarray(array, np.float32))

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
        """The config, with every default filled in."""
        return dict(json.loads(self._native.config))

    @property
    def steps(self) -> int:
        """How many steps have been taken, not counting skipped ones."""
        return self._native.steps()

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped because their loss or gradient was not finite."""
        return self._native.skipped_steps()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, atomically, from which training resumes exactly."""
        self._native.save(os.fsencode(path))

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

    def import_tcnn(self, snapshot: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Takes the weights and Adam's state from tiny-cuda-nn's `Trainer::serialize`.

        Args:
            snapshot: A JSON or MessagePack file, or its contents as a dict.
        """
        if isinstance(snapshot, Mapping):
            text = json.dumps(snapshot, default=lambda binary: {"bytes": list(bytes(binary))})
            self._native.import_tcnn(text.encode())
        else:
            self._native.import_tcnn(Path(snapshot).read_bytes())

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self._native.to_bytes(), "device": self.device.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        try:
            device = resolve_device(state["device"])
        except (RuntimeError, ValueError):  # A pickle must open on a machine without that device.
            device = resolve_device()
        self._native = _core.Model.from_bytes(state["file"], device)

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


def _borrow_reals(array: Any, what: str) -> Array:
    """Narrows float64 and lists. Integer arrays are left to be refused: pixels need scaling."""
    borrowed = borrow(array, what)
    if borrowed.dtype != "float64" and not isinstance(array, _SEQUENCES):
        return borrowed
    if hasattr(array, "detach"):
        return borrow(array.detach().float(), what)
    with np.errstate(over="ignore"):
        on_host = borrowed.device is None
        return borrow(np.asarray(array, np.float32) if on_host else array.astype("float32"), what)
