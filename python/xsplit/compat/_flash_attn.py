"""FlashAttention's `flash_attn_with_kvcache`."""

from typing import Any

import torch
from torch import Tensor

from .. import _api
from .._eager import append as _append
from .._errors import ArgumentError, ArgumentTypeError
from .._interop.autograd import forbid_backward
from .._planning.choices import resolve_options, wants_value_checks
from .._problem import arguments as _operands
from .._problem.checks.scalars import MAX_KEYS, MAX_ROWS, MAX_SPLITS, boolean, integer, number
from .._problem.checks.tensors import INDEX_DTYPES, optional, tensor
from .._problem.checks.values import check_values
from .._runtime.plans import resolve
from .._spec.formats import FP8_DTYPES, QUERY_DTYPES
from ._conventions import heads_first, refuse_unsupported, with_dense_rows

_IDLE = {
    "qv": (None,),
    "attention_chunk": (0, None),
    "scheduler_metadata": (None,),
    "pack_gqa": (None, True),  # xsplit always packs a group's heads
    "sm_margin": (0,),
}
_DTYPES = (*QUERY_DTYPES, *FP8_DTYPES)
_PER_HEAD = ("alibi_slopes", "k_scale", "v_scale")


def _mask(window_size: Any, causal: bool, q_len: int) -> dict[str, Any]:
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise ArgumentTypeError(f"window_size must be (left, right), got {window_size!r}")
    left, right = (integer("window_size", side, -1) for side in window_size)
    causal = boolean("causal", causal) or right == 0
    if not causal and 0 < right < q_len - 1:
        raise ArgumentError(
            f"xsplit does not support a window_size whose right side hides only some later queries;"
            f" it must be -1, 0, or {q_len - 1} or more, got {right}"
        )
    return {"causal": causal, "window": None if left < 0 else left + 1}


def _one_table(q: Tensor, batch: int, **tables: Tensor | None) -> Tensor | None:
    given = [(name, table) for name, table in tables.items() if table is not None]
    if len(given) > 1:
        raise ArgumentError(f"pass {given[0][0]} or {given[1][0]}, not both")
    if not given:
        return None
    name, table = given[0][0], with_dense_rows(given[0][1])
    if name == "cache_batch_idx":
        # Each row of the cache is one long page.
        return tensor(name, table, INDEX_DTYPES, q.device, [batch])[:, None]
    return tensor(name, table, INDEX_DTYPES, q.device, (batch, "max_pages"))


def _lengths(cache_seqlens: Any, q: Tensor, batch: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        given = with_dense_rows(cache_seqlens)
        return tensor("cache_seqlens", given, INDEX_DTYPES, q.device, [batch])
    length = integer("cache_seqlens", cache_seqlens, 0, MAX_KEYS)
    return q.new_full((batch,), length, dtype=torch.int32)


def _per_head(name: str, values: Any, q: Tensor, batch: int, heads: int) -> Tensor | None:
    """`[heads]`, or `[B, heads]` where the rows are not certain to be equal."""
    if values is None:
        return None
    if isinstance(values, Tensor) and values.shape == (batch, heads) and batch:
        values = values[0] if batch == 1 or values.stride(0) == 0 else values
    forms: tuple[list[int], ...] = ([heads], [batch, heads], [1], [])
    values = tensor(name, with_dense_rows(values), [torch.float32], q.device, *forms)
    return values if values.dim() == 2 else values.expand(heads).contiguous()


def _for_request(call: dict[str, Any], b: int) -> dict[str, Any]:
    own = {name: call[name][b] for name in _PER_HEAD if _varies(call[name])}
    rows = ["seq_lens", "seq_starts", "block_table"]
    if call["block_table"] is None:
        rows += ["k_cache", "v_cache"]
    if call["cu_seqlens_q"] is None:
        rows.append("q")
    else:
        own["cu_seqlens_q"] = call["cu_seqlens_q"][b : b + 2]
    return call | own | {name: call[name][b : b + 1] for name in rows if call[name] is not None}


def _varies(values: Tensor | None) -> bool:
    return values is not None and values.dim() == 2


def _calls(call: dict[str, Any]) -> list[dict[str, Any]]:
    """`decode` takes slopes and scales by head, so those given by request need a call each."""
    if not any(_varies(call[name]) for name in _PER_HEAD):
        return [call]
    requests = [_for_request(call, b) for b in range(len(call["seq_lens"]))]
    return requests or [call | dict.fromkeys(_PER_HEAD)]


def _attend(call: dict[str, Any], num_splits: int | None, return_lse: bool) -> Any:
    calls = _calls(call)
    if len(calls) == 1:
        return _api.decode(**calls[0], num_splits=num_splits, return_lse=return_lse)
    results = [_api.decode(**own, num_splits=num_splits, return_lse=True) for own in calls]
    outs, lses = zip(*results, strict=True)
    if call["cu_seqlens_q"] is None:
        out, lse = torch.cat(outs), torch.cat(lses)
    else:
        request = _append.Tokens.of(call["q"], call["cu_seqlens_q"]).request
        own_rows = (request, torch.arange(len(request), device=request.device))
        out, lse = torch.stack(outs)[own_rows], torch.stack(lses)[own_rows]
    return (out, lse) if return_lse else out


def _rehearse(call: dict[str, Any], num_splits: int | None, checks_values: bool) -> None:
    """Raises whatever `_attend` would, while the cache is still untouched."""
    for own in _calls(call):
        check, given, settings = _operands.of_decode(**own)
        problem = check(given, *settings)
        if checks_values:
            check_values(problem, given)
    options = resolve_options(None, num_splits, None)
    resolve(problem.shape, problem.device, options, MAX_ROWS, None)


def _append_to_cache(
    call: dict[str, Any],
    k: Any,
    v: Any,
    bounds: Tensor | None,
    rotary: _append.Rotary | None,
    rotates_by_query: bool,
    num_splits: int | None,
) -> dict[str, Any]:
    """Writes the new tokens, and gives the call that attends to them."""
    q, k_cache, v_cache, before = (call[name] for name in ("q", "k_cache", "v_cache", "seq_lens"))
    call = call | {
        "seq_lens": before + _append.count_new_tokens(k, v, bounds, k_cache, v_cache, len(before))
    }
    if rotary is not None:
        rotary.check(q, len(before))
    eager = not torch.compiler.is_compiling()
    checks_values = eager and (wants_value_checks() or q.device.type == "cpu")
    if checks_values:
        _append.check_append_values(before, bounds, len(k))
    if not len(before):
        return call
    tokens = _append.Tokens.of(k, bounds)
    slots = _append.slots_for(tokens, before, call["block_table"], k_cache, checks_values)
    if eager:
        _rehearse(call, num_splits, checks_values)
    if rotary is not None:
        queries = _append.Tokens.of(q, call["cu_seqlens_q"])
        call["q"] = rotary.apply(q, queries, rotates_by_query, checks_values)
        k = rotary.apply(k, tokens, True, checks_values)
    _append.write(k_cache, v_cache, k, v, slots)
    return call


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
    window_size: tuple[int, int] = (-1, -1),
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
    **unsupported: Any,
) -> Any:
    """FlashAttention 2's function, with the keywords of version 3.

    `cache_seqlens` is the length before `k` and `v` are appended in place. The lse is `[B, H, Q]`,
    or `[H, T]` with `cu_seqlens_q`, and +inf for an empty row.
    """
    refuse_unsupported(unsupported, _IDLE)
    q_axes = ("B", "Q", "Hq", "D") if cu_seqlens_q is None else ("T", "Hq", "D")
    q = tensor("q", with_dense_rows(q), _DTYPES, None, q_axes)
    tensor("k_cache", k_cache, _DTYPES, q.device, ("pages", "P", "Hkv", q.size(-1)))
    tensor("v_cache", v_cache, [k_cache.dtype], q.device, (*k_cache.shape[:3], "Dv"))
    if q.dtype in FP8_DTYPES:
        q = q.bfloat16()  # exact, and the dtype of version 3's result
    batch, q_len = q.shape[:2]
    if cu_seqlens_q is not None:
        batch = len(tensor("cu_seqlens_q", cu_seqlens_q, INDEX_DTYPES, q.device, ["B + 1"])) - 1
        q_len = integer("max_seqlen_q", max_seqlen_q, 0)
    table = _one_table(
        q, batch, block_table=block_table, page_table=page_table, cache_batch_idx=cache_batch_idx
    )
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
    optional("cache_leftpad", cache_leftpad, INDEX_DTYPES, q.device, [batch])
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
        "seq_starts": cache_leftpad,
        "cu_seqlens_q": cu_seqlens_q,
        "max_q_len": None if cu_seqlens_q is None else max_seqlen_q,
        "scale": None if softmax_scale is None else number("softmax_scale", softmax_scale),
        "softcap": softcap if number("softcap", softcap) > 0 else None,
        "alibi_slopes": _per_head("alibi_slopes", alibi_slopes, q, batch, q.size(-2)),
        "k_scale": k_scale,
        "v_scale": _per_head("v_descale", v_descale, q, batch, kv_heads),
        **_mask(window_size, causal, q_len),
    }
    splits = integer("num_splits", num_splits, 0, MAX_SPLITS) or None
    return_lse = boolean("return_softmax_lse", return_softmax_lse)

    rotary = None
    if rotary_cos is not None or rotary_sin is not None or rotary_seqlens is not None:
        interleaved = boolean("rotary_interleaved", rotary_interleaved)
        starts = lengths if rotary_seqlens is None else rotary_seqlens
        rotary = _append.Rotary(rotary_cos, rotary_sin, interleaved, starts)  # type: ignore[arg-type]
    if not appends and (rotary is not None or cu_seqlens_k_new is not None):
        raise ArgumentError("rotary_cos, rotary_sin and cu_seqlens_k_new need k and v to append")
    with torch.no_grad():
        if appends:
            by_query = causal or tuple(window_size) != (-1, -1)
            k, v = with_dense_rows(k), with_dense_rows(v)
            call = _append_to_cache(call, k, v, cu_seqlens_k_new, rotary, by_query, splits)
        result = _attend(call, splits, return_lse)
        if return_lse:
            result = result[0], heads_first(result[1])
    return forbid_backward(result, (q, k_cache, v_cache, k, v, alibi_slopes), None)
