"""Python imports this at start-up in every process under `smalt run`, which puts it on the path.

It imports nothing heavy, and does nothing until the program imports a module in `_AFTER_IMPORT`.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every process's start.
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _patch_sklearn() -> None:
    # If Smalt's own import is what brought us here, it patches once it is complete.
    if "smalt.sklearn" in sys.modules:
        vars(sys.modules["smalt.sklearn"])["_patch_when_imported"] = True
    else:
        importlib.import_module("smalt.sklearn").patch()


_AFTER_IMPORT = {"sklearn.cluster": _patch_sklearn}


def _act_on(name: str) -> None:
    try:
        _AFTER_IMPORT[name]()
    except ImportError as error:  # Another Python's, or too old a library.
        if os.environ.get("SMALT_STRICT", "").strip().lower() not in (
            "",
            "0",
            "false",
            "no",
            "off",
        ):
            raise
        print(f"smalt: warning: {name} runs without Smalt here: {error}", file=sys.stderr)


class Watcher:
    """Finds modules as Python would, and calls `act(name)` after loading those that are named."""

    def __init__(self, names: "Container[str]", act: "Callable[[str], None]") -> None:
        self._names, self._act = names, act

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "Any":
        if name not in self._names:
            return None
        others = [f for f in sys.meta_path if hasattr(f, "find_spec") and f is not self]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ActingLoader(spec.loader, self._act)  # type: ignore[assignment]
        return spec


class _ActingLoader:
    def __init__(self, loader: "Any", act: "Callable[[str], None]") -> None:
        self._loader, self._act = loader, act

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._act(module.__name__)


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first on its path, so this one runs the next."""
    path = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec(__name__, path)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Watcher(_AFTER_IMPORT, _act_on))
    _run_hidden_sitecustomize()
