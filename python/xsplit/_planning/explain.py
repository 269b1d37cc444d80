"""Predicts how a call runs on a named device, with no GPU and no wheel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._problem.problem import Problem
from .._problem.shapes import Shape, SparseShape
from .._runtime.backends.native import native_kernels
from .._spec.targets import DeviceFacts, target_for
from .choices import Options
from .grid import Launch
from .plan import Plan, launch_for
from .policies import kernels_for, schedule_for
from .schedule import Extent, Split, dense_extent, line_tiles


@dataclass(frozen=True)
class Explanation:
    plan: Plan
    launch: Launch
    splits: list[list[Split]]  # of each request
    spread_tiles: int  # the length of the line if it is spread, else 0

    @property
    def tiles_by_team(self) -> Counter[int]:
        if line := self.spread_tiles:
            teams = min(line, self.launch.teams)
            return Counter({t: (t + 1) * line // teams - t * line // teams for t in range(teams)})
        tiles: Counter[int] = Counter()
        for split in (split for own in self.splits for split in own):
            tiles[split.team] += max(1, len(split.tiles) + len(split.extra_tiles))
        return tiles

    @property
    def live_blocks(self) -> int:
        return len(self.tiles_by_team) * self.launch.grid[0]

    @property
    def balance(self) -> float:
        """The mean work of the blocks that run at once, over the busiest block's. 1 is even."""
        tiles = self.tiles_by_team.values()
        at_once = min(len(tiles), max(1, self.launch.kernel.blocks // self.launch.grid[0]))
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
) -> Explanation:
    """`max_keys` is what the table or the main list addresses; by default the longest request."""
    target = target_for(facts.arch)
    assert target is not None
    kernels = kernels_for(
        options.policy, options.rule, native_kernels(target, shape, facts.sm_count)
    )
    schedule = options.rule or schedule_for(options.policy, shape, kernels)
    rows, max_keys = len(lens) * q_len, max_keys or max(1, *lens)
    plan = Plan(
        shape, facts, target.backend, options.policy, schedule, kernels, rows, max_keys + extra
    )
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
    )
    launch = launch_for(plan, problem)
    extents = [Extent(0, n, extra) if sparse else dense_extent(n, q_len, 0, window) for n in lens]
    spread_tiles = line_tiles(extents, launch.kernel.tile) if launch.spreads(extents) else 0
    return Explanation(plan, launch, launch.splits_of(extents), spread_tiles)
