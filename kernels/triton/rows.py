"""The (query, head) pairs that a block holds: their queries, and what the options do to logits.

Logits are `[keys, rows]`. With keys on the matrix unit's long axis, few rows waste little of it.
"""

import triton
import triton.language as tl

from .args import Args, Rows, given, has, load_float, load_scale, row_offset, widen
from .device import LN_2, LOG2_E, SLAB, tanh
from .prefixes import member
from .requests import Request


@triton.jit
def rows_of(
    args: Args, request: Request, kv_head: tl.tensor, first_row: tl.tensor, cfg: tl.constexpr
) -> Rows:
    """`first_row` counts from the first query of the pass."""
    first_query = first_row // args.group
    row = first_row - first_query * args.group + tl.arange(0, cfg.rows)
    # A quotient this small is exact in float32, at a tenth of the instructions.
    later = ((row + 0.5) * (1.0 / args.group)).to(tl.int32)
    query = request.first_query + first_query + later
    head = (kv_head - later) * args.group + row
    origin = tl.where(given(args.cu_seqlens_q), request.first_token, request.index)
    # A sparse row's count of queries is a constant, which takes no register.
    live = query < (request.q_len if cfg.sparse else request.query_stop)
    token = request.first_token + query
    if cfg.grouped:
        own = member(args, token)
        origin = own // args.batch_tokens
        query = own - origin * args.batch_tokens
    return Rows(origin, kv_head, query, token, head, live)


@triton.jit
def _fit_float16(args: Args, q: tl.tuple, cfg: tl.constexpr) -> tl.tuple:
    """The bits of q as float16, each row divided by a power of two to fit; and that power."""
    largest = tl.abs(widen(args, q[0]))
    for slab in tl.static_range(1, cfg.key_slabs):
        largest = tl.maximum(largest, tl.abs(widen(args, q[slab])))
    biased = tl.max(largest, 1).to(tl.int32, bitcast=True) >> 23
    exponent = tl.minimum(tl.maximum(biased, 64), 254) - (127 + 14)
    inverse = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
    fitted = ()
    for slab in tl.static_range(cfg.key_slabs):
        fitted += ((widen(args, q[slab]) * inverse[:, None]).to(tl.float16),)
    return fitted, ((127 + exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def load_q(args: Args, rows: Rows, cfg: tl.constexpr) -> tl.tuple:
    """Slabs `[rows, SLAB]`, and what turns each row's products into base-2 logits."""
    offset = row_offset(args, rows, args.q_batch_stride, args.q_token_stride, args.q_head_stride)
    dtype: tl.constexpr = tl.int16 if cfg.widened else tl.bfloat16 if cfg.bfloat16 else tl.float16
    source = args.q.to(tl.pointer_type(dtype)) + offset[:, None]
    q = ()
    for slab in tl.static_range(cfg.key_slabs):
        dims = slab * SLAB + tl.arange(0, SLAB)[None, :]
        q += (tl.load(source + dims, rows.live[:, None] & (dims < cfg.head_dim), 0.0),)
    k_scale = load_scale(args.k_scales, rows.kv_head * args.k_scale_stride)
    scale = tl.zeros([cfg.rows], tl.float32) + args.scale * k_scale * LOG2_E
    if cfg.widened:
        # A narrow cache widens most cheaply to float16, so the queries follow it there.
        q, power = _fit_float16(args, q, cfg)
        scale *= power
    return q, scale


@triton.jit
def draft_allows(
    args: Args, request: Request, rows: Rows, first_key: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    column = (first_key - request.position + tl.arange(0, cfg.tile))[:, None]
    mask = args.draft_mask + request.index * args.mask_batch_stride
    live = (column >= 0) & (column < request.q_len) & rows.live[None, :]
    allowed = tl.load(mask + rows.query[None, :] * args.mask_row_stride + column, live, 0)
    return (column < 0) | (allowed != 0)


@triton.jit
def visible(
    args: Args,
    request: Request,
    rows: Rows,
    first_key: tl.tensor,
    live: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Which rows see which of a tile's `live` keys."""
    if cfg.sparse:
        return live[:, None]
    elif cfg.tree:
        return live[:, None] & draft_allows(args, request, rows, first_key, cfg)
    else:
        # Beyond every row's end, a key that is not live needs no test of its own in each row.
        keys = tl.where(live, first_key + tl.arange(0, cfg.tile), 2**31 - 1)[:, None]
        query = rows.token - request.first_token if cfg.grouped else rows.query
        after = request.position + query + 1
        begin = tl.where(args.window > 0, after - args.window, 0)
        end = tl.where(has(args, "causal"), after, request.end)
        return (keys >= begin[None, :]) & (keys < end[None, :])


@triton.jit
def load_slopes(args: Args, rows: Rows) -> tl.tensor:
    live = rows.live & given(args.alibi_slopes)
    return load_float(args, args.alibi_slopes, has(args, "alibi_slopes_float32"), rows.head, live)


@triton.jit
def load_bias(
    args: Args,
    request: Request,
    rows: Rows,
    slopes: tl.tensor,
    first_key: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:
    """What ALiBi and rel_bias add to a tile's base-2 logits."""
    # As `[rows, keys]`, which leaves each thread with one row's address.
    first_distance = request.position - first_key
    distance = first_distance + rows.query[:, None] - tl.arange(0, cfg.tile)[None, :]
    bias = -slopes[:, None] * tl.abs(distance).to(tl.float32)
    if first_distance - cfg.tile < args.bias_extent:
        offset = row_offset(
            args, rows, args.bias_batch_stride, args.bias_token_stride, args.bias_head_stride
        )
        near = (distance >= 0) & (distance < args.bias_extent) & rows.live[:, None]
        wide = has(args, "rel_bias_float32")
        bias += load_float(args, args.rel_bias, wide, offset[:, None] + distance, near)
    return tl.trans(bias * LOG2_E)


@triton.jit
def soft_cap(args: Args, logits: tl.tensor) -> tl.tensor:
    if args.softcap != 0:
        logits = tanh(logits * (LN_2 / args.softcap)) * args.softcap * LOG2_E
    return logits
