"""The `cuda` and `hip` backends: hand-written kernels from an arch wheel."""

from collections.abc import Sequence
from functools import partial

from ..._planning.kernels import Kernel, split_kernels, split_variants
from ..._planning.launch import Step
from ..._problem.shapes import Shape
from ..._spec.variants.variant import MERGE
from .. import wheels
from ..drivers.base import Driver, Function
from .base import KernelBackend, Submit


class NativeBackend(KernelBackend):
    def __init__(self, name: str, driver: Driver) -> None:
        self.name = name
        self._driver = driver
        self._wheel = wheels.find(driver.facts.arch, name)
        self.target = self._wheel.target
        # Loading one kernel now finds a driver that is too old while dispatch can still fall back.
        self._load(MERGE)

    def _load(self, kernel: str) -> Function:
        return self._wheel.load(self._driver, self.name, kernel)

    def kernels(self, shape: Shape) -> tuple[Kernel, ...]:
        for variant in split_variants(self.name, self.target, shape):
            self._load(variant.name)
            if variant.folding:
                self._load(variant.folding.finisher)
        return split_kernels(self.name, self._driver.facts, shape, self.target)

    def describe(self, shape: Shape) -> str:
        return f"ahead of time, from {self.target.wheel}"

    def bind(self, steps: Sequence[Step]) -> Submit:
        launchers = [self._driver.bind(self._load(s.kernel), s.grid, s.scalars) for s in steps]
        return partial(self._driver.submit, launchers)
