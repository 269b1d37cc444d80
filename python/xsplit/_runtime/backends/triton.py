"""The `triton` backend: portable kernels from an arch wheel, or else compiled on first use.

Nothing imports Triton until a kernel has to be compiled or interpreted.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from ..._errors import BackendError
from ..._planning.grid import Kernel, Launch
from ..._planning.rules import Balanced, ceil_div
from ..._problem.problem import Operands, Problem
from ..._problem.shapes import Shape, kernel_key
from ..._spec import abi
from ..._spec.formats import HALF_DTYPES
from ..._spec.targets import CPU, TARGETS, DeviceFacts, Target
from ..._spec.variants import triton as table
from ..._spec.variants.variant import Variant
from .. import drivers as _drivers
from .. import wheels as _wheels
from ..drivers.base import Function, Launcher
from .arguments import runner, scalar_fields
from .base import Runner

# Triton appends two pointers to scratch of its own, which these kernels do not use.
_TRITON_SCRATCH = bytes(16)


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _require_triton(why: str) -> None:
    if find_spec("triton") is None:
        raise BackendError(f"{why}, and Triton is not installed; run `pip install triton`")


def _target(facts: DeviceFacts) -> Target:
    # The interpreter takes tilings that use no instruction of one vendor's own.
    return TARGETS["gfx942"] if facts == CPU else table.target_of(facts.arch)


def triton_kernels(facts: DeviceFacts, shape: Shape) -> tuple[Kernel, ...]:
    """The same ahead of time and by JIT. The device need not be present."""
    if shape.dtype not in HALF_DTYPES:
        raise BackendError(f"it needs bfloat16 or float16 queries, and these are {shape.dtype}")
    serving = table.split_variants(_target(facts), kernel_key(shape))
    return tuple(Kernel.of(variant, facts.sm_count) for variant in serving)


def _likely_splits(problem: Problem, launch: Launch) -> int:
    """How many splits of a row the merge should read at once."""
    if isinstance(launch.schedule, Balanced):
        # Those of an even batch, or as many as the rows leave threads for.
        return max(ceil_div(launch.teams, problem.batch), min(launch.teams, 4 * launch.merge_ways))
    # From the rule alone, since it fixes the order of the sum.
    return ceil_div(launch.schedule.max_chunks, 4)


class _Interpreter:
    """Runs variants on the CPU."""

    def __init__(self) -> None:
        if not _interpreting():
            raise BackendError(
                "it needs tensors on a GPU, and these are on the CPU; to run its kernels there "
                "slowly, start Python with TRITON_INTERPRET=1"
            )
        _require_triton("TRITON_INTERPRET is set")
        from ..._kernels.triton import interpreter

        self.submit: Callable[[Sequence[Launcher], bytes], None] = interpreter.submit

    def origin(self, variants: Sequence[Variant]) -> str:
        return "Triton's interpreter"

    def bind(self, variant: Variant, grid: tuple[int, int]) -> Launcher:
        return variant, grid


class _Gpu:
    """Runs variants through the vendor's driver, from the wheel where it has them."""

    def __init__(self, device: torch.device, target: Target) -> None:
        self._target = target
        self._driver = _drivers.driver_for(device)
        self._compiled: dict[str, Function] = {}
        self.submit: Callable[[Sequence[Launcher], bytes], None] = self._driver.submit

    def _from_wheel(self, variant: Variant) -> Function:
        wheel = _wheels.find(self._target.arch, "triton")
        if not wheel.has("triton", variant.name):
            raise BackendError(f"{variant.name} is not in {wheel.target.wheel}")
        return wheel.load(self._driver, "triton", variant.name)

    def _require_jit(self, why: BackendError) -> None:
        _require_triton(str(why))
        if _interpreting():
            raise BackendError(f"{why}, and Triton cannot compile while TRITON_INTERPRET is set")

    def _compile(self, variant: Variant) -> Function:
        try:
            from ..._kernels.triton.compiler import jit

            image, entry, shared = jit(self._target, variant)
        except Exception as error:  # Triton's errors have no common base
            raise BackendError(
                f"Triton could not compile {variant.name} for {self._target.arch} ({error}); "
                "install another release of triton, or pass backend='torch'"
            ) from error
        handle = self._driver.load(image, entry, shared)
        return Function(handle, variant.threads, shared, table.constants_of(variant).overlaps)

    def _function(self, variant: Variant) -> Function:
        if variant.name not in self._compiled:
            try:
                return self._from_wheel(variant)
            except BackendError as why:
                self._require_jit(why)
            self._compiled[variant.name] = self._compile(variant)
        return self._compiled[variant.name]

    def origin(self, variants: Sequence[Variant]) -> str:
        """Raises BackendError where they can be neither loaded nor compiled."""
        try:
            for variant in variants:
                self._from_wheel(variant)
        except BackendError as why:
            self._require_jit(why)
            return f"JIT, since {why}"
        return f"ahead of time, from {self._target.wheel}"

    def bind(self, variant: Variant, grid: tuple[int, int]) -> Launcher:
        return self._driver.bind(self._function(variant), grid)


class TritonBackend:
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        self._facts = _drivers.facts_for(device)
        self._target = _target(self._facts)
        self._device = _Interpreter() if self._facts == CPU else _Gpu(device, self._target)

    def kernels(self, shape: Shape) -> tuple[Kernel, ...]:
        kernels = triton_kernels(self._facts, shape)
        # Finds kernels that cannot be had while dispatch can still fall back.
        self.describe(shape)
        return kernels

    def describe(self, shape: Shape) -> str:
        splits = table.split_variants(self._target, kernel_key(shape))
        return self._device.origin([*table.merge_variants(self._target), *splits])

    def _bind_split(
        self, problem: Problem, launch: Launch, operands: Operands, fields: abi.Scalars
    ) -> Launcher:
        serving = table.split_variants(self._target, kernel_key(problem.shape))
        variant = next(v for v in serving if v.name == launch.kernel.name)
        flags = {name for bit, name in enumerate(abi.FLAGS) if fields["flags"] >> bit & 1}  # type: ignore[operator]
        variant = table.adapted(
            variant,
            unaligned="unaligned" in flags,
            fnuz="main_fnuz" in flags or "extra_fnuz" in flags,
            biased=operands.rel_bias is not None or operands.alibi_slopes is not None,
            tree=operands.draft_mask is not None,
        )
        return self._device.bind(variant, launch.grid)

    def _bind_merge(self, problem: Problem, launch: Launch) -> Launcher:
        """Blocks over one token's columns, and over tokens; the kernel strides over the rest."""
        ways = _likely_splits(problem, launch)
        merges = table.merge_variants(self._target)
        variant = next((v for v in merges if table.constants_of(v).ways >= ways), merges[-1])
        shape = problem.shape
        across = shape.q_heads * ceil_div(shape.value_dim, table.constants_of(variant).dims)
        resident = variant.blocks_per_sm * self._facts.sm_count
        return self._device.bind(variant, (across, min(problem.tokens, ceil_div(resident, across))))

    def prepare(self, problem: Problem, launch: Launch, operands: Operands, out: Tensor) -> Runner:
        fields = scalar_fields(problem, launch, operands, out)
        scalars = abi.pack_scalars(fields) + _TRITON_SCRATCH
        launchers = [self._bind_split(problem, launch, operands, fields)]
        if launch.merges:
            launchers.append(self._bind_merge(problem, launch))
        return runner(partial(self._device.submit, launchers), operands, scalars)
