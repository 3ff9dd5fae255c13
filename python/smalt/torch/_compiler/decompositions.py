"""The operators that AOTAutograd writes out in simpler ones."""

from collections.abc import Callable
from typing import Any

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
