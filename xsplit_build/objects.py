"""Compiles code objects, holds each to its target's limits, and writes their manifest."""

import hashlib
import json
import tempfile
from dataclasses import asdict
from functools import cache
from pathlib import Path

from xsplit._spec import abi, manifest
from xsplit._spec.manifest import CodeObject, Manifest, Resources
from xsplit._spec.targets import Target
from xsplit._spec.variants import source_hash, variants, wheel_backends
from xsplit._spec.variants.variant import Variant
from xsplit._spec.version import VERSION

from . import BuildError
from .toolchain import toolchain_for

_SUFFIXES = {"cuda": "cubin", "hip": "hsaco"}
_RESERVED_SHARED_BYTES = {"cuda": 1024, "hip": 0}  # what the hardware adds to each block
_REGISTER_GRANULE = 8


def by_name(target: Target) -> dict[str, Variant]:
    return {
        f"{backend}/{variant.name}": variant
        for backend in wheel_backends(target)
        for variant in variants(target, backend)
    }


def resident_blocks(target: Target, used: Resources) -> int:
    """How many blocks fit on one SM or CU, by registers and shared memory."""
    registers = -(-used.registers // _REGISTER_GRANULE) * _REGISTER_GRANULE * used.threads
    shared = used.dynamic_shared_bytes + used.static_shared_bytes
    shared += _RESERVED_SHARED_BYTES[target.backend]
    return min(target.sm_registers // max(1, registers), target.sm_shared_bytes // max(1, shared))


def check_fit(target: Target, variant: Variant, used: Resources) -> None:
    name = f"{variant.backend}/{variant.name} for {target.name}"
    shared = used.dynamic_shared_bytes + used.static_shared_bytes
    # Triton assembles a twin with another ptxas than its target, and it is never timed.
    if used.spill_bytes and (target.shipped or variant.backend != "triton"):
        raise BuildError(f"{name} spills {used.spill_bytes} bytes to local memory")
    if shared > target.block_shared_bytes:
        raise BuildError(
            f"{name} needs {shared} bytes of shared memory, over {target.block_shared_bytes}"
        )
    if (fit := resident_blocks(target, used)) < variant.blocks_per_sm:
        raise BuildError(
            f"{name} declares {variant.blocks_per_sm} blocks an SM, but only {fit} fit "
            f"({used.registers} registers a thread, {shared} bytes of shared memory)"
        )


@cache
def _stamp(target: Target, backend: str) -> str:
    """Equal while a backend's sources, compiler and compiler flags stay the same."""
    toolchain = toolchain_for(backend)
    flags = hashlib.sha256(Path(vars(toolchain)["__file__"]).read_bytes()).hexdigest()
    return f"{source_hash(target, backend)} {flags} {toolchain.identify(target)}"


def _record_path(variant: Variant, folder: Path) -> Path:
    return folder / f"{variant.backend}-{variant.name}.json"


def _up_to_date(target: Target, variant: Variant, folder: Path) -> CodeObject | None:
    path = _record_path(variant, folder)
    if not path.exists():
        return None
    record = json.loads(path.read_text())
    fresh = record["stamp"] == _stamp(target, variant.backend)
    return CodeObject.from_dict(record) if fresh and (folder / record["file"]).exists() else None


def compile_one(target: Target, variant: Variant, folder: Path) -> CodeObject:
    if built := _up_to_date(target, variant, folder):
        return built
    stamp = _stamp(target, variant.backend)
    with tempfile.TemporaryDirectory() as work:
        Path(work, "args.h").write_text(abi.c_header())
        image, used = toolchain_for(variant.backend).compile_variant(target, variant, Path(work))
    check_fit(target, variant, used)
    file = f"{variant.backend}-{variant.name}.{_SUFFIXES[target.backend]}"
    built = CodeObject(file, hashlib.sha256(image).hexdigest(), used)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / file).write_bytes(image)
    _record_path(variant, folder).write_text(json.dumps({"stamp": stamp, **asdict(built)}))
    return built


def write_manifest(target: Target, folder: Path) -> None:
    """Lists what is up to date, and removes code objects that no variant names any more."""
    kernels: dict[str, dict[str, CodeObject]] = {name: {} for name in wheel_backends(target)}
    for variant in by_name(target).values():
        if built := _up_to_date(target, variant, folder):
            kernels[variant.backend][variant.name] = built
    known = {_record_path(variant, folder).stem for variant in by_name(target).values()}
    for path in folder.glob(f"*.{_SUFFIXES[target.backend]}"):
        if path.stem not in known:
            path.unlink()
    layout = [f"{field.name}:{field.length}{field.code}" for field in abi.POINTERS + abi.SCALARS]
    hashes = {backend: source_hash(target, backend) for backend in kernels}
    described = Manifest(target.name, VERSION, layout, hashes, kernels)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / manifest.FILE_NAME).write_text(described.to_json())
    (folder / "__init__.py").write_text(f'"""xsplit\'s code objects for {target.arch}."""\n')
