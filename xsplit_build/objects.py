"""Compiles code objects, holds each to its target's limits, and writes their manifest."""

import hashlib
import json
import os
import sys
import tempfile
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from xsplit._spec import abi, manifest
from xsplit._spec.manifest import CodeObject, Manifest, Resources
from xsplit._spec.targets import HOPPER, Target
from xsplit._spec.variants import generated_headers, source_hash, variants, wheel_backends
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


def _name(target: Target, variant: Variant) -> str:
    return f"{variant.backend}/{variant.name} for {target.name}"


def _complain(message: str) -> None:
    """Of code that is right but may be slow, which must not stop a user with another compiler."""
    if os.environ.get("CI"):
        raise BuildError(message)
    print(f"warning: {message}", file=sys.stderr)


def check_fit(target: Target, variant: Variant, used: Resources) -> None:
    name = _name(target, variant)
    shared = used.dynamic_shared_bytes + used.static_shared_bytes
    if shared > target.block_shared_bytes:
        raise BuildError(
            f"{name} needs {shared} bytes of shared memory, over {target.block_shared_bytes}"
        )
    if used.spill_bytes:
        _complain(f"{name} spills {used.spill_bytes} bytes to local memory")
    if (fit := resident_blocks(target, used)) < variant.blocks_per_sm:
        _complain(
            f"{name} declares {variant.blocks_per_sm} blocks an SM, but only {fit} fit "
            f"({used.registers} registers a thread, {shared} bytes of shared memory)"
        )


def _review(target: Target, variant: Variant, used: Resources, warnings: str) -> None:
    check_fit(target, variant, used)
    if warnings:
        _complain(f"the compiler says of {_name(target, variant)}:\n{warnings}")


@cache
def _stamp(target: Target, backend: str) -> str:
    """Equal while a backend's sources, its compiler and the way that it is called stay the same."""
    callers = ("objects.py", "toolchain.py", f"{backend}_toolchain.py")
    digest = hashlib.sha256(repr(target).encode())
    for name in callers:
        digest.update(Path(__file__).with_name(name).read_bytes())
    compiler = toolchain_for(backend).identify(target)
    return f"{source_hash(target, backend)} {digest.hexdigest()} {compiler}"


def _record_path(variant: Variant, folder: Path) -> Path:
    return folder / f"{variant.backend}-{variant.name}.json"


def up_to_date(target: Target, variant: Variant, folder: Path) -> CodeObject | None:
    path = _record_path(variant, folder)
    if not path.exists():
        return None
    record = json.loads(path.read_text())
    fresh = record["stamp"] == _stamp(target, variant.backend)
    return CodeObject.from_dict(record) if fresh and (folder / record["file"]).exists() else None


def compile_one(target: Target, variant: Variant, folder: Path) -> CodeObject:
    if built := up_to_date(target, variant, folder):
        # What a user's build let pass must still fail in CI.
        record = json.loads(_record_path(variant, folder).read_text())
        _review(target, variant, built.resources, record["warnings"])
        return built
    stamp = _stamp(target, variant.backend)
    with tempfile.TemporaryDirectory() as work:
        for name, text in generated_headers().items():
            Path(work, name).write_text(text)
        toolchain = toolchain_for(variant.backend)
        image, used, warnings = toolchain.compile_variant(target, variant, Path(work))
    _review(target, variant, used, warnings)
    file = f"{variant.backend}-{variant.name}.{_SUFFIXES[target.backend]}"
    built = CodeObject(file, hashlib.sha256(image).hexdigest(), used)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / file).write_bytes(image)
    record = {"stamp": stamp, "warnings": warnings, **asdict(built)}
    _record_path(variant, folder).write_text(json.dumps(record))
    return built


def _as_launched(target: Target, variant: Variant, built: CodeObject) -> CodeObject:
    """A twin's block claims the share of an SM that it has on its card, so that no more fit."""
    if target.shipped or not variant.serves:
        return built
    reserved = _RESERVED_SHARED_BYTES[target.backend]
    own = built.resources.dynamic_shared_bytes + reserved
    claim = own * HOPPER.sm_shared_bytes // target.sm_shared_bytes - reserved
    return replace(built, resources=replace(built.resources, dynamic_shared_bytes=claim))


def write_manifest(target: Target, folder: Path) -> None:
    """Lists what is up to date, and removes code objects that no variant names any more."""
    kernels: dict[str, dict[str, CodeObject]] = {name: {} for name in wheel_backends(target)}
    for variant in by_name(target).values():
        if built := up_to_date(target, variant, folder):
            kernels[variant.backend][variant.name] = _as_launched(target, variant, built)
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
