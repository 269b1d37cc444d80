"""Checks for `decode` and `mla_decode`."""

import math
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._errors import ArgumentError
from ..._spec.formats import MLA_VALUE_DIMS, QUERY_DTYPES, cache_dtypes
from ..._spec.operators import argument_name
from ..checks.scalars import MAX_KEYS, MAX_ROWS, integer, number, real
from ..checks.tensors import INDEX_DTYPES, Axes, check_table, tensor
from ..prefixes import check_prefixes
from ..problem import Operands, Problem
from ..shapes import GqaShape, MlaShape, Shape
from .narrow import asks_for_nvfp4, check_nvfp4, refuse_bare_bytes, with_kv_scale

# Kernels divide scores by the cap in float32, which overflows or flushes outside this range. At its
# ends a cap already leaves every score as it is, or none that a softmax can tell from 0.
_LEAST_CAP, _MOST_CAP = 2.0**-60, 2.0**96

# Calls of all sizes share these.
_gqa_shape, _mla_shape = lru_cache(256)(GqaShape), lru_cache(256)(MlaShape)


@cache
def _q_forms(padded: bool, *widths: int | str) -> list[Axes]:
    leads = (("B", "Hq"), ("B", "Q", "Hq")) if padded else (("T", "Hq"),)
    return [(*lead, width) for width in widths for lead in leads]


def _check_q(given: Operands, *widths: int | str) -> Tensor:
    return tensor("q", given.q, QUERY_DTYPES, None, *_q_forms(given.cu_seqlens_q is None, *widths))


def _queries(given: Operands, max_q_len: Any) -> tuple[int, int, int]:
    """The batch, the query tokens, and the most that a request has."""
    q = given.q
    rows = q.shape[:-2]
    tokens = rows.numel()
    if tokens > MAX_ROWS:
        raise ArgumentError(f"q has {tokens} query rows; the limit is {MAX_ROWS}")
    if given.cu_seqlens_q is None:
        q_len = rows[1] if len(rows) == 2 else 1
        if max_q_len is not None and integer("max_q_len", max_q_len, 0) != q_len:
            raise ArgumentError(
                f"max_q_len is {max_q_len}, but q has {q_len} queries a request; "
                "leave it out, or pass cu_seqlens_q for ragged queries"
            )
        return rows[0], tokens, q_len
    (bounds,) = tensor("cu_seqlens_q", given.cu_seqlens_q, INDEX_DTYPES, q.device, ["B + 1"]).shape
    if not 1 <= bounds <= MAX_ROWS + 1:
        raise ArgumentError(f"cu_seqlens_q needs 1 to {MAX_ROWS + 1} entries, got {bounds}")
    if max_q_len is None:
        raise ArgumentError("cu_seqlens_q needs max_q_len, the most queries that a request has")
    return bounds - 1, tokens, integer("max_q_len", max_q_len, min(1, tokens), MAX_ROWS)


def _addressable_keys(given: Operands, cache_name: str, batch: int) -> int:
    device, (pages, page_size, *_) = given.q.device, given.k.shape
    tensor("seq_lens", given.seq_lens, INDEX_DTYPES, device, [batch])
    if max(pages, page_size) >= 2**31:
        raise ArgumentError(f"{cache_name} must have under 2**31 pages, and tokens in a page")
    if given.block_table is None:
        if given.page_indptr is not None:
            raise ArgumentError("page_indptr needs a flat block_table")
        if pages != batch:
            raise ArgumentError(
                f"without a block_table, {cache_name} needs one row for each of the {batch} "
                f"requests, got {pages}"
            )
        return min(page_size, MAX_KEYS)
    if page_size < 1:
        raise ArgumentError(f"{cache_name} must have at least 1 token a page, got {page_size}")
    width = check_table(given.block_table, given.page_indptr, batch, device)
    return min(width * page_size, MAX_KEYS)


def _check_draft_mask(given: Operands, problem: Problem, max_q_len: Any) -> None:
    q = given.q
    side = max_q_len if problem.ragged else q.size(1) if q.dim() == 4 else 1
    tensor("draft_mask", given.draft_mask, [torch.bool], q.device, [problem.batch, side, side])


def _with_sizes(problem: Problem, given: Operands, settings: dict[str, Any]) -> Problem:
    max_q_len = settings.pop("max_q_len")
    batch, tokens, q_len = _queries(given, max_q_len)
    max_keys = _addressable_keys(given, argument_name(problem.shape.operator, "k"), batch)
    problem = problem.having(
        batch=batch, tokens=tokens, max_q_len=min(q_len, tokens), max_keys=max_keys
    )
    check_prefixes(problem, given, settings)
    if given.draft_mask is not None:
        _check_draft_mask(given, problem, max_q_len)
    return problem


def _problem(shape: Shape, given: Operands, settings: dict[str, Any]) -> Problem:
    scale = settings.pop("scale")
    scale = shape.head_dim**-0.5 if scale is None else number("scale", scale)
    unsized = Problem(shape, given.q.device, ragged=given.cu_seqlens_q is not None, scale=scale)
    return _with_sizes(unsized, given, settings)


def _refuse_distances(given: Operands, window: Any) -> None:
    by_distance = {"window": window, "rel_bias": given.rel_bias, "alibi_slopes": given.alibi_slopes}
    for name, value in by_distance.items():
        if value is not None:
            raise ArgumentError(
                f"draft_mask cannot be combined with {name}: a tree's tokens have no one distance"
            )


def _softcap(value: Any) -> float | None:
    if value is None:
        return None
    if not 0 < real("softcap", value) < math.inf:
        raise ArgumentError(f"softcap must be positive and finite, or None for no cap; got {value}")
    return None if value > _MOST_CAP else max(float(value), _LEAST_CAP)


def _decode_shape(given: Operands) -> GqaShape:
    q = _check_q(given, "D")
    *_, q_heads, head_dim = q.shape
    if asks_for_nvfp4(given):
        widths = check_nvfp4(given.k, given.v, given, q.device, head_dim)
        return _gqa_shape(q_heads, given.k.shape[2], head_dim, q.dtype, given.k.dtype, widths[1])
    refuse_bare_bytes(given.k)
    dtypes = cache_dtypes(GqaShape.operator, q.dtype)
    k = tensor("k_cache", given.k, dtypes, q.device, ("pages", "P", "Hkv", head_dim))
    pages, page_size, kv_heads, _ = k.shape
    v = tensor("v_cache", given.v, [k.dtype], q.device, (pages, page_size, kv_heads, "Dv"))
    return _gqa_shape(q_heads, kv_heads, head_dim, q.dtype, k.dtype, v.shape[-1])


def check_decode(given: Operands, settings: dict[str, Any]) -> Problem:
    shape = _decode_shape(given)
    window, k_scale = settings.pop("window"), settings.pop("k_scale")
    problem = _problem(shape, given, settings)
    if given.draft_mask is not None:
        _refuse_distances(given, window)
    k_scale = 1.0 if k_scale is None else number("k_scale", k_scale)
    return problem.having(
        scale=number("scale * k_scale", problem.scale * k_scale),
        window=None if window is None else min(integer("window", window), MAX_KEYS),
        softcap=_softcap(settings.pop("softcap")),
    )


def check_mla_decode(given: Operands, settings: dict[str, Any]) -> Problem:
    q = _check_q(given, *MLA_VALUE_DIMS)
    *_, heads, width = q.shape
    dtypes = cache_dtypes(MlaShape.operator, q.dtype)
    cache = tensor("kv_cache", given.k, dtypes, q.device, ("pages", "P", width))
    problem = _problem(_mla_shape(heads, q.dtype, cache.dtype, width), given, settings)
    return with_kv_scale(problem, given, settings)
