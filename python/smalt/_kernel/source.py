"""A kernel's file as one self-contained text, which is also what the compile cache is keyed by."""

import json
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
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once\b")
_END_OF_BRANCH = re.compile(r"\s*#\s*(else|elif|endif)\b.*(?<!\\)$")


@dataclass
class Source:
    """A file, with those that it includes by a relative path put in place."""

    lines: list[str] = field(default_factory=list)  # For compilers, with #line directives.
    code: list[tuple[str, str]] = field(default_factory=list)  # Bare lines, and their "file:line".
    _files: list[Path] = field(default_factory=list)

    def add(self, path: Path, including: tuple[Path, ...] = ()) -> None:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        bare = _COMMENT_OR_LITERAL.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)
        if path not in self._files:
            self._files.append(path)
        once = any(map(_PRAGMA_ONCE.match, bare.split("\n")))
        if once:
            guard = f"SMALT_INCLUDED_{self._files.index(path)}"
            self.lines += [f"#ifndef {guard}", f"#define {guard}"]
        self.lines.append(line_directive(path, 1))
        continued = False
        for number, (line, code) in enumerate(
            zip(text.split("\n"), bare.split("\n"), strict=True), 1
        ):
            directive = continued or code.lstrip().startswith("#")
            continued = directive and line.endswith("\\")
            included = _local_include(path, line) if directive else None
            if included:
                if included not in (*including, path):
                    self.add(included, (*including, path))
            else:
                self.lines.append("" if _PRAGMA_ONCE.match(code) else line)
            # A branch that is not taken skips the #line directives in it, but counts its lines.
            if included or (_END_OF_BRANCH.match(code) and not continued):
                self.lines.append(line_directive(path, number + 1))
            if not directive:
                self.code.append((code, f"{path}:{number}"))
        if once:
            self.lines.append("#endif")


def line_directive(path: Path | str, number: int) -> str:
    return f"#line {number} {json.dumps(str(path), ensure_ascii=False)}"


def _local_include(path: Path, line: str) -> Path | None:
    found = _LOCAL_INCLUDE.match(line)
    return (
        (path.parent / found[1]).resolve() if found and (path.parent / found[1]).is_file() else None
    )
