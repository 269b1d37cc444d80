"""Reads what `find_prefixes` left, as kernels/common/prefixes.h does. It may be stale."""

import triton
import triton.language as tl

from ..._spec import abi
from ..._spec import prefixes as spec
from .args import Args, clamp

PARTS = tl.constexpr(spec.PARTS)
_UNSHARED = tl.constexpr(abi.Role.UNSHARED.value)


@triton.constexpr_function
def place(name: str) -> int:
    """Of a field like "Group.OWNER"."""
    record, field = name.split(".")
    return int(getattr(spec, record)[field])


@triton.jit
def entry_of(words: tl.tensor, request: tl.tensor) -> tl.tensor:
    return (
        words.to(tl.pointer_type(tl.int32)) + place("Header.WORDS") + request * place("Entry.WORDS")
    )


@triton.jit
def part_of(words: tl.tensor, request: tl.tensor, level: tl.tensor) -> tl.tensor:
    return entry_of(words, request) + place("Entry.PARTS") + level * place("Part.WORDS")


@triton.jit
def group_of(words: tl.tensor, batch: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The members follow the last group."""
    return entry_of(words, batch) + number * place("Group.WORDS")


@triton.jit
def count_groups(args: Args) -> tl.tensor:
    header = args.prefixes.to(tl.pointer_type(tl.int32))
    return clamp(tl.load(header + place("Header.GROUPS"), args.role != _UNSHARED, 0), args.batch)


@triton.jit
def line_requests(args: Args, cfg: tl.constexpr) -> tl.tensor:
    return count_groups(args) if cfg.grouped else args.batch


@triton.jit
def member(args: Args, token: tl.tensor) -> tl.tensor:
    """The call's own token that a group's token stands for."""
    members = group_of(args.prefixes, args.batch, args.batch)
    own = tl.load(members + tl.minimum(token - args.first_group_token, args.group_tokens - 1))
    return clamp(own, args.tokens - 1)
