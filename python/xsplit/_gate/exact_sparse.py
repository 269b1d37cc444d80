"""Faults that sparse latent kernels are prone to, each as a small input with a known result."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._eager.latents import SparseKV, write_latents
from .._spec.formats import LATENT_FP8, PACKED_FORMATS
from .compare import assert_value, require
from .exact_dense import expect, moved_far
from .inputs import Call, Sparse, latent_cache
from .subject import Case, Cases, Outcome, Subject

_HEADS = (8, 64)  # on both sides of where backends change kernels
_PACKED = ("v4", "v32")  # narrow.py has the others


def _numbered(subject: Subject, format: str, page: int = 8, fp8: str = "e4m3fn") -> Tensor:
    """Two pages in which slot s holds s, and slot 0 NaN. The bytes are exact in every format."""
    dim = Sparse((), format=format).dim
    cache = latent_cache(format, 2, page, dim, subject.device)
    slots = torch.arange(1, 2 * page, device=subject.device)
    values = slots[:, None].float().repeat(1, dim)
    # This makes every "v32" multiplier a power of two. The dims are left out of comparisons.
    values[:, ::128] = 28
    write_latents(cache, values, slots, format=format, fp8=fp8)
    return cache


def _call(heads: int, cache: Tensor, format: str, rows: list[list[int]], **fields: Any) -> Call:
    q = cache.new_zeros(len(rows), heads, Sparse((), format=format).dim, dtype=torch.bfloat16)
    indices = torch.tensor(rows, dtype=torch.int32, device=cache.device)
    main = SparseKV(cache, indices, format=format, **fields)
    return Call("sparse_decode", {"q": q, "main": main})


def _expect_means(subject: Subject, call: Call, means: list[float], counts: list[int]) -> None:
    out = torch.tensor(means)[:, None, None].repeat(1, 1, 512)
    out[..., ::128] = 28.0 * (torch.tensor(counts) > 0)[:, None, None]
    expect(subject, call, out.tolist(), [math.log(n) if n else -math.inf for n in counts])


def _skipped_indices(format: str, heads: int, subject: Subject) -> None:
    rows = [[5, -1, 9, -1], [-1] * 4, [16, 3, 2**31 - 1, -7], [2, 2, 2, 10]]
    call = _call(heads, _numbered(subject, format), format, rows)
    _expect_means(subject, call, [7, 0, 3, 4], [2, 0, 1, 4])


def _far_slot(format: str, heads: int, subject: Subject) -> None:
    call = _call(heads, moved_far(_numbered(subject, format)), format, [[9, 11]])
    _expect_means(subject, call, [10], [2])


def _two_caches(format: str, heads: int, subject: Subject) -> None:
    """Each has its own page size and fp8, and both share one softmax."""
    call = _call(heads, _numbered(subject, format, 8, "e4m3fnuz"), format, [[12]], fp8="e4m3fnuz")
    extra = _call(heads, _numbered(subject, format, 3), format, [[5, 6, 1]])["main"]
    _expect_means(subject, call.changed(extra=extra), [6], [3])


def _sink_once(heads: int, subject: Subject) -> None:
    call = _call(heads, _numbered(subject, "v4"), "v4", [[4] * 600, [-1] * 600])
    sinks = torch.full([heads], math.log(600), device=subject.device)
    out = torch.tensor([2.0, 0.0])[:, None, None].repeat(1, 1, 512)
    out[0, :, ::128] = 14
    expect(subject, call.changed(sinks=sinks), out.tolist(), [math.log(1200), math.log(600)])


def _every_byte(format: str, fp8: str, heads: int, subject: Subject) -> None:
    """Slot i holds byte i throughout, with a scale of 2. A NaN must spoil its row."""
    packed = PACKED_FORMATS[format]
    cache = torch.zeros(256, 592 if format == "v4" else packed.token_bytes, dtype=torch.uint8)
    cache[:, : packed.fp8_dims] = torch.arange(256)[:, None]
    if format == "v4":
        cache[:, 576:583] = 128
    else:
        cache[:, 512:528] = torch.full([4], 2.0).view(torch.uint8)
    cache = cache.to(subject.device)[:, None, : packed.token_bytes]
    call = _call(heads, cache, format, [[i] for i in range(256)], fp8=fp8)
    want = 2 * torch.arange(256, dtype=torch.uint8).view(LATENT_FP8[fp8].dtype).float()
    want = want.to(subject.device)[:, None, None]

    def check(got: Outcome) -> None:
        out = got.out[..., : packed.fp8_dims]
        require(torch.equal(out.isnan(), want.isnan().expand_as(out)), "the wrong bytes are NaN")
        assert_value(out.nan_to_num(), want.nan_to_num())

    subject.under_each_setting(call, check)


def cases() -> Cases:
    for heads in _HEADS:

        def case(name: str, run: partial[None], size: int, heads: int = heads) -> Case:
            return Case(f"sparse_decode/exact/{name}-h{heads}", run, size)

        for format in (*_PACKED, "plain"):
            yield case(f"skipped-indices-{format}", partial(_skipped_indices, format, heads), 16)
            yield case(f"far-slot-{format}", partial(_far_slot, format, heads), 2)
        for format in _PACKED:
            yield case(f"two-caches-{format}", partial(_two_caches, format, heads), 4)
            for fp8 in LATENT_FP8:
                # Its rows are many, though each has one key.
                run = partial(_every_byte, format, fp8, heads)
                yield case(f"every-{fp8}-byte-{format}", run, 8192)
        yield case("sink-once", partial(_sink_once, heads), 1200)
