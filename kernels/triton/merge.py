"""Merges the splits of every row, for all three operators.

A column is four dims of one head. `cfg.ways` lanes share a column's splits, each keeps a running
softmax over its own, and one reduction joins them.
"""

import triton
import triton.language as tl

from ..._spec import triton_variants
from .args import Args, clamp, given, has, load_index
from .device import NEG_INF, wait_for_inputs
from .results import finish, finite_or_zero, partial_of, record_of
from .schedule import POSITIONAL

_COLUMN_DIMS = tl.constexpr(triton_variants.MERGE_COLUMN_DIMS)


@triton.jit
def _has_owner(args: Args, token: tl.tensor) -> tl.tensor:
    ragged, wide = given(args.cu_seqlens_q), has(args, "cu_seqlens_q_int64")
    first = load_index(args.cu_seqlens_q, wide, token * 0, ragged)
    stop = load_index(args.cu_seqlens_q, wide, args.batch, ragged)
    return ~ragged | ((token >= first) & (token < stop))


@triton.jit
def _merge_splits(
    args: Args,
    token: tl.tensor,
    head: tl.tensor,
    first_dim: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tuple:
    """The normalised output `[columns, dims]` and base-2 lse. Empty splits change no bit."""
    top = tl.full([cfg.ways, cfg.columns, 1], NEG_INF, tl.float32)
    total = tl.zeros([cfg.ways, cfg.columns, 1], tl.float32)
    out = tl.zeros([cfg.ways, cfg.columns, _COLUMN_DIMS], tl.float32)
    dims = first_dim[None, :, None] + tl.arange(0, _COLUMN_DIMS)[None, None, :]
    # Splits at fixed positions keep their place in the sum when a window drops earlier ones.
    origin = tl.where(args.mode == POSITIONAL, first & -cfg.ways, first)
    for start in range(origin, stop, cfg.ways):
        number = start + tl.arange(0, cfg.ways)[:, None, None]
        live = (number >= first) & (number < stop)
        partial_lse, partial_out = partial_of(args, token, head[None, :, None], number)
        lse = tl.load(partial_lse, live, NEG_INF)
        part = tl.load(partial_out + dims, live, 0.0)
        new_top = tl.maximum(top, lse)
        base = finite_or_zero(new_top)
        decay, weight = tl.exp2(top - base), tl.exp2(lse - base)
        total = total * decay + weight
        out = out * decay + tl.where(lse == NEG_INF, 0.0, part) * weight
        top = new_top
    row_top = tl.max(top, 0)
    weight = tl.exp2(top - finite_or_zero(row_top)[None, :, :])
    row_total = tl.sum(total * weight, 0)
    merged = tl.sum(out * weight, 0) * (1 / row_total)
    return merged, tl.reshape(row_top + tl.log2(row_total), [cfg.columns])


@triton.jit
def xsplit_merge(args: Args, cfg: tl.constexpr) -> None:
    column = tl.program_id(0) * cfg.columns + tl.arange(0, cfg.columns)
    head_columns = args.value_dim // _COLUMN_DIMS
    live = column < args.q_heads * head_columns
    head = tl.minimum(column // head_columns, args.q_heads - 1)
    first_dim = column % head_columns * _COLUMN_DIMS
    wait_for_inputs(cfg)
    token = tl.program_id(1)
    while token < args.tokens:
        # Bad query bounds can leave a record unwritten, and it must not lead out of scratch.
        first = clamp(tl.load(record_of(args, token)), args.split_limit)
        count = clamp(tl.load(record_of(args, token) + 1), args.split_limit) - first
        count = tl.where(_has_owner(args, token), tl.maximum(count, 0), 0)
        if count != 1:
            out, lse = _merge_splits(args, token, head, first_dim, first, first + count, cfg)
            finish(args, (out,), lse, token + tl.zeros_like(head), head, live, first_dim)
        token += tl.num_programs(1)
