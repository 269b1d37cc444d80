"""Binds the small kernels, and remembers their calls by signature.

They are written once, in Triton, so they serve under every backend but `torch`. A `backend` that
is passed to these modules is strict: where its kernel cannot run, the call raises.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress
from operator import itemgetter
from struct import Struct
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._errors import BackendError
from .._planning.choices import BACKENDS, environment_fingerprint, read_environment
from .._planning.launch import Step
from .._planning.small import SmallLaunch
from .._problem.checks.scalars import choice
from .._spec.variants.triton import small_variant
from . import dispatch
from .backends.base import KernelBackend
from .call_cache import SignatureCache

T = TypeVar("T")
Run = Callable[[Sequence[int]], None]  # takes the addresses of a call's tensors

signatures: SignatureCache[Any] = SignatureCache()


def wants_kernel(device: torch.device, backend: str | None) -> bool:
    if backend is None and device.type == "cuda":
        backend = choice("XSPLIT_BACKEND", read_environment().backend or "triton", BACKENDS)
    return backend not in (None, "torch")


def bind(
    launch: SmallLaunch | None, names: Sequence[str], device: torch.device, backend: str | None
) -> Run | None:
    """None asks for the torch form. `names` are those of the call's tensors, in their order."""
    if not wants_kernel(device, backend):
        return None
    if launch is None:
        if backend:
            raise BackendError("no kernel serves tensors of these sizes, strides or dtypes")
        return None
    try:
        triton = dispatch.backend_on("triton", device)
        assert isinstance(triton, KernelBackend)
        variant = small_variant(triton.target, launch.kernel)
        submit = triton.bind([Step(variant, launch.grid, launch.scalars)])
    except BackendError as error:
        if backend:
            raise
        dispatch.warn_once("torch", (f"{launch.kernel.name} has no kernel: {error}",))
        return None
    absent_as_zeros = "".join("Q" if name in names else "8x" for name in launch.pointers)
    pack = Struct(f"<{absent_as_zeros}").pack
    in_order = itemgetter(*(names.index(name) for name in launch.pointers if name in names))
    return lambda addresses: submit(pack(*in_order(addresses)))


@lru_cache(maxsize=256)
def _places(types: tuple[type, ...]) -> tuple[list[bool], list[bool]]:
    tensors = [issubclass(each, Tensor) for each in types]
    return tensors, [not is_tensor for is_tensor in tensors]


def prepare(
    make: Callable[[Any, str | None], T], call: tuple[Any, ...], backend: str | None
) -> tuple[T, list[int]]:
    """What `make(call, backend)` gave for this signature, and the addresses of its tensors."""
    types = tuple(map(type, call))
    tensors, others = _places(types)
    plain = (make, backend, types, environment_fingerprint(), *compress(call, others))
    return signatures.get(plain, tuple(compress(call, tensors)), make, call, backend)
