"""Quantises latents into a cache. A block holds one group of one token, or a piece of its tail."""

import triton
import triton.language as tl

from ..._spec.variants.triton_small import LATENT_DIMS, SMALLEST_AMAX
from .args import load_scale
from .device import wait_for_inputs
from .elements import from_float, load_bits, load_integer, size_of, to_float

_DIMS = tl.constexpr(LATENT_DIMS)
_SMALLEST_AMAX = tl.constexpr(SMALLEST_AMAX)


@triton.jit
def _store_bytes(address: tl.tensor, bits: tl.tensor, size: tl.tensor, live: tl.tensor) -> None:
    """One at a time, since a packed cache may begin at any byte."""
    for byte in tl.static_range(4):
        tl.store(address + byte, (bits >> 8 * byte).to(tl.int8), live & (byte < size))


@triton.jit
def _multiplier(args: tl.tuple, values: tl.tensor) -> tl.tuple:
    """A group's multiplier, and the bits that are stored for it."""
    # As integers, NaN is greater than every number, so it spoils its whole group.
    amax = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)
    exact = tl.div_rn(tl.where(amax < _SMALLEST_AMAX, _SMALLEST_AMAX, amax), args.largest)
    exponent = (exact.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
    rounds = (args.power_of_two != 0) & (exact == exact)
    multiplier = tl.where(rounds, (exponent << 23).to(tl.float32, bitcast=True), exact)
    bits = multiplier.to(tl.int32, bitcast=True)
    return multiplier, tl.where(args.stores_exponent != 0, tl.where(rounds, exponent, 0), bits)


@triton.jit
def xsplit_write_latents(args: tl.tuple, cfg: tl.constexpr) -> None:
    token, group = tl.program_id(0), tl.program_id(1)
    coded, lane = group < args.groups, tl.arange(0, _DIMS)
    in_tail = (group - args.groups) * _DIMS + lane
    dim = tl.where(coded, group * args.group_dims + lane, args.groups * args.group_dims + in_tail)
    has_dim = tl.where(coded, lane < args.group_dims, dim < args.width)

    wait_for_inputs(cfg)
    slot = load_integer(args.slots, args.wide_slots, token, True)
    bits = load_bits(args.source + token * args.source_stride, dim, args.source_kind, has_dim)
    divisor = load_scale(args.scales, 0) * args.scale
    values = to_float(bits, args.source_kind, cfg)
    has_slot = (slot >= 0) & (slot < args.pages * args.page_size)
    number = slot.to(tl.int32) // args.page_size
    within = slot.to(tl.int32) - number * args.page_size
    page = args.cache + number * args.page_stride

    if coded:
        divisor, stored = _multiplier(args, values)
        scale_size = tl.where(args.stores_exponent != 0, 1, 4)
        scales = page + args.scale_offset + within * args.scale_stride
        _store_bytes(scales + group * scale_size, stored, scale_size, has_slot)
    divides = coded | (args.scaled != 0)
    if divides:
        values = tl.div_rn(values, divisor)
    kind = tl.where(coded, args.code_kind, args.tail_kind)
    bits = tl.where(divides | (kind != args.source_kind), from_float(values, kind), bits)
    offset = tl.where(coded, dim, args.tail_offset + in_tail * size_of(kind))
    _store_bytes(
        page + within * args.token_stride + offset, bits, size_of(kind), has_slot & has_dim
    )
