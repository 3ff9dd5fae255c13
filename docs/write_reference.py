"""Prints reference.md: the signature and docstring of each public Python name."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

MODULES = ("smalt", "smalt.sklearn", "smalt.tcnn")
PRIVATE = re.compile(r": '?_")
INTRODUCTION = """\
# Python reference

Look here for a call's exact arguments; the other pages say when to use it. `make reference` writes
this page from the docstrings. `smalt.torch` has the functions of `torch.cuda`, as
[its page](pytorch-device.md) describes."""


def prose(text: str | None) -> str:
    """Indented sections, such as "Args:", become lists."""
    text = re.sub(r"\A\w*\(self.*", "", text or "")  # nanobind's signature.
    text = re.sub(r"^    (\*{0,2}\w+): ", r"- `\1`: ", inspect.cleandoc(text), flags=re.M)
    return re.sub(r"^ {8}", "  ", text, flags=re.M).replace(":\n- ", ":\n\n- ")


def signature(function: Any) -> str:
    """As the source spells it, which is the same under every Python and keeps type aliases."""
    source = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body[0]
    assert isinstance(source, ast.FunctionDef)
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(source.args))
    returns = ast.unparse(source.returns) if source.returns else "None"
    return f"({arguments})" + ("" if returns == "None" else f" -> {returns}")


def members(owner: type) -> Iterator[str]:
    """Those that Smalt defines. The rest are documented by the library that the class extends."""
    ours = [base for base in reversed(owner.__mro__) if base.__module__.startswith("smalt")]
    for name, member in {n: m for base in ours for n, m in vars(base).items()}.items():
        function = getattr(member, "__func__", member)
        is_descriptor = inspect.isfunction(function) or hasattr(member, "__get__")
        is_generated = inspect.isfunction(function) and not function.__module__.startswith("smalt")
        if (name.startswith("_") and name != "__call__") or not is_descriptor or is_generated:
            continue
        if type(member).__module__.startswith("sklearn"):
            continue
        spelled = name + signature(function) if inspect.isfunction(function) else name
        text = textwrap.indent(prose(function.__doc__), "  ").strip()
        yield f"- `{spelled}`" + (f"\n\n  {text}" if text else "")


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    owner = value if inspect.isclass(value) else None if callable(value) else type(value)
    function = value.__init__ if inspect.isclass(value) else value
    is_ours = inspect.isfunction(function) and function.__module__.startswith("smalt")
    # Users do not construct a result, or a class that takes private types.
    if is_ours and not dataclasses.is_dataclass(value) and not PRIVATE.search(signature(function)):
        yield f"    {name}{signature(function)}"
    yield prose((owner or value).__doc__)
    yield from members(owner) if owner else ()


def page() -> str:
    parts = [INTRODUCTION]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## `{module.__name__}`", prose(module.__doc__)]
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                parts += entry(name, value)
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(page())
