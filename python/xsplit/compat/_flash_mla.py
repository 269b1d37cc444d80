"""FlashMLA's decode functions."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _api
from .._eager.latents import SparseKV
from .._errors import ArgumentError
from .._interop.autograd import forbid_backward
from .._problem.checks.scalars import boolean
from .._problem.checks.tensors import INDEX_DTYPES, optional, tensor
from .._spec.formats import HALF_DTYPES, LATENT_FP8, LATENT_VALUE_DIM, PACKED_FORMATS, QUERY_DTYPES
from ._conventions import check_out, heads_first, keep_apart, refuse_unsupported

_FORMAT_OF_WIDTH = {PACKED_FORMATS[name].head_dim: name for name in ("v4", "v32")}
_FP8_OF_DTYPE = {torch.uint8: "e4m3fn", torch.int8: "e4m3fn"} | {
    fp8.dtype: name for name, fp8 in LATENT_FP8.items()
}
_IDLE = {"num_splits": (None,), "descale_q": (None,), "descale_k": (None,)}
_MAIN_NAMES = ("k_cache", "indices", "topk_length")
_EXTRA_NAMES = ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")


class _NoMetadata:
    """xsplit schedules on the device, from each call's own lengths."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[object, None]:
    """A placeholder for `tile_scheduler_metadata`, and None. Like FlashMLA's, it reads nothing."""
    return _NoMetadata(), None


def _sparse_part(
    q: Tensor, packed: bool, names: tuple[str, str, str], cache: Any, indices: Any, lengths: Any
) -> SparseKV:
    batch, q_len = q.shape[:2]
    dtypes = list(_FP8_OF_DTYPE) if packed else HALF_DTYPES
    tensor(names[0], cache, dtypes, q.device, ("pages", "P", 1, "width"))
    tensor(names[1], indices, INDEX_DTYPES, q.device, (batch, q_len, "topk"))
    optional(names[2], lengths, INDEX_DTYPES, q.device, [batch])
    if lengths is not None and q_len != 1:
        lengths = lengths.repeat_interleave(q_len)
    cache, indices = cache[:, :, 0], indices.flatten(0, 1)
    if not packed:
        return SparseKV(cache, indices, format="plain", lengths=lengths)
    format, fp8 = _FORMAT_OF_WIDTH[q.size(-1)], _FP8_OF_DTYPE[cache.dtype]
    return SparseKV(cache.view(torch.uint8), indices, format=format, fp8=fp8, lengths=lengths)


def _dense(
    q: Tensor, cache: Any, table: Any, lengths: Any, out: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """`mla_decode` has one KV head, so each takes a call with its group of query heads."""
    kv_heads = tensor("k_cache", cache, [q.dtype], q.device, ("pages", "P", "Hkv", "width")).size(2)
    if not kv_heads or q.size(2) % kv_heads:
        raise ArgumentError(f"q's {q.size(2)} heads must be a multiple of k_cache's {kv_heads}")
    tensor("cache_seqlens", lengths, INDEX_DTYPES, q.device, [len(q)])
    options |= {"seq_lens": lengths, "block_table": table, "return_lse": True}
    if kv_heads == 1:
        return _api.mla_decode(q, cache[:, :, 0], out=out, **options)
    keep_apart(out, k_cache=cache)
    groups = q.unflatten(2, (kv_heads, q.size(2) // kv_heads))
    parts = [_api.mla_decode(groups[:, :, h], cache[:, :, h], **options) for h in range(kv_heads)]
    joined, lse = (torch.cat(results, 2) for results in zip(*parts, strict=True))
    return joined if out is None else out.copy_(joined), lse


def _sparse(
    q: Tensor, parts: list[SparseKV], sink: Tensor | None, out: Tensor | None, scale: Any
) -> tuple[Tensor, Tensor]:
    # Flattening any other out could copy it, and the result would be lost.
    in_place = out is not None and (out.is_contiguous() or 1 in q.shape[:2])
    if not in_place:
        keep_apart(out, k_cache=parts[0].cache, extra_k_cache=parts[-1].cache)
    rows, lse = _api.sparse_decode(
        q.flatten(0, 1), *parts, scale=scale, return_lse=True,
        out=out.flatten(0, 1) if out is not None and in_place else None,
    )  # fmt: skip
    if sink is not None:
        # Applied here, because an lse that a large sink has swamped could not be recovered.
        rows.mul_((lse - sink).sigmoid().masked_fill(lse == -math.inf, 0)[..., None])
    if out is None:
        out = rows.unflatten(0, q.shape[:2])
    elif not in_place:
        out.copy_(rows.unflatten(0, q.shape[:2]))
    return out, lse.unflatten(0, q.shape[:2])


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    **unsupported: Any,
) -> tuple[Tensor, Tensor]:
    """FlashMLA's function: dense, or sparse with `indices`. Gives out and `lse [B, H, Q]`.

    As there, the lse leaves out the sink and is +inf for an empty row, and a sparse call has no
    use for `block_table` and `cache_seqlens`.
    """
    refuse_unsupported({"num_splits": num_splits, **unsupported}, _IDLE)
    if head_dim_v != LATENT_VALUE_DIM:
        raise ArgumentError(f"head_dim_v must be {LATENT_VALUE_DIM}, got {head_dim_v!r}")
    tensor("q", q, QUERY_DTYPES, None, *[("B", "Q", "H", width) for width in _FORMAT_OF_WIDTH])
    check_out(out, q, LATENT_VALUE_DIM)
    packed = boolean("is_fp8_kvcache", is_fp8_kvcache)
    extra = (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    if indices is None:
        sparse_only = {"is_fp8_kvcache": packed or None, "attn_sink": attn_sink}
        sparse_only |= {"topk_length": topk_length, **dict(zip(_EXTRA_NAMES, extra, strict=True))}
        for name, value in sparse_only.items():
            if value is not None:
                raise ArgumentError(f"{name} is for sparse attention, so it needs indices")
        out, lse = _dense(
            q, k_cache, block_table, cache_seqlens, out, scale=softmax_scale, causal=causal
        )
        return out, heads_first(lse)

    if boolean("causal", causal):
        raise ArgumentError("causal must be False with indices, which list what a query sees")
    optional("attn_sink", attn_sink, (torch.float32, q.dtype), q.device, [q.size(2)])
    parts = [_sparse_part(q, packed, _MAIN_NAMES, k_cache, indices, topk_length)]
    if any(value is not None for value in extra):
        parts.append(_sparse_part(q, packed, _EXTRA_NAMES, *extra))
    with torch.no_grad():
        attended, lse = _sparse(q, parts, attn_sink, out, softmax_scale)
    return forbid_backward(
        (attended, heads_first(lse)), (q, k_cache, extra_k_cache, attn_sink), out
    )
