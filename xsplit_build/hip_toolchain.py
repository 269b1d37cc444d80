"""ROCm's clang, or upstream's. Neither the HIP headers nor the ROCm runtime is needed."""

import os
import re
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from xsplit._spec import abi
from xsplit._spec.manifest import Resources
from xsplit._spec.sources import SOURCES
from xsplit._spec.targets import Target
from xsplit._spec.variants.variant import Variant

from . import BuildError, MissingCompilerError
from .toolchain import Compiled, define_flags, run

_OLDEST = 20  # the first release with gfx950
_NEWEST_LOOKED_FOR = 30
_COMPANIONS = ("lld", "llvm-readelf", "llvm-objdump")
_ADVICE = (
    f"Install ROCm 7 and set ROCM_PATH, or LLVM {_OLDEST} or newer (on Debian, "
    "`apt install clang-22 lld-22 llvm-22`); HIP_CLANG_PATH names a folder to take clang from"
)


def _candidates() -> Iterator[str | None]:
    folder = os.environ.get("HIP_CLANG_PATH") or None
    yield shutil.which(
        "clang", path=folder or f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/llvm/bin"
    )
    for release in range(_NEWEST_LOOKED_FOR, _OLDEST - 1, -1):
        yield shutil.which(f"clang-{release}", path=folder)
    yield shutil.which("clang", path=folder)


@cache
def _compiler() -> tuple[Path, str]:
    """The first clang that will do, and its version."""
    reasons = []
    for clang in dict.fromkeys(Path(found).resolve() for found in _candidates() if found):
        folder = clang.parent
        found = re.search(r".*clang version (\d+).*", run([clang, "--version"]))
        if not found or int(found[1]) < _OLDEST:
            reasons.append(f"{clang} is too old")
        elif missing := [tool for tool in _COMPANIONS if not (folder / tool).exists()]:
            reasons.append(f"{folder} lacks {' and '.join(missing)}")
        else:
            return clang, found[0]
    raise MissingCompilerError(f"{'; '.join(reasons) or 'clang was not found'}. {_ADVICE}.")


def llvm_tool(name: str) -> Path:
    """The compiler, or a tool from its folder."""
    clang, _ = _compiler()
    return clang if name == "clang" else clang.with_name(name)


def identify(target: Target) -> str:
    return _compiler()[1]


def _resources(hsaco: Path, threads: int) -> Resources:
    notes = run([llvm_tool("llvm-readelf"), "--notes", hsaco])

    def number(key: str) -> int:
        if found := re.search(rf"\.{key}: +(\d+)", notes):
            return int(found[1])
        raise BuildError(f"the metadata of {hsaco.name} gives no {key}")

    return Resources(
        abi.ENTRY,
        threads,
        registers=number("vgpr_count"),  # the accumulation registers included
        dynamic_shared_bytes=0,
        static_shared_bytes=number("group_segment_fixed_size"),
        spill_bytes=max(number("private_segment_fixed_size"), 4 * number("vgpr_spill_count")),
    )


def compile_variant(target: Target, variant: Variant, work: Path) -> Compiled:
    hsaco = work / "out.hsaco"
    warnings = run(
        [
            *(llvm_tool("clang"), "-x", "hip", "-std=c++20", "-O3", "-Wall", "-Wextra"),
            # Fused only where the source says so: variants of one family must round alike.
            "-ffp-contract=off",
            *(f"--offload-arch={target.compiler_arch}", "--offload-device-only"),
            *("--no-gpu-bundle-output", "-nogpuinc", "-nogpulib"),
            # A format that ROCm 6 and 7 both load, and no symbol that depends on a path.
            *("-mcode-object-version=5", "-fuse-cuid=none"),
            *(f"-I{work}", f"-I{SOURCES}", *define_flags(variant)),
            *(SOURCES / "hip" / variant.source, "-o", hsaco),
        ]
    )
    return Compiled(hsaco.read_bytes(), _resources(hsaco, variant.threads), warnings.strip())
