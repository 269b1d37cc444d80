"""Merges the splits of every row, for all three operators.

A block holds `cfg.dims` dims of one head, and reads `cfg.ways` of their splits at a time.
"""

import triton
import triton.language as tl

from .args import Args, Rows, clamp, given, has, load_index
from .device import NEG_INF, wait_for_inputs
from .prefixes import PARTS, count_groups
from .results import finish, finite_or_zero, partial_of, record_of, slot_of
from .schedule import BALANCED


@triton.jit
def _has_owner(args: Args, token: tl.tensor) -> tl.tensor:
    ragged, wide = given(args.cu_seqlens_q), has(args, "cu_seqlens_q_int64")
    first = load_index(args.cu_seqlens_q, wide, token * 0, ragged)
    stop = load_index(args.cu_seqlens_q, wide, args.batch, ragged)
    return ~ragged | ((token >= first) & (token < stop))


@triton.jit
def _no_splits(cfg: tl.constexpr) -> tl.tuple:
    """A running max, the ways' totals and the output."""
    zeros = tl.zeros([cfg.ways], tl.float32), tl.zeros([cfg.dims], tl.float32)
    return tl.full([], NEG_INF, tl.float32), zeros[0], zeros[1]


@triton.jit
def _add_slots(
    args: Args, state: tl.tuple, slot: tl.tensor, live: tl.tensor, head: tl.tensor, dims: tl.tensor
) -> tl.tuple:
    """Empty splits change no bit."""
    running_max, total, out = state
    partial_lse, partial_out = partial_of(args, slot, head)
    lse = tl.load(partial_lse, live, NEG_INF)
    part = tl.load(partial_out[:, None] + dims, live[:, None] & (dims < args.value_dim), 0.0)
    new_max = tl.maximum(running_max, tl.max(lse))
    base = finite_or_zero(new_max)
    decay, weight = tl.exp2(running_max - base), tl.exp2(lse - base)
    added = tl.sum(tl.where(weight[:, None] == 0, 0.0, part * weight[:, None]), 0)
    return new_max, total * decay + weight, out * decay + added


@triton.jit
def _merge_splits(
    args: Args,
    token: tl.tensor,
    head: tl.tensor,
    dims: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tuple:
    state = _no_splits(cfg)
    # Fixed splits keep their place in the sum when a window drops earlier ones.
    origin = tl.where(args.mode == BALANCED, first, first & -cfg.ways)
    for start in range(origin, stop, cfg.ways):
        number = start + tl.arange(0, cfg.ways)
        live = (number >= first) & (number < stop)
        state = _add_slots(args, state, slot_of(args, token, number), live, head, dims)
    return state


@triton.jit
def _add_shared_parts(
    args: Args,
    state: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    dims: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tuple:
    slots = args.first_group_token + args.group_tokens + args.group_teams * args.group_split_slots
    for part in range(1, tl.where(_has_owner(args, token), PARTS, 0)):
        record = record_of(args, part * args.tokens + token)
        first = tl.load(record)
        count = clamp(tl.load(record + 1) - first, args.group_teams)
        for start in range(0, count, cfg.ways):
            number = start + tl.arange(0, cfg.ways)
            slot = first.to(tl.int64) + number * args.group_split_slots
            live = (number < count) & (slot >= 0) & (slot < slots)
            state = _add_slots(args, state, slot, live, head, dims)
    return state


@triton.jit
def xsplit_merge(args: Args, cfg: tl.constexpr) -> None:
    head_blocks = tl.cdiv(args.value_dim, cfg.dims)
    head = tl.program_id(0) // head_blocks
    first_dim = (tl.program_id(0) - head * head_blocks) * cfg.dims
    kv_head, row = head // args.group, tl.zeros([1], tl.int32)
    wait_for_inputs(cfg)
    dims, grouped = first_dim + tl.arange(0, cfg.dims)[None, :], count_groups(args) > 0
    token = args.token_begin + tl.program_id(1)
    while token < args.token_end:
        # Bad query bounds can leave a record unwritten, and it must not lead out of scratch.
        first = clamp(tl.load(record_of(args, token)), args.split_limit)
        count = clamp(tl.load(record_of(args, token) + 1), args.split_limit) - first
        count = tl.where(_has_owner(args, token), tl.maximum(count, 0), 0)
        if grouped | (count != 1):
            state = _merge_splits(args, token, head, dims, first, first + count, cfg)
            if grouped:
                state = _add_shared_parts(args, state, token, head, dims, cfg)
            running_max, totals, sums = state
            total = tl.sum(totals)
            lse = tl.zeros([1], tl.float32) + running_max + tl.log2(total)
            out = sums[None, :] * (1 / total)
            origin = token // args.batch_tokens
            query = token - origin * args.batch_tokens
            rows = Rows(origin, kv_head, row + query, row + token, row + head, row == 0)
            finish(args, rows, (out,), lse, first_dim)
        token += tl.num_programs(1)
