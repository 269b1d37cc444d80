"""Predicts how a call runs on a named device, with no GPU and no wheel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._errors import BackendError
from .._problem.checks.scalars import MAX_ROWS, integer
from .._problem.problem import Operands, Problem
from .._problem.shapes import Shape, SparseShape
from .._spec.targets import DeviceFacts
from .choices import Options
from .groups import Sharing, grouped_passes
from .kernels import split_kernels, target_of
from .launch import Launch, Launches
from .layout import Pass, Route
from .plan import Plan, check_fits, make_plan
from .schedule import Extent, Queries, Split, dense_extent
from .stored import Choices


@dataclass(frozen=True)
class Explanation:
    plan: Plan
    launch: Launch
    passes: list[Pass]
    passed_over: str  # why the native backend does not serve, if it does not
    sharing: Sharing | None = None  # where the batch is read in groups

    @property
    def spread_tiles(self) -> int:
        return sum(each.spread.total() for each in self.passes)

    @property
    def splits(self) -> list[list[Split]]:
        """Of each request's last query, over the keys that it reads alone."""
        own = list({each.request: each.splits for each in self.passes}.values())
        return own[: len(self.sharing.private_from)] if self.sharing else own

    @property
    def tiles_by_team(self) -> Counter[int]:
        tiles: Counter[int] = Counter()
        for each in (each for each in self.passes if each.route == self.route):
            tiles.update(each.spread)
            for split in () if each.spread else each.splits:
                tiles[split.team] += max(1, len(split.tiles) + len(split.extra_tiles))
        return tiles

    @property
    def route(self) -> Route:
        """Equal counts of queries have only one, besides that of any groups."""
        return self.passes[0].route

    @property
    def grid(self) -> tuple[int, int]:
        return self.launch.layout.grid(self.route)

    @property
    def live_blocks(self) -> int:
        return len(self.tiles_by_team) * self.grid[0]

    @property
    def balance(self) -> float:
        """The mean work of the blocks that run at once, over the busiest block's. 1 is even."""
        tiles = self.tiles_by_team.values()
        at_once = min(len(tiles), max(1, self.route.kernel.blocks // self.grid[0]))
        return min(1.0, sum(tiles) / at_once / max(tiles))


def explain(
    facts: DeviceFacts,
    shape: Shape,
    options: Options,
    lens: Sequence[int],
    q_len: int = 1,
    window: int | None = None,
    max_keys: int | None = None,
    extra: int = 0,
    sharing: Sharing | None = None,
) -> Explanation:
    """`max_keys` is what the table or the main list addresses; by default the longest request."""
    target = target_of(facts)
    try:
        backend, kernels, passed_over = (
            target.backend,
            split_kernels(target.backend, facts, shape),
            "",
        )
    except BackendError as why:
        backend, kernels, passed_over = "triton", split_kernels("triton", facts, shape), str(why)
    rows = integer("the number of query tokens", len(lens) * q_len, 1, MAX_ROWS)
    max_keys = max_keys or max(1, *lens)
    choices = Choices(shape, facts, backend, options.policy, options.rule, rows, max_keys + extra)
    plan = make_plan(choices, kernels)
    sparse = isinstance(shape, SparseShape)
    problem = Problem(
        shape,
        torch.device("meta"),
        len(lens),
        rows,
        q_len,
        max_keys,
        extra,
        lengths_known=sparse and set(lens) == {max_keys},
        window=window,
        causal=not sparse,
    )
    if sharing:
        problem = problem.having(features=frozenset(["prefixes", *["window"] * bool(window)]))
        check_fits(plan, problem)
    # Strides reach only the steps' scalars, so any aligned tensor can stand in.
    blank = torch.empty(1, 1, 1, shape.head_dim, dtype=shape.dtype, device=problem.device)
    given = Operands(blank, blank, prefixes=blank if sharing else None)
    launch = Launches(plan, target, problem, given, blank).launch(problem, given)
    extents = [Extent(0, n, extra) if sparse else dense_extent(n, q_len, 0, window) for n in lens]
    requests = [Queries(range(i * q_len, (i + 1) * q_len), e) for i, e in enumerate(extents)]
    if sharing and sharing.groups and launch.layout.groups:
        passes = grouped_passes(problem, launch.layout, requests, sharing)
        return Explanation(plan, launch, passes, passed_over, sharing)
    return Explanation(plan, launch, list(launch.layout.passes(problem, requests)), passed_over)
