"""Configs as Python holds them, turned into the JSON that the core reads."""

import json
import math
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

Config: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

# The core's own limits, which it would apply only after we had done the work.
_MAX_BYTES = 1 << 20
_MAX_DEPTH = 64


def config_bytes(config: Config, what: str = "config") -> bytes:
    """The JSON of a mapping, of a file, or of a string that is itself JSON."""
    if isinstance(config, Mapping):
        return json.dumps(_plain(config, what, 0)).encode()
    if isinstance(config, str) and config.lstrip("\ufeff \t\r\n").startswith("{"):
        return config.encode()
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"{what} is {config!r}; give a dict, or the path of a JSON file")
    try:
        with Path(config).open("rb") as file:
            return file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(
            f"cannot read the {what} {os.fspath(config)!r}: {error.strerror}"
        ) from None


def whole_number(value: Any, name: str, lowest: int, highest: int) -> int:
    """`value` as an int, or an error that names it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; give a whole number")
    if not lowest <= operator.index(value) <= highest:
        raise ValueError(f"{name} is {value}; give {lowest} to {highest}")
    return operator.index(value)


def _plain(value: Any, what: str, depth: int) -> Any:
    """What JSON cannot hold becomes text, an error only under a key that the core reads."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"the {what} is nested more than {_MAX_DEPTH} deep")
    if getattr(value, "ndim", None) == 0:  # NumPy's and PyTorch's scalars.
        value = value.item()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item, what, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    return value if value is None or isinstance(value, str | int | float) else repr(value)
