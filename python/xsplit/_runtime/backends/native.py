"""The `cuda` and `hip` backends: hand-written kernels from an arch wheel."""

from collections.abc import Sequence
from functools import cache, partial

from ..._planning.kernels import Kernel, native_variants, split_kernels
from ..._planning.launch import Step
from ..._problem.shapes import Shape, kernel_key
from ..._spec.variants.variant import MERGE
from .. import wheels
from ..drivers.base import Driver
from .base import KernelBackend, Submit


class NativeBackend(KernelBackend):
    def __init__(self, name: str, driver: Driver) -> None:
        self.name = name
        self._driver = driver
        self._wheel = wheels.find(driver.facts.arch, name)
        self.target = self._wheel.target
        self._load = cache(partial(self._wheel.load, driver, name))
        # Loading one kernel now finds a driver that is too old while dispatch can still fall back.
        self._load(MERGE)

    def kernels(self, shape: Shape) -> tuple[Kernel, ...]:
        # All that a call may launch, since loading takes far longer than planning a new size.
        key, own = kernel_key(shape), native_variants(self.target)
        finishers = tuple(v.folding.finisher for v in own.values() if key in v.serves and v.folding)
        for name, variant in own.items():
            if key in variant.serves or MERGE in name or name.startswith(finishers):
                self._load(name)
        return split_kernels(self.name, self._driver.facts, shape, self.target)

    def describe(self, shape: Shape) -> str:
        return f"ahead of time, from {self.target.wheel}"

    def bind(self, steps: Sequence[Step]) -> Submit:
        load = self._load
        launchers = [(load(step.variant.name), step.grid, step.scalars) for step in steps]
        return partial(self._driver.submit, launchers)
