"""Rotates new keys and stores them and their values as NVFP4, on the grid of write_kv.py.

A block scale needs neighbouring dims together, so each dim also reads the one that it rotates with.
"""

import triton
import triton.language as tl

from ..._spec import cache_formats
from ..._spec.variants.triton_small import KINDS, KV_HEADS, KV_PAIRS
from .args import clamp, given
from .device import e4m3_to_float16, wait_for_inputs
from .elements import load_bits, load_integer, to_float, to_fp8
from .write_kv import KEYS, QUERIES, VALUES, locate, write_part

_HEADS = tl.constexpr(KV_HEADS)
_DIMS = tl.constexpr(2 * KV_PAIRS)
_GROUP = tl.constexpr(cache_formats.NVFP4.record().group_dims)
_E4M3FN = tl.constexpr(KINDS.index(cache_formats.E4M3FN))
_LARGEST = tl.constexpr(cache_formats.E2M1.largest)
_LEAST_SCALE = tl.constexpr(cache_formats.LEAST_BLOCK_SCALE)


@triton.constexpr_function
def _middle(below: int) -> float:
    return sum(cache_formats.E2M1_VALUES[below : below + 2]) / 2


@triton.jit
def _quantise(values: tl.tensor, scale: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The bytes of the codes and of the block scales of `values [heads, dims]`."""
    groups = tl.reshape(values, [_HEADS, _DIMS // _GROUP, _GROUP])
    # As integers, NaN is greater than every number, so it spoils its whole group.
    amax = tl.max(groups.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True)
    exact = tl.div_rn(tl.div_rn(amax, _LARGEST), tl.abs(scale))
    stored = to_fp8(tl.where(exact < _LEAST_SCALE, _LEAST_SCALE, exact), tl.cast(_E4M3FN, tl.int32))
    stored = (stored & 0x7F).to(tl.int8)
    ratios = tl.div_rn(
        groups, (e4m3_to_float16(stored, False, cfg).to(tl.float32) * scale)[:, :, None]
    )
    codes = tl.where((ratios.to(tl.int32, bitcast=True) < 0) & (ratios == ratios), 8, 0)
    for below in tl.static_range(7):
        # A tie takes the even code.
        if below % 2:
            codes += (tl.abs(ratios) >= _middle(below)).to(tl.int32)
        else:
            codes += (tl.abs(ratios) > _middle(below)).to(tl.int32)
    even, odd = tl.split(tl.reshape(codes, [_HEADS, _DIMS // 2, 2]))
    return (even | odd << 4).to(tl.int8), stored


@triton.jit
def _write(args: tl.tuple, part: tl.constexpr, cfg: tl.constexpr) -> None:
    token, width = tl.program_id(0), args.width[part]
    block = tl.program_id(1) - args.first_block[part]
    head_blocks = tl.cdiv(width, _DIMS)
    head = block // head_blocks * _HEADS + tl.arange(0, _HEADS)[:, None]
    first_dim = block % head_blocks * _DIMS
    dim = first_dim + tl.arange(0, _DIMS)[None, :]
    half, interleaved = args.rotated_pairs[part], args.interleaved != 0
    rotated = dim < 2 * half
    second = tl.where(interleaved, (dim & 1) != 0, dim >= half)
    partner = tl.where(interleaved, dim ^ 1, tl.where(second, dim - half, dim + half))
    pair = tl.where(interleaved, dim >> 1, tl.minimum(dim, partner))
    has_head, kind = head < args.heads[part], args.source_kind[part]
    source = args.source[part] + token * args.source_row_stride[part]
    source += head * args.source_head_stride[part]
    scales = args.scales[part]

    position = load_integer(args.positions, args.wide_positions, token, True)
    slot = load_integer(args.places, args.wide_places, token, True)
    own_bits = load_bits(source, dim, kind, has_head & (dim < width))
    partner_bits = load_bits(source, partner, kind, has_head & rotated)
    entry = scales + head * args.scale_stride[part]
    scale = tl.load(entry.to(tl.pointer_type(tl.float32)), has_head & given(scales), 1.0)
    position = clamp(position, args.rotary_rows - 1)
    cos_bits = load_bits(args.cos + position * args.cos_stride, pair, args.rotary_kind, rotated)
    sin_row = args.sin + args.sin_offset + position * args.sin_stride
    sin_bits = load_bits(sin_row, pair, args.rotary_kind, rotated)
    page, within, has_slot = locate(args, token, slot, True)

    values = to_float(own_bits, kind, cfg)
    kept = values * to_float(cos_bits, args.rotary_kind, cfg)
    turned = to_float(partner_bits, kind, cfg) * to_float(sin_bits, args.rotary_kind, cfg)
    values = tl.where(rotated, tl.where(second, turned + kept, kept - turned), values)
    codes, block_scales = _quantise(values, scale * args.scale[part], cfg)

    target = args.target[part] + page * args.target_page_stride[part]
    target += within * args.target_token_stride[part]
    target += head * args.target_head_stride[part]
    byte = first_dim // 2 + tl.arange(0, _DIMS // 2)[None, :]
    tl.store(target + byte, codes, has_slot & has_head & (2 * byte < width))
    row = args.block_scales[part] + args.block_offset
    row += page * args.block_page_stride[part] + within * args.block_token_stride[part]
    row += head * args.block_head_stride[part]
    group = first_dim // _GROUP + tl.arange(0, _DIMS // _GROUP)[None, :]
    tl.store(row + group, block_scales, has_slot & has_head & (_GROUP * group < width))


@triton.jit
def xsplit_write_nvfp4(args: tl.tuple, cfg: tl.constexpr) -> None:
    wait_for_inputs(cfg)
    if tl.program_id(1) < args.first_block[VALUES]:
        _write(args, KEYS, cfg)
    elif tl.program_id(1) < args.first_block[QUERIES]:
        _write(args, VALUES, cfg)
    else:
        write_part(args, QUERIES, cfg)
