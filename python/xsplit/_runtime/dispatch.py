"""Picks the first backend with kernels for a shape and its features: native, Triton or torch."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from .._errors import BackendError, FallbackWarning
from .._planning.kernels import Kernel, split_variants
from .._problem.shapes import Shape
from .._spec.operators import argument_name
from .._spec.targets import CPU, DeviceFacts
from . import drivers
from .backends.base import Backend
from .backends.native import NativeBackend
from .backends.torch_split import TorchBackend
from .backends.triton import TritonBackend


def native_name(facts: DeviceFacts) -> str:
    return "hip" if facts.arch.startswith("gfx") else "cuda"


@cache
def backend_on(name: str, device: torch.device) -> Backend:
    facts = drivers.facts_for(device)
    if name == "torch":
        return TorchBackend(facts)
    if name == "triton":
        return TritonBackend(device)
    if facts == CPU or name != native_name(facts):
        vendor = {"cuda": "NVIDIA", "hip": "AMD"}[name]
        raise BackendError(f"it needs tensors on an {vendor} GPU, and these are on {facts.name}")
    return NativeBackend(name, drivers.driver_for(device))


def honouring(
    backend: Backend, shape: Shape, kernels: Sequence[Kernel], features: frozenset[str]
) -> tuple[Kernel, ...]:
    """Those of `kernels` that declare all of `features`. Raises BackendError if there is none."""
    declared = {v.name: v.features for v in split_variants(backend.name, backend.target, shape)}
    lacks = {kernel: features.difference(declared[kernel.name]) for kernel in kernels}
    if fewest := min(lacks.values(), key=len):
        names = sorted({argument_name(shape.operator, feature) for feature in fewest})
        raise BackendError(f"its kernels for this shape do not honour {', '.join(names)}")
    return tuple(kernel for kernel in kernels if not lacks[kernel])


class Choice(NamedTuple):
    backend: Backend
    kernels: tuple[Kernel, ...]
    passed_over: tuple[str, ...]  # why each faster backend cannot serve


@cache
def choose(
    shape: Shape, device: torch.device, name: str | None, features: frozenset[str] = frozenset()
) -> Choice:
    facts = drivers.facts_for(device)
    by_speed = ["torch"] if facts == CPU else [native_name(facts), "triton", "torch"]
    reasons: list[str] = []
    for candidate in [name] if name else by_speed:
        try:
            backend = backend_on(candidate, device)
            kernels = honouring(backend, shape, backend.kernels(shape), features)
            return Choice(backend, kernels, tuple(reasons))
        except BackendError as error:
            reasons.append(f"backend {candidate!r} cannot serve this: {error}")
    raise BackendError("; ".join(reasons))


@cache
def warn_once(backend: str, passed_over: tuple[str, ...]) -> None:
    if passed_over:
        message = f"xsplit is using the slower {backend!r} backend. {'. '.join(passed_over)}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
