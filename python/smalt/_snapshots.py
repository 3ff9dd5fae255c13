"""tiny-cuda-nn's and instant-ngp's snapshots, turned into what the core reads."""

import json
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from smalt._config import MAX_DEPTH

# Twice what weights and an optimizer's state take, and room for a NeRF's occupancy grid.
_BYTES_PER_PARAMETER = 40
_OTHER_BYTES = 64 << 20
_CHARACTERS_PER_BYTE = 20  # In indented JSON.
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def read_snapshot(path: str | os.PathLike[str], n_params: int) -> bytes:
    """A file's JSON or MessagePack, unless it is far too large for a model of this size."""
    file, limit = Path(path), _BYTES_PER_PARAMETER * n_params + _OTHER_BYTES
    too_large = ValueError(
        f"the snapshot {str(file)!r} is too large to be of a model with {n_params} parameters; "
        "use the same config"
    )
    if file.stat().st_size > _CHARACTERS_PER_BYTE * limit:
        raise too_large
    if file.suffix.lower() != ".ingp":
        return file.read_bytes()
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        contents = stream.decompress(file.read_bytes(), limit)
    except zlib.error as error:
        raise ValueError(f"cannot decompress the snapshot {str(file)!r}: {error}") from None
    if len(contents) == limit:
        raise too_large
    if not stream.eof:
        raise ValueError(f"the snapshot {str(file)!r} is truncated")
    return contents


def split_snapshot(snapshot: Mapping[str, Any]) -> tuple[bytes, list[bytes]]:
    """A dict's JSON, and the binary values that it refers to by index."""
    attachments: list[bytes] = []

    def detach(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"the snapshot is nested more than {MAX_DEPTH} deep")
        if isinstance(value, Mapping):
            if not isinstance(value.get("bytes"), list):
                return {str(key): detach(item, depth + 1) for key, item in value.items()}
            value = bytes(value["bytes"])  # As JSON spells a binary value.
        if isinstance(value, list | tuple):
            return [detach(item, depth + 1) for item in value]
        if hasattr(value, "item") and value.ndim == 0:
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return None  # JSON has no such numbers, and the core reads no float.
        if value is None or isinstance(value, str | int | float):
            return value
        attachments.append(bytes(value))
        return {"attachment": len(attachments) - 1}

    return json.dumps(detach(snapshot, 0)).encode(), attachments
