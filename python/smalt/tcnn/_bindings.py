"""`tinycudann_bindings`, which a model that tinycudann pickled names for its precision."""

import re
from importlib.machinery import ModuleSpec
from types import ModuleType

from smalt.tcnn import _C

# The name holds the GPU's compute capability, in a place that changed between versions.
_NAMES = re.compile(r"tinycudann_bindings(_\d+)?(\.(_\d+)?_C)?")


class BindingsFinder:
    """Imports each of those names as a module with the contents of `_C`."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not _NAMES.fullmatch(name):
            return None
        return ModuleSpec(name, self, is_package="." not in name)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own kind of module will do."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update({name: getattr(_C, name) for name in _C.__all__})
