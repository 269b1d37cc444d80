"""The table of variants, which drives the build, dispatch, tests and the support matrix."""

import hashlib
from functools import cache
from importlib import import_module
from pathlib import Path

from .. import abi
from ..sources import SOURCES
from ..targets import Target
from .variant import Variant

_SPEC = Path(__file__).parents[1]


@cache
def variants(target: Target, backend: str) -> tuple[Variant, ...]:
    """What `backend` contributes to the wheel of `target`."""
    return tuple(import_module(f"{__package__}.{backend}").variants(target))


def wheel_backends(target: Target) -> tuple[str, ...]:
    return (target.backend, "triton")


def generated_headers() -> dict[str, str]:
    """What native sources may include besides each other, by file name."""
    return {"args.h": abi.c_header()}


def macros(variant: Variant) -> dict[str, int | str]:
    """A native variant's constants, as its `config` headers read them."""
    dtypes = {f"k{key.dtype.title()}" for key in variant.serves}
    shape: dict[str, int | str] = {
        "ROWS": variant.rows,
        "TILE": variant.tile,
        "GAP": variant.gap,
        "SPREAD_BYTES": variant.spread_bytes,
        "TAKES_GROUPS": int(variant.takes_groups),
        "FORM": f"k{variant.form.title()}",
        "QUERIES": dtypes.pop() if len(dtypes) == 1 else "kEither",
        "THREADS": variant.threads,
        "BLOCKS_PER_SM": variant.blocks_per_sm,
    }
    return {f"XSPLIT_{name}": value for name, value in (shape | variant.defines).items()}


def _source_files(backend: str) -> list[Path]:
    if backend == "triton":
        # Its kernels import constants and properties from these tables.
        patterns = ("abi.py", "prefixes.py", "*formats.py", "variants/triton*.py")
        tables = [path for pattern in patterns for path in _SPEC.glob(pattern)]
        return [*sorted(tables), *sorted((SOURCES / backend).rglob("*.py"))]
    return [path for name in ("common", backend) for path in sorted((SOURCES / name).rglob("*"))]


@cache
def text_hash(backend: str) -> str:
    """Of every file that a backend's kernels can include or import."""
    digest = hashlib.sha256(repr(generated_headers()).encode())
    for path in _source_files(backend):
        if path.is_file() and not path.name.startswith("."):
            digest.update(f"{path.parent.name}/{path.name}".encode() + path.read_bytes())
    return digest.hexdigest()


@cache
def source_hash(target: Target, backend: str) -> str:
    """Changes with anything that a built code object and the core must agree on."""
    constants = [(variant, macros(variant)) for variant in variants(target, backend)]
    return hashlib.sha256(f"{text_hash(backend)} {constants}".encode()).hexdigest()
