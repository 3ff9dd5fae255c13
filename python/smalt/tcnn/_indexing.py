"""A checkpoint's record of how its grids are indexed: by tiny-cuda-nn 1.x's rule, or by 2.0's.

The record is a tensor with each grid's major version, since safetensors and loaders that rename
keys keep nothing but tensors. It is of floats, so that it survives averaging and casting.
"""

import json
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from smalt import _core

_RULES = {1: "1.x", 2: "2.0"}


def rules_of(spec: str) -> list[str]:
    return [grid["indexing"] for grid in _grids(json.loads(spec)["encoding"])]


def record_of(spec: str) -> Tensor:
    versions = [int(rule[0]) for rule in rules_of(spec)]
    return torch.tensor(versions, dtype=torch.float32, device="cpu")


def spec_for(record: Tensor, spec: str) -> str:
    """`spec` with the recorded rules."""
    parts = json.loads(spec)
    grids, versions = list(_grids(parts["encoding"])), record.flatten().float().round().tolist()
    if len(versions) != len(grids) or not set(versions) <= set(_RULES):
        raise RuntimeError(
            f"the checkpoint records the grid indexing {versions}; this module needs a 1 or a 2 "
            f"for each of its {len(grids)} grids"
        )
    for grid, version in zip(grids, versions, strict=True):
        grid["indexing"] = _RULES[version]
    return json.dumps(parts)


def rule_matters(spec: str) -> bool:
    """False only if both rules give the same function, as they do for most grids."""
    parts = json.loads(spec)
    grids = list(_grids(parts["encoding"]))
    if not grids or os.environ.get("SMALT_GRID_INDEXING"):  # The core then reports no doubt.
        return bool(grids)
    for grid in grids:
        del grid["indexing"]
    cpu, encoding = _core.find_device("cpu"), json.dumps(parts["encoding"])
    native = _core.Module(cpu, parts["inputs"], None, encoding, None, "float32")
    return native.grid_indexing_is_ambiguous


def _grids(encoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "indexing" in encoding:
        yield encoding
    for nested in encoding.get("nested", ()):
        yield from _grids(nested)
