"""Picks a backend by device capability: the native wheel, then Triton, then torch."""

import warnings
from functools import cache
from typing import NamedTuple

import torch

from .._errors import BackendError, FallbackWarning
from .._planning.kernels import Kernel
from .._problem.shapes import Shape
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


class Choice(NamedTuple):
    backend: Backend
    kernels: tuple[Kernel, ...]
    passed_over: tuple[str, ...]  # why each faster backend cannot serve


@cache
def choose(shape: Shape, device: torch.device, name: str | None) -> Choice:
    facts = drivers.facts_for(device)
    by_speed = ["torch"] if facts == CPU else [native_name(facts), "triton", "torch"]
    reasons: list[str] = []
    for candidate in [name] if name else by_speed:
        try:
            backend = backend_on(candidate, device)
            return Choice(backend, backend.kernels(shape), tuple(reasons))
        except BackendError as error:
            reasons.append(f"backend {candidate!r} cannot serve this: {error}")
    raise BackendError("; ".join(reasons))


@cache
def warn_once(backend: str, passed_over: tuple[str, ...]) -> None:
    if passed_over:
        message = f"xsplit is using the slower {backend!r} backend. {'. '.join(passed_over)}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
