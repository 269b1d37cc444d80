"""FlashAttention's `flash_attn_with_kvcache`: its arguments, in `decode`'s terms."""

import math
from typing import Any

import torch
from torch import Tensor

from .._eager import append
from .._errors import ArgumentError, ArgumentTypeError
from .._interop.autograd import forbid_backward
from .._planning.choices import wants_value_checks
from .._problem.checks.scalars import MAX_KEYS, MAX_SPLITS, boolean, integer, number
from .._problem.checks.tensors import INDEX_DTYPES, tensor
from .._spec.formats import FP8_DTYPES, QUERY_DTYPES
from ._append import prepare_append
from ._attend import Attention
from ._conventions import (
    check_out,
    heads_first,
    keep_apart,
    refuse_unsupported,
    small_input,
    with_dense_rows,
)
from ._local import Call, Local

_IDLE = {"qv": (None,), "sinks": (None,), "s_aux": (None,)}
_DTYPES = (*QUERY_DTYPES, *FP8_DTYPES)
WindowSize = tuple[int, int] | list[int] | Tensor


def _window_sides(window_size: Any) -> tuple[int, int]:
    def on_host(value: Any, *shape: int) -> Any:
        if isinstance(value, Tensor):
            return small_input("window_size", value, INDEX_DTYPES, None, shape).tolist()
        return value

    sides = on_host(window_size, 2)
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise ArgumentTypeError(f"window_size must be (left, right), got {window_size!r}")
    left, right = (integer("window_size", on_host(side), -1) for side in sides)
    return left, right


def _mask(left: int, right: int, chunk: int, causal: bool, q_len: int) -> tuple[Call, Local]:
    causal = causal or right == 0
    furthest = min(q_len, chunk or q_len) - 1  # the most keys that follow a query in its chunk
    return (
        {"causal": causal, "window": None if left < 0 else min(left + 1, MAX_KEYS)},
        Local(min(chunk, MAX_KEYS), right if not causal and 0 < right < furthest else 0),
    )


def _check_hints(q: Tensor, metadata: Any, pack_gqa: Any, sm_margin: Any, fa_version: Any) -> None:
    """These only steer FlashAttention's own kernels, and have no bearing on the result."""
    if metadata is not None:
        small_input("scheduler_metadata", metadata, [torch.int32], q.device, ["any length"])
    if pack_gqa is not None:
        boolean("pack_gqa", pack_gqa)
    integer("sm_margin", sm_margin, 0)
    integer("fa_version", fa_version, 2, 4)


def _index(name: str, value: Any, q: Tensor, *shape: int | str) -> Tensor | None:
    return None if value is None else small_input(name, value, INDEX_DTYPES, q.device, shape)


def _table(
    q: Tensor, batch: int, block_table: Any, page_table: Any, rows: Any, checks_values: bool
) -> Tensor | None:
    if block_table is not None and page_table is not None:
        raise ArgumentError("pass block_table or page_table, not both")
    name, table = ("block_table", block_table) if page_table is None else ("page_table", page_table)
    rows = _index("cache_batch_idx", rows, q, batch)
    table = _index(name, table, q, batch if rows is None else "rows", "max_pages")
    if rows is None:
        return table
    if table is None:
        return rows[:, None]  # each row of the cache is one long page
    if batch and not len(table):
        raise ArgumentError(f"{name} has no rows for cache_batch_idx to pick")
    inside = rows.clamp(0, max(0, len(table) - 1))
    outside = inside != rows
    if checks_values and outside.any():
        row = int(outside.nonzero()[0])
        raise ArgumentError(
            f"row {row}: cache_batch_idx is {int(rows[row])}, but {name} has {len(table)} rows"
        )
    return table[inside].masked_fill_(outside[:, None], -1)


def _lengths(cache_seqlens: Any, q: Tensor, batch: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        return small_input("cache_seqlens", cache_seqlens, INDEX_DTYPES, q.device, [batch])
    length = integer("cache_seqlens", cache_seqlens, 0, MAX_KEYS)
    return q.new_full((batch,), length, dtype=torch.int32)


def _per_head(name: str, values: Any, q: Tensor, batch: int, heads: int) -> Tensor | None:
    """`[heads]`, or `[B, heads]` where the rows are not certain to be equal."""
    if values is None:
        return None
    dense = small_input(name, values, [torch.float32], q.device, [heads], [batch, heads], [1], [])
    if dense.dim() < 2:
        return dense.expand(heads).contiguous()
    return dense[0] if batch == 1 or (batch and values.stride(0) == 0) else dense


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int | None = 0,
    scheduler_metadata: Tensor | None = None,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    fa_version: int = 2,
    out: Tensor | None = None,
    **unsupported: Any,
) -> Any:
    """FlashAttention 2's function, with the keywords of version 3 and of vLLM's fork.

    `cache_seqlens` is the length before `k` and `v` are appended in place. The lse is `[B, H, Q]`,
    or `[H, T]` with `cu_seqlens_q`, and +inf for an empty row.
    """
    refuse_unsupported(unsupported, _IDLE)
    q_axes = ("B", "Q", "Hq", "D") if cu_seqlens_q is None else ("T", "Hq", "D")
    q = small_input("q", q, _DTYPES, None, q_axes)
    tensor("k_cache", k_cache, _DTYPES, q.device, ("pages", "P", "Hkv", q.size(-1)))
    tensor("v_cache", v_cache, [k_cache.dtype], q.device, (*k_cache.shape[:3], "Dv"))
    if q.dtype in FP8_DTYPES:
        q = q.bfloat16()  # exact, and the dtype of version 3's result
    check_out(out, q, v_cache.size(-1))
    keep_apart(out, k_cache=k_cache, v_cache=v_cache)
    _check_hints(q, scheduler_metadata, pack_gqa, sm_margin, fa_version)
    batch, q_len = q.shape[:2]
    if (cu_seqlens_q := _index("cu_seqlens_q", cu_seqlens_q, q, "B + 1")) is not None:
        if (batch := len(cu_seqlens_q) - 1) < 0:
            raise ArgumentError("cu_seqlens_q needs at least 1 entry, got 0")
        q_len = min(integer("max_seqlen_q", max_seqlen_q, min(1, len(q))), len(q))
    eager = not torch.compiler.is_compiling()
    checks_values = eager and (q.is_cpu or wants_value_checks())
    table = _table(q, batch, block_table, page_table, cache_batch_idx, checks_values)
    if table is None:
        if len(k_cache) < batch:
            raise ArgumentError(f"k_cache has {len(k_cache)} rows for {batch} requests")
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    appends = k is not None or v is not None
    if cache_seqlens is None:
        if appends:
            raise ArgumentError("k and v need cache_seqlens, which says where to append them")
        cache_seqlens = k_cache.size(1) * (1 if table is None else table.size(1))
    lengths = _lengths(cache_seqlens, q, batch)
    left, right = _window_sides(window_size)
    chunk = 0 if attention_chunk is None else integer("attention_chunk", attention_chunk, 0)
    mask, local = _mask(left, right, chunk, boolean("causal", causal), q_len)
    kv_heads = k_cache.size(2)
    k_scale = _per_head("k_descale", k_descale, q, batch, kv_heads)
    if (q_scale := _per_head("q_descale", q_descale, q, batch, kv_heads)) is not None:
        k_scale = q_scale if k_scale is None else q_scale * k_scale
    call = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "seq_lens": lengths,
        "block_table": table,
        "seq_starts": _index("cache_leftpad", cache_leftpad, q, batch),
        "cu_seqlens_q": cu_seqlens_q,
        "max_q_len": None if cu_seqlens_q is None else q_len,
        "scale": None if softmax_scale is None else number("softmax_scale", softmax_scale),
        "softcap": softcap if number("softcap", softcap) > 0 else None,
        "alibi_slopes": _per_head("alibi_slopes", alibi_slopes, q, batch, q.size(-2)),
        "k_scale": k_scale,
        "v_scale": _per_head("v_descale", v_descale, q, batch, kv_heads),
        **mask,
    }
    splits = integer("num_splits", num_splits, 0, MAX_SPLITS) or None
    return_lse = boolean("return_softmax_lse", return_softmax_lse)

    rotary, rotary_seqlens = None, _index("rotary_seqlens", rotary_seqlens, q, batch)
    if rotary_cos is not None or rotary_sin is not None:
        interleaved = boolean("rotary_interleaved", rotary_interleaved)
        starts = lengths if rotary_seqlens is None else rotary_seqlens
        cos, sin = with_dense_rows(rotary_cos), with_dense_rows(rotary_sin)
        rotary = append.Rotary(cos, sin, interleaved, starts)
    if not appends and (rotary is not None or cu_seqlens_k_new is not None):
        raise ArgumentError("rotary_cos, rotary_sin and cu_seqlens_k_new need k and v to append")
    with torch.no_grad():
        write = None
        if appends:
            by_query = causal or chunk > 0 or (left, right) != (-1, -1)
            new = (with_dense_rows(k), with_dense_rows(v), with_dense_rows(cu_seqlens_k_new))
            call, write = prepare_append(call, *new, rotary, by_query, any(local), checks_values)
        attention = Attention(call, local, splits, return_lse)
        if checks_values:
            attention.check_regrouped_lengths()
        if write is not None:
            if eager:
                attention.rehearse(checks_values)
            write()
        attended, lse = attention.run()
        if out is not None:
            attended = out.copy_(attended)
        result = attended if lse is None else (attended, heads_first(lse))
    inputs = (q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes)
    return forbid_backward(result, (*inputs, q_descale, k_descale, v_descale), out)


def flash_attn_3_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    **others: Any,
) -> Any:
    """`flash_attn_with_kvcache` with version 3's order of arguments, and its -inf for no keys."""
    result = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
        cache_leftpad, qv=qv, page_table=page_table, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new, max_seqlen_q=max_seqlen_q, rotary_seqlens=rotary_seqlens,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, softmax_scale=softmax_scale,
        causal=causal, window_size=window_size, attention_chunk=attention_chunk, softcap=softcap,
        rotary_interleaved=rotary_interleaved, scheduler_metadata=scheduler_metadata,
        num_splits=num_splits, pack_gqa=pack_gqa, sm_margin=sm_margin,
        return_softmax_lse=return_softmax_lse, **others,
    )  # fmt: skip
    if not return_softmax_lse:
        return result
    out, lse = result
    return out, lse.masked_fill(lse == math.inf, -math.inf)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """An empty `scheduler_metadata`: xsplit schedules on the device, from each call's lengths."""
    lengths = small_input("cache_seqlens", cache_seqlens, INDEX_DTYPES, None, ["B"])
    return lengths.new_empty(0, dtype=torch.int32)
