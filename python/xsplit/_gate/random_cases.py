"""Unit-normal data against the float64 reference, over every kernel and option."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, product

import torch

from .._planning.rules import SplitConfig, StepTable
from .._spec.formats import FP8_DTYPES, HALF_DTYPES, dtype_name
from .inputs import Dense, Mla, Sparse, Spec
from .subject import NOT_ON_HIP, PORTABLE, Case, Cases, Subject

BF16, FP16, INT64, FP32 = torch.bfloat16, torch.float16, torch.int64, torch.float32
_MIXED = (700, 1, 0, 130)
_MANY = tuple((37 * i * i) % 411 for i in range(150))
_RULES = (SplitConfig(100, 5), StepTable({128: 1, 512: 3}, 9))
Named = Iterator[tuple[str, Spec]]


def _decode_kernels() -> Named:
    query_dtypes = cycle(HALF_DTYPES)
    for cache, dim, group in product((*HALF_DTYPES, *FP8_DTYPES), (64, 128, 256), (5, 16, 27)):
        dtype = cache if cache in HALF_DTYPES else next(query_dtypes)
        spec = Dense((333, 70), 2 * group, 2, dim, dtype=dtype, kv_dtype=cache)
        yield f"{dtype_name(cache)}-d{dim}-g{group}", spec


def _decode_options() -> Named:
    base, drafts = Dense(_MIXED), Dense((700, 3, 0, 130), q_len=5)
    ragged = replace(base, q_len=(3, 1, 0, 16), spare_tokens=3)
    yield "mha", replace(base, q_heads=3, kv_heads=3)
    yield "flat-table-page-1", replace(base, table="flat", page=1, index_dtype=INT64)
    yield "unpaged", replace(drafts, table="none", layout="head-major")
    yield "wide-table-page-1056", replace(base, page=1056, table_keys=2**17)
    yield "unaligned", replace(drafts, layout="unaligned")
    yield "unaligned-fp8", replace(base, layout="unaligned", kv_dtype=FP8_DTYPES[0], dim=64)
    yield "ragged", ragged
    yield "ragged-unsplit", replace(ragged, lens=(9, 20, 5, 33), sinks=True)
    yield "40-queries", replace(base, q_len=40)
    yield "not-causal", replace(drafts, causal=False, window=90, bias_extent=20)
    yield "window", replace(drafts, window=300)
    yield "short-window", replace(drafts, window=17, dtype=FP16)
    yield "left-padding", replace(drafts, starts=(333, 1, 4, 200), index_dtype=INT64)
    yield "softcap", replace(drafts, softcap=1.5, dtype=FP16)
    yield "wide-softcap", replace(base, softcap=5e4, dtype=FP16)
    yield "sinks", replace(drafts, sinks=True)
    yield "rel-bias", replace(drafts, bias_extent=200, q_heads=4, kv_heads=1)
    yield "rel-bias-float32", replace(ragged, bias_extent=1024, extras_dtype=FP32, dtype=FP16)
    yield "alibi", replace(drafts, alibi=True, extras_dtype=FP32)
    yield "tree", replace(drafts, tree=True)
    yield "ragged-tree", replace(ragged, tree=True, starts=(70, 0, 0, 120))
    for scales in ("numbers", "tensors", "heads"):
        yield f"fp8-scales-{scales}", replace(drafts, kv_dtype=FP8_DTYPES[0], scales=scales)
    every = {"window": 400, "softcap": 9.0, "sinks": True, "bias_extent": 33, "alibi": True}
    yield "all-at-once", replace(ragged, starts=(350, 0, 0, 7), scales="heads", **every)  # type: ignore[arg-type]
    yield "many-requests", Dense(_MANY, 4, 1, 64)
    yield "one-long", Dense((40000, *_MANY[:40]), 8, 2, dtype=FP16)
    yield "gaps", Dense((9000, *_MANY[:40]), 8, 8, 64)
    yield "long", Dense((100000,), 4, 1, q_len=2)


def _mla() -> Named:
    for dtype, heads in product(HALF_DTYPES, (3, 16, 64)):
        yield f"{dtype_name(dtype)}-h{heads}", Mla((333, 70), heads, dtype=dtype)
    for heads in (16, 128):
        base = Mla(_MIXED, heads)
        yield f"drafts-h{heads}", replace(base, q_len=3, page=16)
        yield f"ragged-h{heads}", replace(base, q_len=(2, 1, 0, 5), spare_tokens=1, page=3)
        yield f"flat-table-h{heads}", replace(base, table="flat", page=1, index_dtype=INT64)
        yield f"unpaged-not-causal-h{heads}", replace(base, table="none", q_len=2, causal=False)
        yield f"unaligned-h{heads}", replace(base, layout="unaligned")
        yield f"many-requests-h{heads}", Mla((9000, *_MANY[:80]), heads)
    for heads in (32, 128):
        yield f"gaps-h{heads}", Mla((30000, *_MANY[:40]), heads)
    yield "odd-heads", Mla(_MIXED, 71)


def _sparse() -> Named:
    formats = (("v4", 512), ("v32", 576), ("plain", 512), ("plain", 576))
    for (format, dim), heads in product(formats, (5, 16, 64)):
        spec = Sparse((200, 33), (70, 0), heads, format, dim, sinks=heads != 16, skipped=0.1)
        yield f"{format}-d{dim}-h{heads}", spec
    for format, heads in product(("v4", "v32"), (16, 128)):
        base, name = Sparse((600, 1, 0, 0), (32, 90, 0, 300), heads, format), f"{format}-h{heads}"
        yield f"flat-{name}", replace(base, lists="flat", index_dtype=INT64, skipped=0.2)
        yield f"padded-{name}", replace(base, lists="padded", pages=(256, 6), sinks=True)
        yield f"fnuz-main-{name}", replace(base, fp8=("e4m3fnuz", "e4m3fn"))
        yield f"unaligned-{name}", replace(base, aligned=False, pages=(7, 1))
        yield f"many-rows-{name}", Sparse(_MANY * 2, None, heads, format)
    for format in ("v4", "v32", "plain"):
        # Enough keys for "tuned" to cut them on the tallest kernel.
        yield f"long-lists-{format}", Sparse((2000, 0, 1300, 2048, 70, 900), None, 100, format)
    yield "unaligned-plain", Sparse((100,), None, 24, "plain", aligned=False)
    yield "odd-heads", Sparse((300, 64), (5, 5), 100)


def _case(name: str, spec: Spec, backends: tuple[str, ...] | None = None) -> Case:
    def run(subject: Subject) -> float:
        return subject.against_reference(spec.build(subject.device))

    return Case(f"{spec.operator}/random/{name}", run, spec.size, backends)


def _peaked(name: str, spec: Spec) -> Case:
    """Scores so far apart that the running max keeps rising, and whole tiles count for nothing."""

    def run(subject: Subject) -> float:
        return subject.against_reference(spec.build(subject.device).changed(scale=-1.0))

    return Case(f"{spec.operator}/random/peaked-{name}", run, spec.size)


def _own_rules(spec: Spec) -> Case:
    settings = tuple({"policy": "pin", "num_splits": rule} for rule in _RULES)
    case = _case("own-rules", spec)
    return replace(case, run=lambda subject: case.run(replace(subject, settings=settings)))


def cases() -> Cases:
    for group in (_decode_kernels, _decode_options, _mla, _sparse):
        for name, spec in group():
            yield _case(name, spec)
    for dim, value_dim in ((16, 16), (80, 80), (192, 128), (72, 264), (512, 512)):
        spec = Dense(_MIXED, dim=dim, value_dim=value_dim, q_len=2)
        backends = NOT_ON_HIP if dim in (192, 512) else PORTABLE
        yield replace(_case(f"width-{dim}-{value_dim}", spec, backends), widest=dim == 512)
    yield _case("float32", Dense(_MIXED, dtype=FP32, q_len=2, sinks=True), ("torch",))
    for heads in (16, 64):
        yield _peaked(f"h{heads}", Mla((1500, 333), heads, q_len=2))
        yield _peaked(f"v4-h{heads}", Sparse((600, 33), (70, 0), heads))
    borders = (128, 129, 512, 513, 900)
    specs: list[Spec] = [Dense(borders), Mla(borders), Sparse(borders, (0, 5, 0, 0, 70))]
    yield from map(_own_rules, specs)
