"""Configs as Python holds them, turned into the JSON that the core reads."""

import json
import math
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from smalt import _core

Config: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

# The core's own limits, which it would apply only after we had done the work.
_MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_DIMS = 1 << 16
MAX_SEED = 2**64 - 1

_MAX_FILES = 16  # A config and its ancestors.


def config_bytes(config: Config, what: str = "config") -> bytes:
    """The JSON of a mapping, of a file, or of a string that is itself JSON, with its parents'."""
    files: list[Path] = []
    if isinstance(config, Mapping):
        settings = _plain(config, what, 0)
    elif isinstance(config, str) and config.lstrip("\ufeff \t\r\n").startswith("{"):
        _check_size(len(config), f"the {what}")
        settings = _parse(config, f"the {what}")
    elif isinstance(config, str | os.PathLike):
        files.append(Path(os.fsdecode(config)))
        settings = _read(files[0], f"the {what} {os.fspath(config)!r}")
    else:
        raise TypeError(f"{what} is {config!r}; give a dict, or the path of a JSON file")
    merged = _with_parents(settings, files)
    return json.dumps(merged, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def checked_max_level(levels: Any) -> int | None:
    return None if levels is None else whole_number(levels, "max_level", 0, 2**31 - 1)


def whole_number(value: Any, name: str, lowest: int, highest: int) -> int:
    """`value` as an int, or an error that names it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; give a whole number")
    if not lowest <= operator.index(value) <= highest:
        raise ValueError(f"{name} is {value}; give {lowest} to {highest}")
    return operator.index(value)


def _check_size(size: int, name: str) -> None:
    if size > _MAX_BYTES:
        raise ValueError(f"{name} has at least {size} bytes; the limit is {_MAX_BYTES}")


def _parse(text: str, name: str) -> Any:
    return json.loads(_core.standard_json(text.encode(errors="replace").decode(), name))


def _read(path: Path, name: str) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    _check_size(len(data), name)
    return _parse(data.decode(json.detect_encoding(data), "replace"), name)


def _with_parents(settings: Any, files: list[Path]) -> Any:
    """Follows instant-ngp's "parent". `files` are those read so far; the last gave `settings`."""
    if not isinstance(settings, dict) or settings.get("parent") is None:
        return settings
    parent = settings.pop("parent")
    whose = f"the parent of {str(files[-1])!r}" if files else "the config's parent"
    if not isinstance(parent, str):
        raise ValueError(f"{whose} is {parent!r}; give the path of a JSON file")
    if not files and not os.path.isabs(parent):
        raise ValueError(
            f"{whose} is {parent!r}, but there is no file for that to be relative to; "
            "give the config's own path, or the parent's absolute one"
        )
    path = files[-1].parent / parent if files else Path(parent)
    if os.path.realpath(path) in map(os.path.realpath, files):
        raise ValueError(f"{whose} is {parent!r}, which makes a cycle")
    if len(files) == _MAX_FILES:
        raise ValueError(f"{whose} makes a chain of more than {_MAX_FILES} config files")
    name = f"{str(path)!r}, {whose}"
    inherited = _read(path, name)
    if not isinstance(inherited, dict):
        raise ValueError(f"{name}, must hold a JSON object")
    return _patched(_with_parents(inherited, [*files, path]), settings)


def _patched(base: Any, patch: Any) -> Any:
    """A JSON merge patch. Its nulls can stay, since the core takes them for absent keys."""
    if not (isinstance(base, dict) and isinstance(patch, dict)):
        return patch
    return base | {key: _patched(base.get(key), value) for key, value in patch.items()}


def _plain(value: Any, what: str, depth: int) -> Any:
    """What JSON cannot hold becomes text, an error only under a key that the core reads."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the {what} is nested more than {MAX_DEPTH} deep")
    if hasattr(value, "ndim") and math.prod(value.shape) <= _MAX_BYTES:  # Arrays and their scalars.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item, what, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    return value if value is None or isinstance(value, str | int | float) else repr(value)
