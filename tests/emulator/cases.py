"""The emulated GPUs, and inputs that are small enough for them."""

import re
from dataclasses import replace

import pytest
import torch

from xsplit._gate import Dense, Mla, Nvfp4, Sparse, Subject, all_cases, assert_close
from xsplit._runtime import wheels
from xsplit._spec.targets import NAMED_DEVICES, TARGETS
from xsplit._spec.variants import variants

AMD_TARGETS = [name for name, target in TARGETS.items() if target.backend == "hip"]
# Enough for small cases to split, and few enough that idle blocks do not take most of the time.
FEW_CUS = 12
CPU = torch.device("cpu")

every_target = pytest.mark.parametrize("target", AMD_TARGETS)


def gpu(target, cus=None):
    """The named device of a target, optionally with another count of CUs."""
    facts = next(facts for facts in NAMED_DEVICES.values() if facts.arch == target)
    return replace(facts, sm_count=cus or facts.sm_count)


def gate_cases(backend, pattern, most_keys, needs_gpu=False):
    """With `needs_gpu`, also the cases that only the `unchecked` fixture lets run on a CPU."""
    subject = Subject(backend, CPU)
    return [
        pytest.param(case, id=case.name)
        for case in all_cases()
        if re.search(pattern, case.name)
        and case.size <= most_keys
        and (needs_gpu or not case.skip_reason(subject))
    ]


def spec_for(variant, lens):
    """Random inputs that `variant` serves, with a few of its rows to spare."""
    key, heads = variant.serves[-1], variant.rows - 3
    dtype = getattr(torch, key.dtype)
    if key.cache == "nvfp4":
        return Nvfp4(lens, 2 * heads, 2, key.head_dim, dtype=dtype, layout="packed")
    if key.operator == "decode":
        kv_dtype = getattr(torch, key.cache)
        spec = Dense(
            lens, 2 * heads, 2, key.head_dim, key.value_dim, dtype=dtype, kv_dtype=kv_dtype
        )
        if variant.defines.get("biased"):
            return replace(spec, bias_extent=300, alibi=True)
        if variant.defines.get("tree"):
            return replace(spec, q_heads=2 * (heads // 4), q_len=4, tree=True)
        return spec
    if key.operator == "mla_decode":
        return Mla(lens, heads, dtype=dtype, kv_dtype=getattr(torch, key.cache))
    format = "plain" if key.cache == key.dtype else key.cache
    return Sparse(lens, tuple(n // 3 for n in lens), heads, format, key.head_dim, skipped=0.1)


def split_variants(backend):
    return [
        pytest.param(target, variant, id=f"{target}-{variant.name}")
        for target in AMD_TARGETS
        for variant in variants(TARGETS[target], backend)
        if variant.serves and not variant.defines.get("grouped")
    ]


def check_variant(driver, variant):
    """Holds it to the reference, on a long request and a short one."""
    call = spec_for(variant, (555, 9)).build(CPU)
    result, record = Subject(variant.backend, CPU).launch(call, num_splits=3)
    wheel = wheels.find(driver.facts.arch, variant.backend)
    assert driver.launched[0] is wheel.load(driver, variant.backend, variant.name).handle
    assert record.splits()[0] == 3
    assert_close(result, call.reference(), call.tolerance)
