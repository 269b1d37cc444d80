"""Compiles a variant, with no GPU. The wheel build and the JIT both come here."""

import re
import subprocess
import tempfile
from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ..._spec import abi
from ..._spec.cache_formats import NVFP4
from ..._spec.manifest import Resources
from ..._spec.targets import Target
from ..._spec.variants import text_hash
from ..._spec.variants.triton import Constants, constants_of
from ..._spec.variants.triton_small import SMALL_KERNELS
from ..._spec.variants.variant import Variant
from .args import FIELDS, Args
from .find_prefixes import xsplit_find_prefixes
from .merge import xsplit_merge
from .merge_states import xsplit_merge_states
from .split import xsplit_split
from .write_kv import xsplit_write_kv
from .write_latents import xsplit_write_latents
from .write_nvfp4 import xsplit_write_nvfp4

KERNELS = {
    "split.py": xsplit_split,
    "merge.py": xsplit_merge,
    "write_kv.py": xsplit_write_kv,
    "write_nvfp4.py": xsplit_write_nvfp4,
    "write_latents.py": xsplit_write_latents,
    "merge_states.py": xsplit_merge_states,
    "find_prefixes.py": xsplit_find_prefixes,
}
TYPES = {"Q": "*i8", "q": "i64", "i": "i32", "I": "u32", "f": "fp32"}
_ALIGNMENT = 16
# ptxas may spill a little to use all it is allowed, and need no spill under a lower cap.
_REGISTER_CAPS = (255, 240, 216, 192)


class _Source(ASTSource):
    def hash(self) -> str:
        """Triton's cache does not see the struct's names, or the properties of `cfg`."""
        return f"{super().hash()}{text_hash('triton')}"


@dataclass(frozen=True)
class _Config:
    """The kernels' `cfg`. Triton takes only a constexpr, not a plain int, as part of a shape."""

    constants: Constants

    def __getattr__(self, name: str) -> tl.constexpr:
        return tl.constexpr(getattr(self.constants, name))


def fields_of(variant: Variant) -> tuple[abi.Field, ...]:
    small = SMALL_KERNELS.get(variant.source)
    return small.pointers + small.scalars if small else FIELDS


def for_each_field(variant: Variant, value_of: Callable[[abi.Field], Any]) -> Any:
    """Calls `value_of` once for each number in the variant's struct, in order."""
    fields = fields_of(variant)
    struct: Any = Args if fields is FIELDS else namedtuple("Args", [f.name for f in fields])  # type: ignore[misc]
    return struct(
        *(
            tuple(value_of(field) for _ in range(field.length))
            if field.length > 1
            else value_of(field)
            for field in fields
        )
    )


def _divisors(cfg: Constants) -> dict[str, int]:
    """What each field is a multiple of. Loads are only as wide as these prove they may be."""

    def strides(*tensors: str) -> list[str]:
        return [field.name for field in FIELDS if field.stride_of in tensors]

    bytes_aligned = ["q", "out", "scratch", "partial_lse_offset", "partial_out_offset"]
    divisors = dict.fromkeys(bytes_aligned, _ALIGNMENT)
    divisors |= dict.fromkeys([*strides("q", "out"), "value_dim"], _ALIGNMENT // 2)
    element = 1 if cfg.quantised else 2
    divisors |= dict.fromkeys(abi.CACHES, element if cfg.unaligned else _ALIGNMENT)
    if not cfg.unaligned:
        divisors |= dict.fromkeys(strides(*abi.CACHES), _ALIGNMENT // element)
    if cfg.nvfp4 and not cfg.unaligned:
        for name, dims in zip(abi.BLOCK_SCALES, (cfg.head_dim, cfg.value_dim), strict=True):
            row_bytes = NVFP4.record(dims).scale_bytes
            divisors |= dict.fromkeys([name, *strides(name)], gcd(_ALIGNMENT, row_bytes))
    return divisors


def _compile(target: Target, variant: Variant, stages: int, registers: int) -> Any:
    cfg = constants_of(variant)
    divisors = {} if variant.source in SMALL_KERNELS else _divisors(cfg)
    source = _Source(
        KERNELS[variant.source],
        {"args": for_each_field(variant, lambda field: TYPES[field.code]), "cfg": "constexpr"},
        {"cfg": _Config(cfg)},
        {(0, Args._fields.index(name)): [["tt.divisibility", n]] for name, n in divisors.items()},
    )
    options: dict[str, Any] = {
        "num_warps": variant.threads // target.wave_size,
        "num_stages": stages,
        # A peeled or unrolled tile must round as every other tile does.
        "enable_fp_fusion": False,
    }
    if target.backend == "hip":
        gpu = GPUTarget("hip", target.arch, target.wave_size)
        options["matrix_instr_nonkdim"] = 16
    else:
        gpu = GPUTarget("cuda", int(target.arch.removeprefix("sm_")), target.wave_size)
        options["maxnreg"] = registers
        if gpu.arch >= 90 and not cfg.wgmma:
            options["arch"] = "sm120"  # lowers products to mma.sync, for any of these GPUs
    kernel = triton.compile(source, target=gpu, options=options)
    if getattr(kernel.metadata, "global_scratch_size", 0):
        raise RuntimeError(f"{variant.name} needs Triton's global scratch, which xsplit omits")
    return kernel


def _register_caps(target: Target, variant: Variant) -> list[int]:
    most = target.sm_registers // (variant.threads * variant.blocks_per_sm) // 8 * 8
    caps = _REGISTER_CAPS if target.backend == "cuda" else _REGISTER_CAPS[:1]
    return list(dict.fromkeys(min(cap, most) for cap in caps))


def _number(pattern: str, report: str) -> int:
    found = re.search(pattern, report)
    if not found:
        raise RuntimeError(f"the compiler's report has no {pattern!r}")
    return int(found[1])


def _resources(target: Target, variant: Variant, kernel: Any) -> Resources:
    if target.backend == "hip":
        registers = _number(r"\.vgpr_count:\s+(\d+)", kernel.asm["amdgcn"])
        spill = _number(r"\.private_segment_fixed_size:\s+(\d+)", kernel.asm["amdgcn"])
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.kernel)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, spill = _number(r"REG:(\d+)", report), _number(r"STACK:(\d+)", report)
    return Resources(
        kernel.metadata.name,
        variant.threads,
        registers,
        dynamic_shared_bytes=kernel.metadata.shared,
        spill_bytes=spill,
        overlaps=constants_of(variant).overlaps,
    )


def build(target: Target, variant: Variant) -> tuple[bytes, Resources]:
    """For a wheel: a code object that does not spill, if there is one."""
    for registers in _register_caps(target, variant):
        kernel = _compile(target, variant, constants_of(variant).stages, registers)
        used = _resources(target, variant, kernel)
        if not used.spill_bytes:
            break
    return kernel.kernel, used


def jit(target: Target, variant: Variant) -> tuple[bytes, str, int]:
    """A code object, its entry and shared memory. Stages give way to fit; they change no bit."""
    for stages in range(constants_of(variant).stages, 0, -1):
        kernel = _compile(target, variant, stages, _register_caps(target, variant)[0])
        if kernel.metadata.shared <= target.block_shared_bytes:
            break
    return kernel.kernel, kernel.metadata.name, kernel.metadata.shared
