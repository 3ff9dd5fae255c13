"""A kernel with its template's arguments chosen, as the core compiles it."""

import dataclasses
from functools import cache

from smalt import _core
from smalt._kernel.arguments import lay_out
from smalt._kernel.signature import SPELLINGS, Member, Signature
from smalt._kernel.source import Text, line_directive

# A dtype or a number for each of the template's parameters, up to the last that was given.
TemplateArguments = tuple[str | int, ...]
# The numbers of inputs and outputs of each Network's model.
ModelSizes = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Instance:
    kernel: _core.CustomKernel
    members: list[Member]
    offsets: list[int]
    size: int


def instantiate(
    source: Text, signature: Signature, arguments: TemplateArguments, sizes: ModelSizes
) -> Instance:
    # What it reads from elsewhere may have changed since it was last loaded.
    may_differ = _core.may_read_other_files(source.main, dict(source.headers))
    return (_instantiate if may_differ else _instantiate_once)(source, signature, arguments, sizes)


def _instantiate(
    source: Text, signature: Signature, arguments: TemplateArguments, sizes: ModelSizes
) -> Instance:
    chosen = {p.name: str(value) for p, value in zip(signature.parameters, arguments, strict=False)}
    members = [
        dataclasses.replace(m, dtype=chosen.get(m.dtype, m.dtype)) for m in signature.members
    ]
    offsets, size = lay_out(members)
    name = signature.name
    if signature.parameters:
        spelled = (SPELLINGS[a][0] if isinstance(a, str) else str(a) for a in arguments)
        name += f"<{', '.join(spelled)}>"
    conditions = [f"sizeof(::{name}) == {size}"]
    conditions += [
        f"smalt::is_same<smalt::Plain<decltype(::{name}::{member.name})>, {_type_of(member)}>"
        for member in members
        if not member.network
    ]
    checks = {
        " && ".join(conditions): "declare each argument in the struct itself, with no macro, "
        "base class or alignas"
    }
    networks = [pair for pair in zip(members, offsets, strict=True) if pair[0].network]
    for (member, _), (inputs, outputs) in zip(networks, sizes, strict=True):
        wanted = f"smalt::Network<{inputs}, {outputs}>"
        checks[f"smalt::is_same<smalt::Plain<decltype(::{name}::{member.name})>, {wanted}>"] = (
            f"the model given for {member.name} needs a {wanted}"
        )
    file, _, line = signature.position.rpartition(":")
    confirmation = "".join(
        f'\n{line_directive(file, int(line))}\nstatic_assert({condition}, "{remedy}");'
        for condition, remedy in checks.items()
    )
    views = [
        _core.ViewMember(member.name, offset, member.rank, member.writable, member.is_output)
        for member, offset in zip(members, offsets, strict=True)
        if member.is_view
    ]
    kernel = _core.CustomKernel(
        name.replace("smalt::", ""),
        f"::{name}",
        source.main + confirmation,
        dict(source.headers),
        views,
        [_core.NetworkMember(signature.describe(member), offset) for member, offset in networks],
    )
    return Instance(kernel, members, offsets, size)


# Compiled code is never unloaded, so loading one file twice must not load it twice.
_instantiate_once = cache(_instantiate)


def _type_of(member: Member) -> str:
    if member.is_random:
        return "smalt::RandomSource"
    element = SPELLINGS[member.dtype][0]
    if not member.is_view:
        return element
    element = element if member.writable else f"const {element}"
    rank = member.rank
    return f"smalt::StridedView<{element}, {rank}>" if rank else f"smalt::View<{element}>"
