"""nvcc."""

import os
import re
import shutil
from pathlib import Path

from xsplit._spec import abi
from xsplit._spec.manifest import Resources
from xsplit._spec.sources import SOURCES
from xsplit._spec.targets import HOPPER, Target
from xsplit._spec.variants.variant import Variant

from . import MissingCompilerError
from .toolchain import Compiled, define_flags, run

_OLDEST = (12, 8)  # the first release with sm_120
_ADVICE = (
    f"Install the CUDA Toolkit, {_OLDEST[0]}.{_OLDEST[1]} or newer (no GPU or driver is needed), "
    "and put its nvcc on PATH or set CUDA_HOME"
)


def _nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    folders = [f"{home}/bin"] if home else [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    if found := shutil.which("nvcc", path=os.pathsep.join(folders)):
        return found
    raise MissingCompilerError(f"nvcc was not found{f' in {home}/bin' if home else ''}. {_ADVICE}.")


def identify(target: Target) -> str:
    found = re.search(r"release (\d+)\.(\d+), (\S+)", run([_nvcc(), "--version"]))
    if not found or (int(found[1]), int(found[2])) < _OLDEST:
        raise MissingCompilerError(f"{_nvcc()} is too old. {_ADVICE}.")
    return f"nvcc {found[3]}"


def _total(pattern: str, text: str) -> int:
    return sum(map(int, re.findall(pattern, text)))


def compile_variant(target: Target, variant: Variant, work: Path) -> Compiled:
    virtual = target.compiler_arch.replace("sm_", "compute_")
    real = target.compiler_arch if target.shipped else HOPPER.compiler_arch
    report = run(
        [
            *(_nvcc(), "-cubin", "-std=c++20", "-O3", "-Xptxas=-v"),
            # Fused only where the source says so: variants of one family must round alike.
            "-fmad=false",
            f"-gencode=arch={virtual},code={real}",
            *("--keep", f"--keep-dir={work}", f"-I{work}", f"-I{SOURCES}", *define_flags(variant)),
            *(SOURCES / "cuda" / variant.source, "-o", work / "out.cubin"),
        ]
    )
    ptx = next(work.glob("*.ptx")).read_text()
    shared = _total(r"xsplit_dynamic_shared_bytes = (\d+)", ptx)
    if variant.serves:
        # Blocks that launch early go wherever they fit, and an SM with one too many ends late.
        shared = max(shared, target.sm_shared_bytes // (variant.blocks_per_sm + 1))
    resources = Resources(
        abi.ENTRY,
        variant.threads,
        registers=_total(r"Used (\d+) registers", report),
        dynamic_shared_bytes=shared,
        static_shared_bytes=_total(r"(\d+) bytes smem", report),
        spill_bytes=_total(r"(\d+) bytes (?:stack frame|spill stores)", report),
        overlaps="griddepcontrol.wait" in ptx,
    )
    warnings = re.findall(r".*(?:\bwarning\b|Potential Performance Loss).*", report)
    return Compiled((work / "out.cubin").read_bytes(), resources, "\n".join(warnings))
