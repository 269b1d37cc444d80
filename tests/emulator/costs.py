"""Rewrites the tables of docs/amd.md from the kernels in build/.

PYTHONPATH=tests python -m emulator.costs
"""

import re
from collections import Counter
from dataclasses import replace
from itertools import groupby

import pytest

from xsplit._gate import Sparse, Subject
from xsplit._runtime import dispatch, wheels
from xsplit._runtime.call import forget_signatures
from xsplit._spec.targets import KIB, TARGETS
from xsplit._spec.variants import variants
from xsplit._spec.variants.native_keys import FORMATS
from xsplit_build import ROOT, hip_toolchain, markdown
from xsplit_build.wheels import kernel_folder

from . import driver
from .cases import AMD_TARGETS, CPU, FEW_CUS, gpu, spec_for

PAGE = ROOT / "docs" / "amd.md"
_KEYS = 512
# Nominal bytes a second and peak clock of the MI300X and the MI355X.
_PEAKS = {"gfx942": (5.3e12, 2.1e9), "gfx950": (8.0e12, 2.4e9)}
# A CU issues one vector instruction a cycle. These occupy their SIMD four times as long.
_SLOW = re.compile(r"v_(mfma|exp|log|rcp|mul_lo|mul_hi|mad_[iu]64)")
_HEADER = ("Family", "Rows", "Registers", "LDS, KiB", "Blocks a CU", "Instructions", "Load")


def main_loop(emulated, variant, fp8="e4m3fn"):
    """The wave instructions that each further KiB of cache costs, by their text.

    The data are random, so the count includes the rescaling that a running max needs.
    """
    counts = []
    for keys in (_KEYS, 2 * _KEYS):
        spec = spec_for(variant, (keys,))
        if isinstance(spec, Sparse):
            formats = spec.fp8 if spec.format == "plain" else (fp8, fp8)
            spec = replace(spec, extra=None, skipped=0.0, fp8=formats)
        call = spec.build(CPU)
        Subject("hip", CPU).launch(call, num_splits=1)
        program = emulated.launched[-1]
        counts.append(program.executions)
    kibibytes = spec.size / 2 * call.checked()[0].shape.key_bytes / KIB
    loop = Counter()
    for instruction, short, long in zip(program.code.instructions, *counts, strict=True):
        loop[instruction.text] += (int(long) - int(short)) / kibibytes
    return +loop


def vector_load(loop, target):
    """The share of a CU's cycles that the loop's vector instructions take at peak bandwidth."""
    bandwidth, clock = _PEAKS[target]
    cycles = sum(n * (4 if _SLOW.match(text) else 1) for text, n in loop.items() if text[0] == "v")
    return cycles / (KIB * gpu(target).sm_count * clock / bandwidth)


def _row(emulated, variant, fp8):
    target = emulated.facts.arch
    used = wheels.find(target, "hip").manifest.kernels["hip"][variant.name].resources
    loop = main_loop(emulated, variant, fp8)
    return (
        *(variant.rows, used.registers, round(used.static_shared_bytes / KIB)),
        *(variant.blocks_per_sm, round(loop.total()), f"{vector_load(loop, target):.0%}"),
    )


def built_with(target):
    return f"Built with {hip_toolchain.identify(TARGETS[target])}."


def table(emulated):
    """A row for each family that takes bfloat16 queries."""
    target, rows = emulated.facts.arch, [_HEADER]
    splits = [v for v in variants(TARGETS[target], "hip") if v.serves]
    for family, members in groupby(splits, lambda variant: variant.family):
        members = list(members)
        key = members[0].serves[0]
        if key.dtype != "bfloat16":
            continue
        for fp8 in ("e4m3fn", "e4m3fnuz") if key.cache in FORMATS else (None,):
            columns = zip(*(_row(emulated, variant, fp8) for variant in members), strict=True)
            cells = [" / ".join(map(str, column)) for column in columns]
            rows.append((f"`{family}`{f', {fp8}' if fp8 else ''}", *cells))
    return f"{built_with(target)}\n\n{markdown.table(rows)}"


def _measured(target):
    forget_signatures()
    for cached in (dispatch.backend_on, dispatch.choose):
        cached.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        return table(driver.install(patch, kernel_folder(TARGETS[target]), gpu(target, FEW_CUS)))


if __name__ == "__main__":
    PAGE.write_text(markdown.filled(PAGE.read_text(), {t: _measured(t) for t in AMD_TARGETS}))
