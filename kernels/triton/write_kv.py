"""Rotates, scales and stores new keys and values, and rotates their queries.

A block holds some heads of one token of one part: the keys, the values or the queries. A thread
holds both dims of a pair, so the queries can be rotated in place.

A short write takes as long as its instructions do. So a variant with a `cache` serves only calls
whose numbers all have that dtype, with no scales or bounds, and whose heads fit one block.
"""

import triton
import triton.language as tl

from ..._spec.variants.triton_small import KV_HEADS, KV_PAIRS
from .args import clamp, given
from .device import wait_behind_successor
from .elements import BFLOAT16, FLOAT16, from_float, load_bits, load_integer, store_bits, to_float

_HEADS = tl.constexpr(KV_HEADS)
_PAIRS = tl.constexpr(KV_PAIRS)
KEYS = tl.constexpr(0)
VALUES = tl.constexpr(1)
QUERIES = tl.constexpr(2)


@triton.jit
def _search(bounds: tl.tensor, wide: tl.tensor, batch: tl.tensor, token: tl.tensor) -> tl.tuple:
    """A ragged token's request, and its offset there, which is negative if none owns it."""
    request, last = token * 0, batch - 1
    while request < last:
        middle = (request + last) >> 1
        later = load_integer(bounds, wide, middle + 1, True) <= token
        request, last = tl.where(later, middle + 1, request), tl.where(later, last, middle)
    first = load_integer(bounds, wide, request, True)
    stop = load_integer(bounds, wide, request + 1, True)
    return request, tl.where((token >= first) & (token < stop), token - first, -1).to(tl.int32)


@triton.jit
def locate(args: tl.tuple, request: tl.tensor, place: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The page of a slot or of a request's position, the place within it, and if it exists."""
    column = place.to(tl.int32) // args.page_size
    within = place.to(tl.int32) - column * args.page_size
    live &= ((place >> 31) == 0) & (column < args.table_width)
    entry = load_integer(args.table + request * args.table_stride, args.wide_table, column, live)
    # With no table, a request owns the page of its own number.
    page = tl.where(given(args.table), entry, tl.where(args.appends != 0, request, column))
    return page, within, live & (page >= 0) & (page < args.pages)


@triton.jit
def _store_new_length(args: tl.tuple, request: tl.tensor) -> None:
    bounds, wide = args.bounds[0], args.wide_bounds[0]
    added = load_integer(bounds, wide, request + 1, True)
    added -= load_integer(bounds, wide, request, True)
    length = load_integer(args.places, args.wide_places, request, True)
    length += tl.where(given(bounds), added, args.row_tokens[0])
    lengths = args.new_lengths.to(tl.pointer_type(tl.int32))
    tl.store(lengths + request, clamp(length, 0x7FFFFFFF).to(tl.int32))


@triton.jit
def _kind(declared: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    if cfg.cache == "":
        return declared
    else:
        return tl.full([], BFLOAT16 if cfg.bfloat16 else FLOAT16, tl.int32)


@triton.jit
def write_part(args: tl.tuple, part: tl.constexpr, cfg: tl.constexpr) -> None:
    general: tl.constexpr = cfg.cache == ""
    token, block = tl.program_id(0), tl.program_id(1) - args.first_block[part]
    width = args.width[part]
    head_blocks = tl.cdiv(width, 2 * _PAIRS) if general else 1
    head = block // head_blocks * _HEADS + tl.arange(0, _HEADS)[:, None]
    pair = block % head_blocks * _PAIRS + tl.arange(0, _PAIRS)[None, :]
    half = args.rotated_pairs[part]
    rotated = pair < half
    apart = rotated & (args.interleaved == 0)
    dim_a, dim_b = tl.where(apart, pair, 2 * pair), tl.where(apart, pair + half, 2 * pair + 1)
    exists = token < args.tokens[part]
    has_head = exists & (head < args.heads[part])
    has_a, has_b = has_head & (dim_a < width), has_head & (dim_b < width)
    row = token
    if args.row_tokens[part] > 1:
        row = token // args.row_tokens[part]
    in_row = token - row * args.row_tokens[part]
    source = args.source[part] + row * args.source_row_stride[part]
    source += in_row * args.source_token_stride[part] + head * args.source_head_stride[part]
    source_kind = _kind(args.source_kind[part], cfg)
    target_kind = _kind(args.target_kind[part], cfg)
    rotary_kind = _kind(args.rotary_kind, cfg)

    request, offset = row, in_row
    if general:  # noqa: SIM102
        if given(args.bounds[part]):
            request, offset = _search(args.bounds[part], args.wide_bounds[part], args.batch, token)
    position = load_integer(args.positions, args.wide_positions, request, exists)
    place = load_integer(args.places, args.wide_places, request, exists) + offset
    bits_a = load_bits(source, dim_a, source_kind, has_a)
    bits_b = load_bits(source, dim_b, source_kind, has_b)
    entry = (args.scales[part] + head * args.scale_stride[part]).to(tl.pointer_type(tl.float32))
    scale = tl.load(entry, has_head & given(args.scales[part]), 1.0)
    position = clamp(position + offset * args.advance[part], args.rotary_rows - 1)
    cos_row = args.cos + position * args.cos_stride
    sin_row = args.sin + args.sin_offset + position * args.sin_stride
    cos_bits = load_bits(cos_row, pair, rotary_kind, rotated)
    sin_bits = load_bits(sin_row, pair, rotary_kind, rotated)
    if part == QUERIES:
        page, within, has_slot = row, in_row, exists
    else:
        page, within, has_slot = locate(args, request, place, exists & (offset >= 0))

    scaled = (args.scaled[part] != 0) & general
    converts = scaled | (source_kind != target_kind)
    if converts | (half > 0):
        a, b = to_float(bits_a, source_kind, cfg), to_float(bits_b, source_kind, cfg)
        cos, sin = to_float(cos_bits, rotary_kind, cfg), to_float(sin_bits, rotary_kind, cfg)
        a, b = tl.where(rotated, a * cos - b * sin, a), tl.where(rotated, a * sin + b * cos, b)
        if scaled:
            divisor = scale * args.scale[part]
            a, b = tl.div_rn(a, divisor), tl.div_rn(b, divisor)
        bits_a = tl.where(converts | rotated, from_float(a, target_kind), bits_a)
        bits_b = tl.where(converts | rotated, from_float(b, target_kind), bits_b)

    target = args.target[part] + page * args.target_page_stride[part]
    target += within * args.target_token_stride[part] + head * args.target_head_stride[part]
    store_bits(target, dim_a, target_kind, bits_a, has_a & has_slot)
    store_bits(target, dim_b, target_kind, bits_b, has_b & has_slot)


@triton.jit
def xsplit_write_kv(args: tl.tuple, cfg: tl.constexpr) -> None:
    wait_behind_successor(cfg)
    block = tl.program_id(1)
    if block < args.first_block[VALUES]:
        write_part(args, KEYS, cfg)
    elif block < args.first_block[QUERIES]:
        write_part(args, VALUES, cfg)
    elif given(args.new_lengths) & (block == tl.num_programs(1) - 1):
        if tl.program_id(0) < args.batch:
            _store_new_length(args, tl.program_id(0))
    else:
        write_part(args, QUERIES, cfg)
