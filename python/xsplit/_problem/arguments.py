"""Sorts each operator's arguments into tensors and plain settings, ready for its checks."""

from typing import Any

from torch import Tensor

from .._eager.latents import SparseKV
from .._errors import ArgumentTypeError
from .._runtime.call import Checker
from .checks.dense import check_decode, check_mla_decode
from .checks.sparse import check_sparse_decode
from .problem import Operands

Sorted = tuple[Checker, Operands, tuple[Any, ...]]


def of_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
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
) -> Sorted:
    k_scales = v_scales = None
    if k_scale is not None and isinstance(k_scale, Tensor):
        k_scales, k_scale = k_scale, None
    if v_scale is not None and isinstance(v_scale, Tensor):
        v_scales, v_scale = v_scale, None
    given = Operands(
        q, k_cache, v_cache, seq_lens, block_table, page_indptr, seq_starts, cu_seqlens_q,
        draft_mask, sinks, rel_bias, alibi_slopes, k_scales, v_scales,
    )  # fmt: skip
    return check_decode, given, (max_q_len, scale, causal, window, softcap, k_scale, v_scale)


def of_mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
    page_indptr: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_q_len: int | None = None,
    scale: float | None = None,
    causal: bool = True,
) -> Sorted:
    given = Operands(q, kv_cache, None, seq_lens, block_table, page_indptr, None, cu_seqlens_q)
    return check_mla_decode, given, (max_q_len, scale, causal)


def of_sparse_decode(
    q: Tensor,
    main: SparseKV,
    extra: SparseKV | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> Sorted:
    last = main if extra is None else extra
    for name, part in (("main", main), ("extra", last)):
        if not isinstance(part, SparseKV):
            raise ArgumentTypeError(f"{name} must be an xsplit.SparseKV, got {type(part).__name__}")
        if part.cache is None:
            raise ArgumentTypeError(f"{name}.cache must be a dense tensor, got None")
    given = Operands(
        q,
        main.cache,
        sinks=sinks,
        main_indices=main.indices,
        main_lengths=main.lengths,
        main_indptr=main.indptr,
        extra=None if extra is None else extra.cache,
        extra_indices=None if extra is None else extra.indices,
        extra_lengths=None if extra is None else extra.lengths,
        extra_indptr=None if extra is None else extra.indptr,
    )
    return check_sparse_decode, given, (scale, main.format, main.fp8, last.format, last.fp8)
