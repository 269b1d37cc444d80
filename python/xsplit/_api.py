"""The three attention operators."""

from typing import Any

from torch import Tensor

from . import _call, _operands
from ._latents import SparseKV
from ._options import NumSplits
from ._plan import Plan


def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
    *,
    page_indptr: Tensor | None = None,
    seq_starts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_q_len: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    draft_mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    rel_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    policy: str | None = None,
    num_splits: NumSplits | None = None,
    backend: str | None = None,
    plan: Plan | None = None,
) -> Any:
    """Attention of each request's newest tokens over its KV cache.

    `q` is `[B, Hq, D]`, `[B, Q, Hq, D]`, or `[T, Hq, D]` with `cu_seqlens_q` and `max_q_len`. The
    caches are `[pages, P, Hkv, D]`, or `[B, S, Hkv, D]` without a `block_table`. `seq_lens` counts
    the new tokens, which are already in the cache. Returns out, or (out, lse) with `return_lse`.
    docs/api.md gives every option's meaning.
    """
    arguments = _operands.of_decode(
        q, k_cache, v_cache, seq_lens, block_table, page_indptr, seq_starts, cu_seqlens_q,
        max_q_len, scale, causal, window, draft_mask, softcap, sinks, rel_bias, alibi_slopes,
        k_scale, v_scale,
    )  # fmt: skip
    return _call.run(*arguments, out, (return_lse, policy, num_splits, backend), plan)


def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
    *,
    page_indptr: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_q_len: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    out: Tensor | None = None,
    return_lse: bool = False,
    policy: str | None = None,
    num_splits: NumSplits | None = None,
    backend: str | None = None,
    plan: Plan | None = None,
) -> Any:
    """Latent attention: `q [B, (Q,) H, 576]` over one shared head, `kv_cache [pages, P, 576]`.

    The values are the first 512 dims of the keys. The other arguments are those of `decode`.
    """
    arguments = _operands.of_mla_decode(
        q, kv_cache, seq_lens, block_table, page_indptr, cu_seqlens_q, max_q_len, scale, causal
    )
    return _call.run(*arguments, out, (return_lse, policy, num_splits, backend), plan)


def sparse_decode(
    q: Tensor,
    main: SparseKV,
    extra: SparseKV | None = None,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    policy: str | None = None,
    num_splits: NumSplits | None = None,
    backend: str | None = None,
    plan: Plan | None = None,
) -> Any:
    """Latent attention of `q [rows, H, D]` over the slots that `main` and `extra` list for a row.

    Both lists share one softmax. The other arguments are those of `decode`.
    """
    arguments = _operands.of_sparse_decode(q, main, extra, scale, sinks)
    return _call.run(*arguments, out, (return_lse, policy, num_splits, backend), plan)
