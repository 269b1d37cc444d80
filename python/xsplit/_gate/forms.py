"""Calls that reach every form of every CUDA split kernel: each height, in each kind of call."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from .._spec.cache_formats import NVFP4, PACKED
from .._spec.targets import HOPPER
from .._spec.variants import variants
from .._spec.variants.variant import KernelKey
from .compare import assert_close, assert_same_bits
from .forests import Forest
from .inputs import Dense, Mla, Nvfp4, Sparse, Spec
from .prefixes import with_shared_keys
from .subject import Case, Cases, Subject

_LENS = (1300, 70)
_HEADS = 8


class Trial(NamedTuple):
    """A call for the kernels of one height."""

    subject: Subject
    spec: Spec
    policy: str


def _spec(key: KernelKey) -> Spec:
    if key.operator == "sparse_decode":
        format = key.cache if key.cache in PACKED else "plain"
        return Sparse(_LENS, (9, 100), _HEADS, format, key.head_dim)
    dtype = getattr(torch, key.dtype)
    if key.cache == NVFP4.name:
        return Nvfp4(_LENS, _HEADS, 1, key.head_dim, dtype=dtype)
    kv_dtype = getattr(torch, key.cache)
    if key.operator == "mla_decode":
        return Mla(_LENS, _HEADS, dtype=dtype, kv_dtype=kv_dtype)
    return Dense(_LENS, _HEADS, 1, key.head_dim, key.value_dim, dtype, kv_dtype)


def specs() -> dict[str, Spec]:
    """Hopper has the kernels of every other target. One dtype of queries is enough for a cache."""
    keys = (key for variant in variants(HOPPER, "cuda") for key in variant.serves)
    return {f"{k.operator}/forms/{k.cache}-d{k.head_dim}": _spec(k) for k in keys}


def _heights(base: Spec, subject: Subject, policy: str) -> list[int]:
    return [
        kernel.rows for kernel in subject.plan(base.build(subject.device), policy=policy).kernels
    ]


def trials(base: Spec, subject: Subject) -> Iterator[Trial]:
    for policy in ("tuned", "pin"):
        for rows in _heights(base, subject, policy):
            own, q_len = replace(subject, heights=(rows,)), rows // _HEADS
            if isinstance(base, Sparse):
                yield Trial(own, replace(base, heads=rows), policy)
                continue
            yield Trial(own, replace(base, q_len=q_len), policy)
            yield Trial(own, replace(base, q_len=(2 * q_len + 1, 1)), policy)


def in_general_form(spec: Spec) -> Spec:
    return replace(spec, index_dtype=torch.int64)


def forests(base: Spec, subject: Subject) -> Iterator[tuple[Subject, Forest]]:
    """The private parts take each height in turn, and the groups the tallest."""
    if type(base) in (Dense, Mla):
        assert isinstance(base, Dense)
        heights = _heights(base, subject, "tuned")
        for rows in heights:
            forest = Forest.nested(replace(base, q_heads=2), (2, 256), (3, 50))
            yield replace(subject, heights=(rows, heights[-1])), forest


def _every_form(base: Spec, subject: Subject) -> float:
    errors = []
    for own, spec, policy in trials(base, subject):
        calls = [each.build(subject.device) for each in (spec, in_general_form(spec))]
        usual, general = outcomes = [own.run(call, policy=policy) for call in calls]
        errors.append(assert_close(usual.pair, calls[0].reference(), calls[0].tolerance))
        assert_same_bits(general.pair, usual.pair, "in the general form")
        for call, outcome in zip(calls, outcomes, strict=True):
            own.require_same_when_crowded(call, outcome, policy=policy)
    errors += [with_shared_keys(forest, True, own) for own, forest in forests(base, subject)]
    return max(errors)


def cases() -> Cases:
    for name, spec in specs().items():
        widest = type(spec) is Dense and spec.dim == 512 and spec.kv_dtype == spec.dtype
        yield Case(name, partial(_every_form, spec), 20 * spec.size, ("cuda",), widest=widest)
