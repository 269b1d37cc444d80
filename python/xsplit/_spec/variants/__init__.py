"""The table of variants, which drives the build, dispatch, tests and the support matrix."""

import hashlib
from functools import cache
from importlib import import_module

from ..._kernels import SOURCES
from .. import abi
from ..targets import Target
from .variant import Variant


@cache
def variants(target: Target, backend: str) -> tuple[Variant, ...]:
    """What `backend` contributes to the wheel of `target`."""
    return tuple(import_module(f"{__package__}.{backend}").variants(target))


def wheel_backends(target: Target) -> tuple[str, ...]:
    return (target.backend, "triton")


@cache
def source_hash(target: Target, backend: str) -> str:
    """Changes with anything that a built code object and the core must agree on."""
    digest = hashlib.sha256(abi.c_header().encode())
    digest.update(repr(variants(target, backend)).encode())
    for path in sorted([*(SOURCES / backend).rglob("*"), *(SOURCES / "common").rglob("*")]):
        if path.is_file() and not path.name.startswith(".") and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()
