"""Random data in the batches that engines send: many rows a KV head, and queries of all lengths."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, product
from typing import Any

from .._spec.formats import FP8_DTYPES, HALF_DTYPES, dtype_name
from .inputs import Dense, Mla, Sparse, Spec
from .random_cases import BF16, FP16, FP32, INT64, Named
from .subject import Case, Cases, Subject

_LENS = (700, 3, 0, 130)
# Requests as (keys, queries): decodes, drafts, two chunks, and some with no queries or no keys.
_MIX = (
    *((1 + (97 * i) % 600, 1) for i in range(9)),
    *((411, 4), (0, 0), (620, 290), (50, 0), (1500, 1), (3, 8), (700, 17), (131, 131), (0, 1)),
)
_FLAT_PAGE_1 = {"table": "flat", "page": 1, "index_dtype": INT64}


def ragged(kind: type[Dense], requests: tuple[tuple[int, int], ...], **fields: Any) -> Dense:
    """From (keys, queries) pairs."""
    lens, q_lens = zip(*requests, strict=True)
    return kind(lens, q_len=q_lens, **fields)


def _latent_options(base: Dense) -> Iterator[tuple[str, Dense]]:
    """Those that `mla_decode` has too."""
    yield "not-causal", replace(base, causal=False)
    yield "flat-table-page-1", replace(base, **_FLAT_PAGE_1)  # type: ignore[arg-type]
    yield "wide-table-page-7", replace(base, page=7, table_keys=2**17)
    yield "unpaged", replace(base, table="none", layout="head-major")
    yield "unaligned", replace(base, layout="unaligned")


def _decode_options(base: Dense) -> Iterator[tuple[str, Dense]]:
    starts = tuple((keys * (b % 4) + 2) // 3 for b, keys in enumerate(base.lens))
    yield from _latent_options(base)
    yield "window", replace(base, window=150)
    yield "short-window", replace(base, window=5, causal=False)
    yield "tree", replace(base, tree=True)
    yield "sinks", replace(base, sinks=True, scales="heads")
    yield "softcap", replace(base, softcap=1.5)
    yield "alibi", replace(base, alibi=True, extras_dtype=FP32)
    yield "rel-bias", replace(base, bias_extent=200)
    yield "left-padding", replace(base, starts=starts)
    scores = replace(base, softcap=9.0, sinks=True, bias_extent=33, alibi=True)
    yield "all-at-once", replace(scores, window=400, starts=starts, scales="tensors")


def _many_rows() -> Named:
    """Groups of 5, 6 and 12 heads divide no kernel's rows."""
    query_dtypes = cycle(HALF_DTYPES)
    caches = (*HALF_DTYPES, *FP8_DTYPES)
    heights = (cycle(((11, 3), (8, 8), (5, 10), (6, 9))), cycle(((13, 5), (16, 8), (12, 9))))
    for cache, dim, height in product(caches, (64, 128, 256), heights):
        dtype, (group, q_len) = cache if cache in HALF_DTYPES else next(query_dtypes), next(height)
        spec = Dense((333, 70), 2 * group, 2, dim, dtype=dtype, kv_dtype=cache, q_len=q_len)
        yield f"{dtype_name(cache)}-d{dim}-{group}x{q_len}", spec
    for group, q_len, dim, cache in (
        (6, 9, 128, BF16),
        (12, 10, 64, FP8_DTYPES[0]),
        (5, 40, 256, FP16),
    ):
        dtype = FP16 if cache == FP16 else BF16
        base = Dense(_LENS, 2 * group, 2, dim, dtype=dtype, kv_dtype=cache, q_len=q_len)
        for name, spec in _decode_options(base):
            yield f"{name}-{group}x{q_len}", spec
    yield "one-long-8x16", Dense((30000, 200, 17), 8, 1, q_len=16)
    yield "many-requests-8x8", Dense(tuple(8 + (37 * i) % 300 for i in range(140)), 8, 1, q_len=8)


def _latent_rows() -> Named:
    heights = ((17, 1), (16, 2), (5, 5), (32, 1), (20, 2), (16, 3), (16, 4))
    for dtype, (heads, q_len) in product(HALF_DTYPES, heights):
        spec = Mla((333, 70), heads, dtype=dtype, q_len=q_len)
        yield f"{dtype_name(dtype)}-{heads}x{q_len}", spec
    for name, dense in _latent_options(Mla(_LENS, 10, q_len=3)):
        yield f"{name}-10x3", dense
    yield "one-long-16x2", Mla((20000, *range(2, 400, 11)), q_len=2)
    formats = (("v4", 512), ("v32", 576), ("plain", 512), ("plain", 576))
    for (format, dim), heads in product(formats, (17, 32, 48)):
        sparse = Sparse((600, 0, 33), (70, 9, 0), heads, format, dim, sinks=True, skipped=0.1)
        yield f"{format}-d{dim}-h{heads}", sparse
    for format, rows in product(("v4", "v32"), (1, 3)):
        yield f"{format}-h128-r{rows}", Sparse((1100,) * rows, None, 128, format)


def _mixes() -> Named:
    unowned = {"leading_tokens": 3, "spare_tokens": 70}
    base = ragged(Dense, _MIX, **unowned)
    yield "plain", base
    yield from _decode_options(base)
    for group, dim, cache in (
        (1, 64, BF16),
        (5, 256, BF16),
        (6, 64, FP8_DTYPES[0]),
        (12, 128, FP8_DTYPES[-1]),
        (40, 128, BF16),
    ):
        spec = replace(base, q_heads=group, kv_heads=1, dim=dim, kv_dtype=cache)
        yield f"{dtype_name(cache)}-d{dim}-g{group}", spec
    latent = ragged(Mla, _MIX, q_heads=5, **unowned)
    yield from _latent_options(latent)
    for heads in (16, 24, 128):
        short = tuple((keys, min(queries, 2000 // heads)) for keys, queries in _MIX)
        yield f"h{heads}", ragged(Mla, short, q_heads=heads, dtype=FP16, **unowned)
    decodes = tuple((1 + (61 * i) % 300, 1) for i in range(70))
    for kind in (Dense, Mla):
        yield "decodes-only", ragged(kind, (*decodes, (4000, 1)), **unowned)
        yield "chunk-first", ragged(kind, ((900, 150), *decodes))
        yield "chunk-last", ragged(kind, (*decodes, *_MIX[9:11] * 20, (900, 150)))


def _unowned_rows() -> Named:
    """No request has a second tile, so a call may run no merge, and must still write them."""
    for kind, heads in (*product([Dense], (2, 16, 54, 120)), *product([Mla], (5, 16, 24, 128))):
        for longest in (1, 9):
            requests = ((9, longest), (5, 0), (16, 1), (0, 1), (0, 0))
            spec = ragged(kind, requests, q_heads=heads, page=16, sinks=kind is Dense)
            yield f"h{heads}-q{longest}", replace(spec, leading_tokens=2, spare_tokens=150)
    for kind in (Dense, Mla):
        yield "all", ragged(kind, ((9, 0), (300, 0)), leading_tokens=5, spare_tokens=5)


def _case(kind: str, name: str, spec: Spec) -> Case:
    def run(subject: Subject) -> float:
        return subject.briefly().against_reference(spec.build(subject.device))

    queries = 1 if isinstance(spec, Sparse) else max(1, *spec.q_lens)
    return Case(f"{spec.operator}/{kind}/{name}", run, spec.size * queries)


def cases() -> Cases:
    for kind, group in (
        ("rows", _many_rows),
        ("rows", _latent_rows),
        ("mixed", _mixes),
        ("unowned", _unowned_rows),
    ):
        for name, spec in group():
            yield _case(kind, name, spec)
