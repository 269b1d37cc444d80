"""The `cuda` and `hip` backends: hand-written kernels from an arch wheel."""

from functools import partial
from math import gcd

from torch import Tensor

from ..._errors import BackendError
from ..._planning.grid import MERGE_COLUMN_DIMS, Kernel, Launch
from ..._planning.rules import ceil_div
from ..._problem.problem import Operands, Problem
from ..._problem.shapes import Shape, kernel_key
from ..._spec import abi
from ..._spec.targets import Target
from ..._spec.variants import variants
from ..._spec.variants.variant import MERGE
from .. import wheels as _wheels
from ..drivers.base import Driver, Launcher
from .arguments import runner, scalar_fields
from .base import Runner


def native_kernels(target: Target, shape: Shape, sm_count: int) -> tuple[Kernel, ...]:
    """What the wheel of `target` has for `shape`. It need not be installed."""
    key = kernel_key(shape)
    serving = [v for v in variants(target, target.backend) if key in v.serves]
    if not serving:
        raise BackendError(
            f"{target.wheel} has no {key.operator} kernel for {key.dtype} queries on a "
            f"{key.cache} cache with widths {key.head_dim}/{key.value_dim}"
        )
    return tuple(Kernel.of(v, sm_count) for v in sorted(serving, key=lambda v: v.rows))


class NativeBackend:
    def __init__(self, name: str, driver: Driver) -> None:
        self.name = name
        self._driver = driver
        self._wheel = _wheels.find(driver.facts.arch, name)
        known = {v.name: v for v in variants(self._wheel.target, name)}
        self._finishers = {v.name: known[v.finisher] for v in known.values() if v.finisher}
        merges = (v for v in known.values() if v.name.startswith(MERGE))
        self._merges = sorted(merges, key=lambda v: v.blocks_per_sm)
        # Loading one kernel now finds a driver that is too old while dispatch can still fall back.
        self._wheel.load(driver, name, MERGE)

    def kernels(self, shape: Shape) -> tuple[Kernel, ...]:
        kernels = native_kernels(self._wheel.target, shape, self._driver.facts.sm_count)
        for kernel in kernels:
            self._wheel.load(self._driver, self.name, kernel.name)
            if kernel.folds:
                self._wheel.load(self._driver, self.name, self._finishers[kernel.name].name)
        return kernels

    def describe(self, shape: Shape) -> str:
        return f"ahead of time, from {self._wheel.target.wheel}"

    def _bind(self, name: str, grid: tuple[int, int]) -> Launcher:
        return self._driver.bind(self._wheel.load(self._driver, self.name, name), grid)

    def _bind_merge(self, problem: Problem, launch: Launch) -> Launcher:
        """Blocks over one token's columns, and over tokens; the kernel strides over the rest."""
        columns = problem.shape.q_heads * problem.shape.value_dim // MERGE_COLUMN_DIMS
        for merge in self._merges:
            across = ceil_div(columns * launch.merge_ways, merge.threads)
            tokens = max(1, merge.blocks_per_sm * self._driver.facts.sm_count // across)
            if tokens >= problem.tokens:
                break
        return self._bind(merge.name, (across, min(problem.tokens, tokens)))

    def _bind_finisher(self, problem: Problem, launch: Launch) -> Launcher:
        """Blocks over one request's output, and over splits; the kernel strides over the rest."""
        finisher, shape = self._finishers[launch.kernel.name], problem.shape
        row_tiles = ceil_div(shape.q_heads * problem.max_q_len, finisher.rows)
        across = row_tiles * shape.value_dim // finisher.dims
        resident = max(1, finisher.blocks_per_sm * self._driver.facts.sm_count // across)
        down = problem.batch * launch.split_limit
        if down > resident:
            # A stride with no factor of the batch deals a long request's splits to many blocks.
            down = next(n for n in range(resident, 0, -1) if gcd(n, problem.batch) == 1)
        return self._bind(finisher.name, (across, down))

    def prepare(self, problem: Problem, launch: Launch, operands: Operands, out: Tensor) -> Runner:
        scalars = abi.pack_scalars(scalar_fields(problem, launch, operands, out))
        launchers = [self._bind(launch.kernel.name, launch.grid)]
        if launch.spread_limit:
            launchers.append(self._bind_finisher(problem, launch))
        if launch.merges:
            launchers.append(self._bind_merge(problem, launch))
        return runner(partial(self._driver.submit, launchers), operands, scalars)
