"""For the places where a library has no extension point."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def around(owner: Any, name: str) -> Callable[[Function], None]:
    """Replaces a function or method by the decorated one, whose first argument is the original."""
    original = getattr(owner, name)

    def replace(function: Function) -> None:
        @functools.wraps(original)
        def replacement(*arguments: Any, **keywords: Any) -> Any:
            return function(original, *arguments, **keywords)

        setattr(owner, name, replacement)

    return replace
