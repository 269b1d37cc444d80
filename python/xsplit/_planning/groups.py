"""The launch that reads a batch's shared prefixes, beside the one that reads its private parts.

A group is a request whose queries are its members'. Groups run on the tallest kernel and are bound
by arithmetic, and private parts by memory. So the device divides its SMs between the two.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from .._problem.prefixes import least_saved_keys
from .._problem.problem import Problem
from .._problem.shapes import Shape, group_size
from .._spec import prefixes as spec
from .._spec.cache_formats import FORMATS
from .._spec.prefixes import Entry, Group, Header
from .._spec.targets import Costs
from .kernels import Kernel, resident_teams, row_tiles
from .layout import Groups, Layout, Pass, Route
from .merge import merge_ways
from .rules import Balanced, Schedule, ceil_div
from .schedule import Extent, Line, Queries, passes_of, split_batch
from .scratch import Scratch, most_slots

# With these a key's score or visibility depends on the query's position, which a group has not.
_BY_POSITION = frozenset({"window", "seq_starts", "draft_mask", "rel_bias", "alibi_slopes"})

# An SM's time for a full pass of a group's keys, over that for as many private keys. By operator,
# and by whether the cache is narrower than 16 bits. Fitted on an H100 and an H200.
_PACE = {
    ("decode", False): 1.95,
    ("decode", True): 2.3,
    ("mla_decode", False): 0.7,
    ("mla_decode", True): 1.4,
}
_START_BYTES = 10 << 20  # of private keys, that stand for the slower start of a tall kernel


def _beside(groups: Groups, private: Kernel, shape: Shape) -> Groups:
    kernel = groups.route.kernel
    blocks = shape.kv_heads * groups.route.row_tiles
    pace = _PACE[shape.operator, FORMATS[shape.cache].element.bits < 16]
    return groups._replace(
        room=private.blocks,
        team_room=ceil_div(blocks * private.blocks_per_sm, kernel.blocks_per_sm),
        pace=round(spec.PACE_UNIT * pace),
        start=spec.PACE_UNIT * _START_BYTES // (shape.kv_heads * shape.key_bytes * spec.GRAIN),
    )


def with_groups(
    problem: Problem,
    kernels: Sequence[Kernel],
    schedule: Schedule,
    plain: Layout,
    costs: Costs,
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
    first = problem.tokens + plain.split_limit * plain.split_slots
    tokens = range(first, first + spec.LEVELS * members)
    slots = tokens.stop + teams * held
    if slots > most_slots(shape) or len(plain.rounds) > 1:
        return plain
    # A limit of one split would mean that requests are dealt whole.
    route = Route(kernel, schedule, range(len(tokens) + 1), across, teams, held, max(2, teams))
    groups = Groups(route, tokens)
    if kernel.runs_beside and teams > 1:
        groups = _beside(groups, plain.tallest.kernel, shape)
    return replace(
        plain,
        scratch=Scratch.of(shape, spec.PARTS * problem.tokens, slots),
        merges=True,
        token_slots=1,
        merge_ways=max(plain.merge_ways, merge_ways(shape, problem.tokens, teams, costs)),
        groups=groups,
    )


class SharedPart(NamedTuple):
    owner: int  # the request through whose table it is read
    keys: range
    tokens: list[int]


class Sharing(NamedTuple):
    """What a search found, read on the host. It has no groups where sharing does not pay."""

    private_from: list[int]  # of each request
    groups: list[SharedPart]
    work: list[int]  # the header's three counts of grains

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
        work = values[Header.SHARED : Header.WORDS] * bool(groups)
        return cls(values[Header.WORDS + Entry.PRIVATE :: Entry.WORDS][:batch], groups, work)

    @property
    def shared_keys(self) -> int:
        return sum(len(group.keys) for group in self.groups)


def allot(layout: Layout, sharing: Sharing) -> tuple[Route, Route]:
    """The routes of the groups and of the private parts, with the teams that each gets."""
    assert layout.groups
    (route, _, room, team_room, pace, start), private = layout.groups, layout.tallest
    private = replace(private, split_tiles=0)
    if not team_room:
        return route, private
    (shared, attended, others), batch = sharing.work, len(sharing.private_from)
    groups, in_passes = len(sharing.groups), attended // route.pass_tokens
    # A pass of few rows is bound by memory, and takes two thirds of a full one's time.
    own = (max(2 * shared // 3, in_passes) + spec.RESTART_GRAINS * groups) * pace + start
    total = own + spec.PACE_UNIT * (others + spec.RESTART_GRAINS * batch)
    # With as many teams for each pass, none restarts, and a group's passes meet their keys in L2.
    passes = groups * max(1, ceil_div(in_passes, max(1, shared)))
    step = passes if 2 * passes <= route.teams and passes * total <= own * route.teams else 1
    nearest = (own * route.teams // step + total // 2) // total * step
    teams = max(1, nearest - step * (nearest >= route.teams))
    left = max(1, (room - teams * team_room) // layout.grid(private)[0])
    if left < private.teams and not layout.deals(private):
        even = private.even_teams or private.teams
        if left < even:
            even = left - left % batch * (spec.EVENED_SHARE * (left % batch) <= left)
        private = replace(private, teams=left, even_teams=even)
    return replace(route, teams=teams), private


def grouped_passes(
    problem: Problem, layout: Layout, requests: Sequence[Queries], sharing: Sharing
) -> list[Pass]:
    """A group's passes count their request on from the batch, and their tokens within the group."""
    route, private = allot(layout, sharing)
    starts = zip(requests, sharing.private_from, strict=True)
    parts = [Queries(tokens, Extent(begin, extent.end)) for (tokens, extent), begin in starts]
    passes = list(replace(layout, routes=(private,)).passes(problem, parts))

    line, not_causal = [], problem.having(causal=False)
    for index, (_, keys, members) in enumerate(sharing.groups, problem.batch):
        whole = Queries(range(len(members)), Extent(keys.start, keys.stop))
        line += [(index, p) for p in passes_of(not_causal, whole, route.pass_tokens, whole.tokens)]
    extents, kernel = [part.extent for _, part in line], route.kernel
    shared = Line.of(route.schedule, extents, kernel.tile, route.teams, kernel.gap, in_passes=True)
    batch = split_batch(route.schedule, extents, kernel.tile, shared)
    return passes + [
        Pass(index, part.tokens, route, splits, Counter())
        for (index, part), splits in zip(line, batch, strict=True)
    ]
