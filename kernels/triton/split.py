"""The split kernel of all three operators. A block attends to its team's share of the keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from .args import Args, Rows
from .caches import fetch, locate
from .device import NEG_INF, SLAB, dot, narrow, wait_for_inputs
from .prefixes import PARTS, count_groups, member, part_of, place
from .requests import Request, group_field, pass_of, read_request
from .results import finish, finite_or_zero, partial_of, record_of, slot_of
from .rows import load_bias, load_q, load_slopes, rows_of, soft_cap, visible
from .schedule import Cut, Split, cut_pass, find_share, find_split, rest_of

# Weights are at most 1. Times this they fill float16's range, and small ones do not underflow.
_FLOAT16_WEIGHT_SCALE = tl.constexpr(2.0**15)


class Softmax(NamedTuple):
    """The running state of a block's rows."""

    running_max: tl.tensor
    total: tl.tensor  # `[keys, rows]`: summing over keys only at the end spares tiles a barrier
    out: tl.tuple  # slabs `[SLAB, rows]`


@triton.jit
def _zero_slabs(count: tl.constexpr, shape: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    slabs = ()
    for _ in tl.static_range(count):
        slabs += (tl.zeros(shape, dtype),)
    return slabs


@triton.jit
def _products(keys: tl.tuple, q: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    products = tl.zeros([cfg.tile, cfg.rows], tl.float32)
    for slab in tl.static_range(len(keys)):
        products = dot(keys[slab], tl.trans(q[slab]), products)
    return products


@triton.jit
def _values_in(keys: tl.tuple, cfg: tl.constexpr) -> tl.tuple:
    values = ()
    for slab in tl.static_range(cfg.value_slabs):
        values += (tl.trans(keys[slab]),)
    return values


@triton.jit
def _absorb(state: Softmax, logits: tl.tensor, values: tl.tuple, cfg: tl.constexpr) -> Softmax:
    """A tile that a row cannot see changes none of that row's bits."""
    running_max = tl.maximum(state.running_max, tl.max(logits, 0))
    base = finite_or_zero(running_max)
    decay = tl.exp2(state.running_max - base)[None, :]
    weights = tl.exp2(logits - base[None, :])
    rounded = narrow(weights if cfg.bfloat16 else weights * _FLOAT16_WEIGHT_SCALE, values[0].dtype)
    out = ()
    for slab in tl.static_range(len(state.out)):
        out += (dot(values[slab], rounded, state.out[slab] * decay),)
    return Softmax(running_max, state.total * decay + weights, out)


@triton.jit
def _normalise(state: Softmax, cfg: tl.constexpr) -> tl.tuple:
    total = tl.sum(state.total, 0)
    inverse = (1 / tl.where(total == 0, 1.0, total))[None, :]
    if not cfg.bfloat16:
        inverse *= 1 / _FLOAT16_WEIGHT_SCALE
    out = ()
    for slab in tl.static_range(0, len(state.out), 2 if cfg.paired else 1):
        part = tl.trans(state.out[slab] * inverse)
        if cfg.paired:
            part = tl.interleave(part, tl.trans(state.out[slab + 1] * inverse))
        out += (part,)
    return out, state.running_max + tl.log2(total)


@triton.jit
def _attend(args: Args, request: Request, split: Split, rows: Rows, cfg: tl.constexpr) -> tl.tuple:
    """The normalised output of one split, in slabs `[rows, dims]`, and its base-2 lse."""
    # Page ids and slots are read a tile early. The compiler then sees cache loads whose addresses
    # are at hand, and spends all its pipeline stages on them.
    located = locate(args, request, split, split.tiles * 0, cfg)
    q, scale = load_q(args, rows, cfg)
    if cfg.biased:
        slopes = load_slopes(args, rows)
    state = Softmax(
        tl.full([cfg.rows], NEG_INF, tl.float32),
        tl.zeros([cfg.tile, cfg.rows], tl.float32),
        _zero_slabs(cfg.value_slabs, [SLAB, cfg.rows], tl.float32),
    )
    # Under `cfg.lags` a step uses the tile that the step before read, and the first an empty one.
    lag: tl.constexpr = 1 if cfg.lags else 0
    if lag:
        dtype: tl.constexpr = tl.bfloat16 if cfg.bfloat16 else tl.float16
        keys = _zero_slabs(cfg.key_slabs, [cfg.tile, SLAB], dtype)
        live = tl.zeros([cfg.tile], tl.int1)
    steps = split.tiles + lag
    for step in tl.range(steps, num_stages=cfg.stages if lag else None, disable_licm=True):
        if not lag:
            keys, values, live = fetch(args, request, rows, split, step, located, cfg)
        first_key = (split.main_first + step - lag) * cfg.tile
        seen = visible(args, request, rows, first_key, live, cfg)
        if cfg.biased:
            # Read after the products, the bias would pull the softmax into a load's layout.
            bias = load_bias(args, request, rows, slopes, first_key, cfg)
        logits = _products(keys, q, cfg) * scale[None, :]
        if cfg.latent:
            values = _values_in(keys, cfg)
        else:
            logits = soft_cap(args, logits)
        if cfg.biased:
            logits += bias
        state = _absorb(state, tl.where(seen, logits, NEG_INF), values, cfg)
        if lag:
            keys, values, live = fetch(args, request, rows, split, step, located, cfg)
        located = locate(args, request, split, step + 1, cfg)
    return _normalise(state, cfg)


@triton.jit
def _record(args: Args, row: tl.tensor, first: tl.tensor, stop: tl.tensor, live: tl.tensor) -> None:
    tl.store(record_of(args, row), first, live)
    tl.store(record_of(args, row) + 1, stop, live)


@triton.jit
def _record_splits(args: Args, request: Request, rows: Rows, cut: Cut, cfg: tl.constexpr) -> None:
    """The team that has a pass's first split tells the merge which splits its tokens have."""
    live = rows.live & (rows.head == 0) & (cut.mine == cut.first) & (args.merges != 0)
    if cfg.grouped:
        slot = rows.token + cut.first * args.split_slots
        part = tl.maximum(group_field(args, request.index, "Group.PART", PARTS - 1), 1)
        own = part * args.tokens + member(args, rows.token)
        _record(args, own, slot, slot + cut.stop - cut.first, live)
    else:
        _record(args, rows.token, cut.first, cut.stop, live)
        # A private part also clears the records of the levels that its request does not use.
        for level in range(0 if cfg.sparse else tl.where(count_groups(args) > 0, PARTS - 1, 0)):
            end = tl.load(part_of(args.prefixes, request.index, level) + place("Part.END"))
            _record(args, (1 + level) * args.tokens + rows.token, end, end, live & (end <= 0))


@triton.jit
def _store(
    args: Args, rows: Rows, number: tl.tensor, is_final: tl.tensor, out: tl.tuple, lse: tl.tensor
) -> None:
    if is_final:
        finish(args, rows, out, lse, 0)
    else:
        partial_lse, partial_out = partial_of(args, slot_of(args, rows.token, number), rows.head)
        width: tl.constexpr = out[0].shape[1]
        for slab in tl.static_range(len(out)):
            dims = slab * width + tl.arange(0, width)[None, :]
            live = rows.live[:, None] & (dims < args.value_dim)
            tl.store(partial_out[:, None] + dims, out[slab], live)
        tl.store(partial_lse, lse, rows.live)


@triton.jit
def xsplit_split(args: Args, cfg: tl.constexpr) -> None:
    # A latent cache has one head, which then takes no register.
    kv_head = tl.program_id(0) * 0 if cfg.latent else tl.program_id(0) // args.row_tiles
    first_row = (tl.program_id(0) - kv_head * args.row_tiles) * cfg.rows
    team = tl.program_id(1)
    wait_for_inputs(cfg)
    if cfg.grouped and count_groups(args) == 0:
        return
    share = find_share(args, team, cfg)
    # Whatever is computed ahead of the loop over tiles takes registers from it. So nothing may be
    # hoisted out of these loops, and a term that is always 0 has the rows found anew afterwards.
    for _ in tl.range(share.visits, disable_licm=True):
        whole = read_request(args, share.first, cfg)
        request = pass_of(args, whole, share.first_turn, cfg)
        if first_row < tl.maximum(request.query_stop - request.first_query, 0) * args.group:
            cut = cut_pass(args, team, share, whole, request, cfg)
            _record_splits(args, request, rows_of(args, request, kv_head, first_row, cfg), cut, cfg)
            origin, is_final = cut.origin, cut.stop - cut.first == 1
            if not cfg.sparse:
                is_final &= count_groups(args) == 0
            for own in tl.range(cut.mine, cut.mine_stop, disable_licm=True):
                number = tl.cast(own, tl.int32)
                split = find_split(args, request, origin, cut, number, cfg)
                if cfg.sparse:
                    origin *= 0  # as it is wherever a second split follows; this frees a register
                rows = rows_of(args, request, kv_head, first_row, cfg)
                out, lse = _attend(args, request, split, rows, cfg)
                rows = rows_of(args, request, kv_head, first_row + tl.minimum(split.tiles, 0), cfg)
                _store(args, rows, number, is_final, out, lse)
        share = rest_of(args, team, share, request, cfg)
