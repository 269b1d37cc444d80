"""The `triton` backend: portable kernels from an arch wheel, or else compiled on first use.

Nothing imports Triton until a kernel has to be compiled or interpreted.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from ..._errors import BackendError
from ..._planning.kernels import Kernel, split_kernels, split_variants, target_of
from ..._planning.launch import Step
from ..._problem.shapes import Shape
from ..._spec.targets import CPU, Target
from ..._spec.variants.triton import constants_of, merge_variants
from ..._spec.variants.variant import Variant
from .. import drivers, wheels
from ..drivers.base import Function, Launcher
from .base import KernelBackend, Submit

# Triton appends two pointers to scratch of its own, which these kernels do not use.
_TRITON_SCRATCH = bytes(16)


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _require_triton(why: str) -> None:
    if find_spec("triton") is not None:
        return
    # Both distributions hold the module `triton`, and the plain one would overwrite ROCm's.
    remedy = (
        "install `triton-rocm` from the index that this torch came from"
        if torch.version.hip
        else "run `pip install triton`"
    )
    raise BackendError(f"{why}, and Triton is not installed; {remedy}")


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

        self.submit: Callable[[Sequence[Any], bytes], None] = interpreter.submit

    def origin(self, variants: Sequence[Variant]) -> str:
        return "Triton's interpreter"

    def probe(self, variant: Variant) -> None:
        """It loads nothing."""

    def bind(self, step: Step) -> tuple[Variant, tuple[int, int], bytes]:
        return step.variant, step.grid, step.scalars


class _Gpu:
    """Runs variants through the vendor's driver, from the wheel where it has them."""

    def __init__(self, device: torch.device, target: Target) -> None:
        self._target = target
        self._driver = drivers.driver_for(device)
        self._compiled: dict[str, Function] = {}
        self.submit: Callable[[Sequence[Any], bytes], None] = self._driver.submit

    def _from_wheel(self, variant: Variant) -> Function:
        wheel = wheels.find(self._target.arch, "triton")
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
        try:
            handle = self._driver.load(image, entry, shared)
        except BackendError as error:
            raise BackendError(
                f"the GPU's driver did not load {variant.name} as Triton compiled it ({error}); "
                "install a newer driver, or a release of Triton that matches this one"
            ) from error
        return Function(handle, variant.threads, shared, constants_of(variant).overlaps)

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

    def probe(self, variant: Variant) -> None:
        """Raises BackendError unless it loads, from the wheel or from the compiler."""
        self._function(variant)

    def bind(self, step: Step) -> Launcher:
        return self._function(step.variant), step.grid, step.scalars + _TRITON_SCRATCH


class TritonBackend(KernelBackend):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        self._facts = drivers.facts_for(device)
        self.target = target_of(self._facts)
        self._device = _Interpreter() if self._facts == CPU else _Gpu(device, self.target)

    def kernels(self, shape: Shape) -> tuple[Kernel, ...]:
        # While dispatch can still fall back, find missing kernels, and a driver that refuses
        # Triton's code. A merge shows that soonest, since it is the quickest to compile.
        self.describe(shape)
        self._device.probe(merge_variants(self.target)[0])
        return split_kernels(self.name, self._facts, shape)

    def describe(self, shape: Shape) -> str:
        splits = split_variants(self.name, self.target, shape)
        return self._device.origin([*merge_variants(self.target), *splits])

    def bind(self, steps: Sequence[Step]) -> Submit:
        return partial(self._device.submit, [self._device.bind(step) for step in steps])
