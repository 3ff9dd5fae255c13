"""A kernel's file, with the files that it includes by a relative path, as they were when loaded."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

_COMMENT_OR_LITERAL = re.compile(
    r"""
      //(?:\\\n|[^\n])*
    | /\*.*?\*/
    | "(?:\\.|[^"\\\n])*"
    | (?<![0-9a-fA-F])'(?:\\.|[^'\\\n])*'  # Not the separator in 1'000.
    """,
    re.DOTALL | re.VERBOSE,
)
_LOCAL_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_INCLUDE_GUARD = re.compile(
    r"^\s*#\s*pragma\s+once\b|\A\s*#\s*if(?:ndef\s|\s*!\s*defined\b)", re.MULTILINE
)


@dataclass
class Source:
    """The compiler gets each file as a header in memory, so it follows guards and conditions."""

    headers: dict[str, str] = field(default_factory=dict)  # By the name that includes them.
    code: list[tuple[str, str]] = field(default_factory=list)  # Bare lines, and their "file:line".
    _names: dict[Path, str] = field(default_factory=dict)
    _guarded: set[Path] = field(default_factory=set)

    def add(self, path: Path, including: tuple[Path, ...] = ()) -> str:
        """Returns the directive that includes it."""
        name = self._names.setdefault(path, f"smalt-user/{len(self._names)}.hpp")
        if path not in self._guarded and path not in including:
            self.headers[name] = self._read(path, (*including, path))
        return f"#include <{name}>"

    def _read(self, path: Path, including: tuple[Path, ...]) -> str:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        bare = _COMMENT_OR_LITERAL.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)
        if _INCLUDE_GUARD.search(bare):
            self._guarded.add(path)
        lines, continued = [line_directive(path, 1)], False
        for number, (line, code) in enumerate(
            zip(text.split("\n"), bare.split("\n"), strict=True), 1
        ):
            directive = continued or code.lstrip().startswith("#")
            continued = directive and line.endswith("\\")
            found = _LOCAL_INCLUDE.match(line) if directive else None
            if found and (included := path.parent / found[1]).is_file():
                line = self.add(included.resolve(), including) + line[found.end() :]
            lines.append(line)
            if not directive:
                self.code.append((code, f"{path}:{number}"))
        return "\n".join(lines) + "\n"


def line_directive(path: Path | str, number: int) -> str:
    """A path may hold any bytes, so those that are not plain text become octal escapes."""
    spelled = re.sub(
        r'["\\\x00-\x1f\udc80-\udcff]',
        lambda found: f"\\{os.fsencode(found[0])[0]:03o}",
        str(path),
    )
    return f'#line {number} "{spelled}"'
