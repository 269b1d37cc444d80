"""Where results go: partial ones to scratch, finished ones to out and lse."""

import triton
import triton.language as tl

from .args import Args, Rows, given, has, load_float, load_scale, row_offset
from .device import LN_2, LOG2_E, NEG_INF, narrow


@triton.jit
def record_of(args: Args, token: tl.tensor) -> tl.tensor:
    """Points at a token's first split, which one past its last follows."""
    return args.scratch.to(tl.pointer_type(tl.int32)) + 2 * token


@triton.jit
def slot_of(args: Args, token: tl.tensor, number: tl.tensor) -> tl.tensor:
    return token.to(tl.int64) * args.token_slots + number.to(tl.int64) * args.split_slots


@triton.jit
def partial_of(args: Args, slot: tl.tensor, head: tl.tensor) -> tl.tuple:
    """Points at the lse and the output of one split of a row."""
    row = slot * args.q_heads + head
    lse = (args.scratch + args.partial_lse_offset).to(tl.pointer_type(tl.float32))
    out = (args.scratch + args.partial_out_offset).to(tl.pointer_type(tl.float32))
    return lse + row, out + row * args.value_dim


@triton.jit
def finite_or_zero(running_max: tl.tensor) -> tl.tensor:
    """What to subtract before exp2, so that a row with no key yet weighs 0 and not NaN."""
    return tl.where(running_max == NEG_INF, 0.0, running_max)


@triton.jit
def finish(args: Args, rows: Rows, out: tl.tuple, lse: tl.tensor, first_dim: tl.tensor) -> None:
    """Adds the sink, applies v_scale and stores. `lse` is base 2.

    `out` is normalised: slabs `[rows, dims]` that lie side by side from `first_dim` on.
    Both kernels end here, so a lone split gives the bits that merging it with empty ones gives.
    """
    head, live = rows.head, rows.live
    has_sink = live & given(args.sinks)
    sink = load_float(args, args.sinks, has(args, "sinks_float32"), head, has_sink)
    sink = tl.where(has_sink, sink, NEG_INF)
    v_scale = load_scale(args.v_scales, rows.kv_head * args.v_scale_stride)
    # Only the difference is exponentiated, so a sink that is infinite in base 2 gives no NaN.
    excess = sink * LOG2_E - lse
    with_sink = tl.maximum(lse * LN_2, sink) + tl.log2(1 + tl.exp2(-tl.abs(excess))) * LN_2
    empty = lse == NEG_INF
    factor = v_scale * args.v_scale * (1 / (1 + tl.exp2(excess)))
    offset = row_offset(
        args, rows, args.out_batch_stride, args.out_token_stride, args.out_head_stride
    )
    target = args.out.to(tl.pointer_type(tl.int16)) + offset[:, None]
    width: tl.constexpr = out[0].shape[1]
    for slab in tl.static_range(len(out)):
        # Adding zero turns -0 into +0, as a merge's sum does.
        value = tl.where(empty[:, None], 0.0, out[slab] * factor[:, None] + 0.0)
        bits = tl.where(
            has(args, "q_bfloat16"),
            narrow(value, tl.bfloat16).to(tl.int16, bitcast=True),
            narrow(value, tl.float16).to(tl.int16, bitcast=True),
        )
        dims = first_dim + (tl.arange(0, width) + slab * width)[None, :]
        tl.store(target + dims, bits, live[:, None] & (dims < args.value_dim))
    tl.store(
        args.lse.to(tl.pointer_type(tl.float32)) + rows.token.to(tl.int64) * args.q_heads + head,
        tl.where(empty, sink, with_sink),
        live & (first_dim == 0) & given(args.lse),
    )
