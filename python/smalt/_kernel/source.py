"""A kernel's text, with the files that it includes by a relative path, as they were when loaded."""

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
_STRING = "smalt-user/source.hpp"
_LOCAL_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_INCLUDE_GUARD = re.compile(
    r"^\s*#\s*pragma\s+once\b|\A\s*#\s*if(?:ndef\s|\s*!\s*defined\b)", re.MULTILINE
)


@dataclass(frozen=True)
class Text:
    """What the compiler is given."""

    main: str
    headers: tuple[tuple[str, str], ...]


@dataclass
class Source:
    """The compiler gets each file as a header in memory, so it follows guards and conditions."""

    headers: dict[str, str] = field(default_factory=dict)  # By the name that includes them.
    code: list[tuple[str, str]] = field(default_factory=list)  # Bare lines, and their "file:line".
    _names: dict[Path, str] = field(default_factory=dict)
    _guarded: set[Path] = field(default_factory=set)

    def of_file(self, path: Path) -> Text:
        return Text(self._add(path), tuple(self.headers.items()))

    def of_string(self, text: str) -> Text:
        """It has no folder, and the working directory must not supply code."""
        self.headers[_STRING] = self._scan(text.removeprefix("\ufeff"), None, ())
        return Text(f"#include <{_STRING}>", tuple(self.headers.items()))

    def _add(self, path: Path, including: tuple[Path, ...] = ()) -> str:
        """Returns the directive that includes it."""
        name = self._names.setdefault(path, f"smalt-user/{len(self._names)}.hpp")
        if path not in self._guarded and path not in including:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
            self.headers[name] = self._scan(text, path, (*including, path))
        return f"#include <{name}>"

    def _scan(self, text: str, path: Path | None, including: tuple[Path, ...]) -> str:
        text, file = re.sub(r"\r\n?", "\n", text), path or "<source>"
        bare = _COMMENT_OR_LITERAL.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)
        if path and _INCLUDE_GUARD.search(bare):
            self._guarded.add(path)
        lines, continued = [line_directive(file, 1)], False
        for number, (line, code) in enumerate(
            zip(text.split("\n"), bare.split("\n"), strict=True), 1
        ):
            directive = continued or code.lstrip().startswith("#")
            continued = directive and line.endswith("\\")
            found = _LOCAL_INCLUDE.match(line) if directive else None
            if found and path and (included := path.parent / found[1]).is_file():
                line = self._add(included.resolve(), including) + line[found.end() :]
            lines.append(line)
            if not directive:
                self.code.append((code, f"{file}:{number}"))
        return "\n".join(lines) + "\n"


def line_directive(path: Path | str, number: int) -> str:
    """A path may hold any bytes, so those that are not plain text become octal escapes."""
    spelled = re.sub(
        r'["\\\x00-\x1f\udc80-\udcff]',
        lambda found: f"\\{os.fsencode(found[0])[0]:03o}",
        str(path),
    )
    return f'#line {number} "{spelled}"'
