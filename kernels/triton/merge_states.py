"""Merges attention over disjoint sets of keys. A block holds some dims of some rows."""

import triton
import triton.language as tl

from ..._spec.variants.triton_small import MERGE_DIMS, MERGE_ROWS
from .device import LN_2, LOG2_E, NEG_INF, wait_for_inputs
from .elements import from_float, load_bits, pick, pick_address, size_of, store_bits, to_float
from .results import finite_or_zero

_ROWS = tl.constexpr(MERGE_ROWS)
_DIMS = tl.constexpr(MERGE_DIMS)
_IN_FLIGHT = tl.constexpr(2)  # parts


@triton.jit
def _load_part(args: tl.tuple, part: tl.tensor, row: tl.tensor, dim: tl.tensor) -> tl.tuple:
    """The bits of its out and its lse."""
    own, steps = tl.where(args.stacked != 0, 0, part), tl.where(args.stacked != 0, part, 0)
    outer, inner = row // args.inner_rows, row % args.inner_rows
    out = pick_address(args.outs, own) + steps * args.out_part_stride
    out += outer * pick(args.out_outer_stride, own) + inner * pick(args.out_inner_stride, own)
    lse = pick_address(args.lses, own) + steps * args.lse_part_stride
    lse += outer * pick(args.lse_outer_stride, own) + inner * pick(args.lse_inner_stride, own)
    live = (row < args.rows) & (part < args.parts)
    return (
        load_bits(out, dim, args.out_kind, live & (dim < args.width)),
        load_bits(lse, 0, args.lse_kind, live),
    )


@triton.jit
def xsplit_merge_states(args: tl.tuple, cfg: tl.constexpr) -> None:
    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]
    dim = tl.program_id(1) * _DIMS + tl.arange(0, _DIMS)[None, :]
    running_max = tl.full([_ROWS, 1], NEG_INF, tl.float32)
    total = tl.zeros([_ROWS, 1], tl.float32)
    out = tl.zeros([_ROWS, _DIMS], tl.float32)
    wait_for_inputs(cfg)
    for first in range(0, args.parts, _IN_FLIGHT):
        loaded = ()
        for step in tl.static_range(_IN_FLIGHT):
            loaded += _load_part(args, first + step, row, dim)
        for step in tl.static_range(_IN_FLIGHT):
            part = to_float(loaded[2 * step], args.out_kind, cfg)
            lse = to_float(loaded[2 * step + 1], args.lse_kind, cfg)
            lse = tl.where(first + step < args.parts, lse, NEG_INF)
            new_max = tl.maximum(running_max, lse)
            base = finite_or_zero(new_max)
            decay, weight = tl.exp2((running_max - base) * LOG2_E), tl.exp2((lse - base) * LOG2_E)
            total = total * decay + weight
            out = out * decay + tl.where(lse == NEG_INF, 0.0, part * weight)
            running_max = new_max

    out = tl.where(total == 0, 0.0, out * (1 / total))
    target = args.out + row.to(tl.int64) * args.width * size_of(args.out_kind)
    live = row < args.rows
    store_bits(
        target, dim, args.out_kind, from_float(out, args.out_kind), live & (dim < args.width)
    )
    tl.store(
        args.lse.to(tl.pointer_type(tl.float32)) + row,
        tl.where(running_max == -NEG_INF, running_max, running_max + tl.log2(total) * LN_2),
        live & (tl.program_id(1) == 0),
    )
