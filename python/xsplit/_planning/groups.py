"""The line of a batch that shares prefixes: each request's private part, and then the groups.

A group is a request whose queries are its members'. One tall kernel takes the whole line, so that
shared and private keys fill the GPU together. The device picks this route or the plain one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._problem.prefixes import least_saved_keys
from .._problem.problem import Problem
from .._problem.shapes import group_size
from .._spec import prefixes as spec
from .._spec.prefixes import Entry, Group, Header
from .kernels import Kernel, resident_teams, row_tiles
from .layout import Layout, Pass, Route
from .rules import Balanced, Schedule
from .schedule import Extent, Queries, passes_of, split_batch
from .scratch import Scratch, most_slots

# With these a key's score or visibility depends on the query's position, which a group has not.
_BY_POSITION = frozenset({"window", "seq_starts", "draft_mask", "rel_bias", "alibi_slopes"})


def with_groups(
    problem: Problem, kernels: Sequence[Kernel], schedule: Schedule, plain: Layout
) -> Layout:
    """`plain` itself, where the host can tell that sharing would not help."""
    shape, kernel = problem.shape, max(kernels, key=lambda kernel: kernel.rows)
    across = row_tiles(kernel, shape)
    held = across * kernel.rows // group_size(shape)
    most_saved = (problem.batch - 1) * problem.max_keys
    if (
        not isinstance(schedule, Balanced)
        or problem.features & _BY_POSITION
        or held <= (1 if problem.ragged else problem.max_q_len)
        or most_saved <= least_saved_keys(shape, problem.device)
    ):
        return plain
    teams = resident_teams(kernel, shape)
    members = min(problem.tokens, problem.batch * min(problem.max_q_len, spec.MOST_QUERIES))
    tokens = problem.tokens + spec.LEVELS * members
    slots = tokens + teams * held
    if slots > most_slots(shape) or len(plain.rounds) > 1:
        return plain
    scratch = Scratch.of(shape, spec.PARTS * problem.tokens, max(slots, plain.scratch.slots(shape)))
    # A limit of one split would mean that requests are dealt whole.
    route = Route(kernel, schedule, range(tokens + 1), across, teams, held, max(2, teams))
    return plain._replace(
        scratch=scratch, merges=True, grouped=route, group_tokens=tokens - problem.tokens
    )


class SharedPart(NamedTuple):
    owner: int  # the request through whose table it is read
    keys: range
    tokens: list[int]


class Sharing(NamedTuple):
    """What a search found, read on the host. It has no groups where sharing does not pay."""

    private_from: list[int]  # of each request
    groups: list[SharedPart]

    @classmethod
    def read(cls, words: Tensor, batch: int) -> "Sharing":
        values = words.tolist()
        members, groups = values[spec.first_member_word(batch) :], []
        for number in range(values[Header.GROUPS]):
            own = values[spec.first_group_word(batch) + number * Group.WORDS :][: Group.WORDS]
            tokens = members[own[Group.PLACE] : own[Group.PLACE] + own[Group.TOKENS]]
            groups.append(
                SharedPart(own[Group.OWNER], range(own[Group.BEGIN], own[Group.END]), tokens)
            )
        return cls(values[Header.WORDS + Entry.PRIVATE :: Entry.WORDS][:batch], groups)

    @property
    def shared_keys(self) -> int:
        return sum(len(group.keys) for group in self.groups)


def grouped_passes(
    problem: Problem, route: Route, requests: Sequence[Queries], sharing: Sharing
) -> list[Pass]:
    """A group's passes count their request on from the batch, and their tokens within the group."""
    line: list[tuple[int, Queries]] = []

    def add(call: Problem, index: int, whole: Queries) -> None:
        line.extend(
            (index, part) for part in passes_of(call, whole, route.pass_tokens, whole.tokens)
        )

    for index, ((tokens, extent), begin) in enumerate(
        zip(requests, sharing.private_from, strict=True)
    ):
        add(problem, index, Queries(tokens, Extent(begin, extent.end)))
    for index, (_, keys, members) in enumerate(sharing.groups, problem.batch):
        whole = Queries(range(len(members)), Extent(keys.start, keys.stop))
        add(problem.having(causal=False), index, whole)
    extents, kernel = [part.extent for _, part in line], route.kernel
    batch = split_batch(route.schedule, extents, kernel.tile, route.teams, kernel.gap, extents)
    return [
        Pass(index, part.tokens, route, splits, 0)
        for (index, part), splits in zip(line, batch, strict=True)
    ]
