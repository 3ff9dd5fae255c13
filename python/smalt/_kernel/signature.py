"""Reads the kernels' names and members from their source.

C++ cannot list a struct's members, and a machine with a GPU may have no host compiler. This reads
only declarations; the compiler then confirms what it concluded.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from smalt._kernel.source import Source

# Each dtype's name in the kernel language, then its other spellings.
SPELLINGS = {
    "float16": ("smalt::Half",),
    "bfloat16": ("smalt::BFloat16",),
    "float32": ("float",),
    "float64": ("double",),
    "int8": ("smalt::i8", "signed char", "int8_t"),
    "int16": ("smalt::i16", "short", "int16_t"),
    "int32": ("smalt::i32", "int", "int32_t"),
    "int64": ("smalt::i64", "long", "int64_t"),
    "uint8": ("smalt::u8", "unsigned char", "uint8_t"),
    "uint16": ("smalt::u16", "unsigned short", "uint16_t"),
    "uint32": ("smalt::u32", "unsigned", "unsigned int", "uint32_t"),
    "uint64": ("smalt::u64", "unsigned long", "uint64_t", "size_t"),
    "bool": ("bool",),
}
_DTYPES = {s.removeprefix("smalt::"): dtype for dtype, all_ in SPELLINGS.items() for s in all_}
_CALL_OPERATOR = re.compile(r"\boperator \( \) \( (const )?Group\b")
_VIEW = re.compile(r"(View|StridedView|Output) < (?P<element>[^,]*)( , (?P<rank>\d))? >")
_NETWORK = re.compile(r"Network < (.+) , (.+) >")
_NOT_DATA = re.compile(r"(static|static_assert|using|typedef|friend|template|enum|struct|class)\b")


@dataclass(frozen=True)
class Member:
    name: str
    dtype: str  # Or the name of a template parameter.
    is_view: bool
    writable: bool
    rank: int = 0  # Of a StridedView.
    is_output: bool = False
    is_random: bool = False  # A RandomSource, which is a view of its state.
    network: tuple[str, ...] = ()  # A Network's numbers of inputs and outputs, as written.


@dataclass(frozen=True)
class Parameter:
    """Of a template. A type comes from the arrays, and a number from a keyword."""

    name: str
    dtype: str | None  # Of a number.
    has_default: bool

    @property
    def is_type(self) -> bool:
        return self.dtype is None


@dataclass(frozen=True)
class Signature:
    name: str  # With its namespaces.
    position: str  # "file:line"
    parameters: tuple[Parameter, ...]
    members: tuple[Member, ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(member.name for member in self.members)})"

    def describe(self, part: Member | Parameter) -> str:
        return f"{self.name}'s argument {part.name!r}"


@dataclass
class _Statement:
    """What precedes a semicolon or a pair of braces, and the statements between the braces."""

    position: str
    tokens: list[str] = field(default_factory=list)
    body: "list[_Statement] | None" = None

    @property
    def text(self) -> str:
        """The tokens, a space apart, less attributes and the namespaces of types."""
        text = re.sub(
            r"\[ \[.*?\] \] |^((public|private|protected) : )+", "", " ".join(self.tokens)
        )
        return text if text.startswith("namespace") else re.sub(r"(\w+ :: )+", "", text)


def read_signature(source: Source, path: str, name: str | None) -> Signature:
    """Of the kernel called `name`, or of the only one."""
    kernels = {found[0]: found for found in _kernels(_parse(source), "", {})}
    chosen = [key for key in kernels if name in (None, key, key.rpartition("::")[2])]
    if len(chosen) == 1:
        return _signature(*kernels[chosen[0]])
    if not kernels:
        raise ValueError(
            f"{path} has no kernel; define a struct with "
            "`void operator()(smalt::Group& group) const`"
        )
    problem = "has several kernels" if chosen else f"has no kernel {name!r}"
    raise ValueError(f"{path} {problem}; give one of these as `name`: {', '.join(kernels)}")


def _parse(source: Source) -> list[_Statement]:
    top: list[_Statement] = []
    enclosing: list[tuple[_Statement, list[_Statement]]] = []
    statements, current = top, None
    for code, position in source.code:
        for token in re.findall(r"\w+|::|\S", code):
            if token == "}":
                if not enclosing:
                    raise ValueError(f"{position}: this '}}' closes nothing")
                statements, current = enclosing.pop()[1], None
                continue
            if current is None and token == "," and statements:  # As in `int a{}, b{};`.
                current = statements[-1]
            elif current is None:
                statements.append(current := _Statement(position))
            if token == "{":
                enclosing.append((current, statements))
                statements = current.body = []
            if token in "{;":
                current = None
            else:
                current.tokens.append(token)
    if enclosing:
        raise ValueError(f"{enclosing[-1][0].position}: a '{{' in this block is never closed")
    return top


def _kernels(
    statements: list[_Statement], prefix: str, aliases: dict[str, str]
) -> Iterator[tuple[str, _Statement, dict[str, str]]]:
    for statement in statements:
        _note_alias(statement, aliases)
        if statement.body is None:
            continue
        if space := re.fullmatch(r"(?:inline )?namespace ?(.*)", statement.text):
            inner = space[1].replace(" ", "") + "::" * bool(space[1])
            yield from _kernels(statement.body, prefix + inner, aliases)
        elif (
            struct := re.search(r"\b(?:struct|class) (\w+)( final)?( : .*)?$", statement.text)
        ) and any(_CALL_OPERATOR.search(inner.text) for inner in statement.body):
            yield prefix + struct[1], statement, dict(aliases)


def _note_alias(statement: _Statement, aliases: dict[str, str]) -> None:
    found = re.fullmatch(r"using (?P<name>\w+) = (?P<type>.+)", statement.text) or re.fullmatch(
        r"typedef (?P<type>.+) (?P<name>\w+)", statement.text
    )
    if found:
        aliases[found["name"]] = _expand(found["type"], aliases)


def _expand(text: str, aliases: dict[str, str]) -> str:
    return " ".join(aliases.get(token, token) for token in text.split())


def _signature(name: str, struct: _Statement, aliases: dict[str, str]) -> Signature:
    template = re.match(r"template < (.*) > (struct|class)", struct.text)
    declared = template[1].split(" , ") if template else []
    parameters = tuple(_parameter(text, struct.position, aliases) for text in declared)
    types = tuple(p.name for p in parameters if p.is_type and not p.has_default)
    aliases |= {parameter: parameter for parameter in types}
    members: list[Member] = []
    for statement in struct.body or ():
        _note_alias(statement, aliases)
        declaration = _without_initialisers(statement.text)
        if _CALL_OPERATOR.search(declaration) and re.match(
            r"(const )?(View|StridedView|Output|Network) <", declaration
        ):
            raise ValueError(f"{statement.position}: a ';' is missing after this member")
        if (
            declaration
            and not _NOT_DATA.match(declaration)
            and not re.search(r"\(|\boperator\b", declaration)
        ):
            members += _members(declaration, statement.position, types, aliases)
    for parameter in types:
        if not any(member.is_view and member.dtype == parameter for member in members):
            raise ValueError(
                f"{struct.position}: no array gives {name}'s template parameter {parameter} a "
                f"value; use it in a View<{parameter}>, or give it a default"
            )
    return Signature(name, struct.position, parameters, tuple(members))


def _parameter(declaration: str, position: str, aliases: dict[str, str]) -> Parameter:
    declared, equals, _ = declaration.partition(" =")
    spelled, _, name = declared.rpartition(" ")
    dtype = _DTYPES.get(_expand(spelled, aliases), "")
    if "int" in dtype or dtype == "bool":
        return Parameter(name, dtype, bool(equals))
    if spelled not in ("class", "typename") and not equals:
        raise ValueError(
            f"{position}: cannot give the template parameter `{declared}` from Python; make it a "
            "type, an integer or a bool, or give it a default"
        )
    return Parameter(name, None, bool(equals))


def _without_initialisers(text: str) -> str:
    kept, depth, skipping = [], 0, False
    for token in text.split():
        depth += (token == "(") - (token == ")")
        if depth == 0 and token in "=,":
            skipping = token == "="
        if not skipping:
            kept.append(token)
    return " ".join(kept)


def _members(
    declaration: str, position: str, parameters: tuple[str, ...], aliases: dict[str, str]
) -> list[Member]:
    parts = re.fullmatch(r"(.+?) (\w+(?: , \w+)*)", declaration)
    spelled = _expand(parts[1], aliases).removeprefix("const ") if parts else ""
    if parts and spelled == "RandomSource":
        return [Member(n, "uint64", True, False, is_random=True) for n in parts[2].split(" , ")]
    if parts and (network := _NETWORK.fullmatch(spelled)):
        return [
            Member(n, "", False, False, network=network.groups()) for n in parts[2].split(" , ")
        ]
    view = _VIEW.fullmatch(spelled)
    words = (view["element"] if view else spelled).split()
    element = " ".join(word for word in words if word != "const")
    dtype = element if element in parameters else _DTYPES.get(element)
    if not parts or not dtype:
        written = re.sub(r" ?([<\[]) | (?=[>\],*])", r"\1", declaration)
        raise ValueError(
            f"{position}: cannot pass `{written}` from Python; a kernel's members must be numbers "
            "(float, double, int, smalt::i64, bool, ...), smalt::Views of them with any rank "
            "as a digit, a smalt::RandomSource or a smalt::Network<inputs, outputs>"
        )
    writable = bool(view) and "const" not in words
    rank, is_output = int((view and view["rank"]) or 0), spelled.startswith("Output")
    return [Member(n, dtype, bool(view), writable, rank, is_output) for n in parts[2].split(" , ")]
