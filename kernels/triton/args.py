"""The argument struct as Triton sees it, and the reads whose type a flag decides."""

from collections import namedtuple
from typing import NamedTuple

import triton
import triton.language as tl

from ..._spec import abi

FIELDS = abi.POINTERS + abi.SCALARS
# Every pointer is to bytes, so that one variant serves tensors of either width, or none.
Args = namedtuple("Args", [field.name for field in FIELDS])  # type: ignore[misc]
_FLAG_MASKS = {name: 1 << bit for bit, name in enumerate(abi.FLAGS)}


class Rows(NamedTuple):
    """Some (query, head) pairs of one request and one KV head."""

    origin: tl.tensor  # the request's place on the first axis of q
    kv_head: tl.tensor
    query: tl.tensor  # within the request
    token: tl.tensor
    head: tl.tensor
    live: tl.tensor


@triton.constexpr_function
def _mask_of(flag: str) -> int:
    return _FLAG_MASKS[flag]


@triton.jit
def has(args: Args, flag: tl.constexpr) -> tl.tensor:
    return (args.flags & _mask_of(flag)) != 0


@triton.jit
def given(address: tl.tensor) -> tl.tensor:
    return address.to(tl.int64) != 0


@triton.jit
def clamp(value: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), most)


@triton.jit
def _entry(address: tl.tensor, wide: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (address + index.to(tl.int64) * tl.where(wide, 8, 4)).to(tl.pointer_type(tl.int32))


@triton.jit
def load_index(address: tl.tensor, wide: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    """An int32, or if `wide` the low word of an int64: a huge one only spoils its own row.

    It is 0 where it is not `live` or the tensor is absent.
    """
    return tl.load(_entry(address, wide, index), live & given(address), 0)


@triton.jit
def load_words(address: tl.tensor, wide: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tuple:
    """As `load_index`, with the high word too."""
    entry, live = _entry(address, wide, index), live & given(address)
    return tl.load(entry, live, 0), tl.load(entry + 1, live & wide, 0)


@triton.jit
def widen(args: Args, bits: tl.tensor) -> tl.tensor:
    """float32, from int16 bits in q's dtype."""
    from_bfloat16 = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    from_float16 = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(has(args, "q_bfloat16"), from_bfloat16, from_float16)


@triton.jit
def load_float(
    args: Args, address: tl.tensor, wide: tl.tensor, index: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """From a tensor that is float32 if `wide`, else in q's dtype; 0 where it is not `live`."""
    first = (address + index.to(tl.int64) * tl.where(wide, 4, 2)).to(tl.pointer_type(tl.int16))
    low, high = tl.load(first, live, 0), tl.load(first + 1, live & wide, 0)
    full = (high.to(tl.int32) << 16) | (low.to(tl.int32) & 0xFFFF)
    return tl.where(wide, full.to(tl.float32, bitcast=True), widen(args, low))


@triton.jit
def load_scale(address: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.float32)) + index, given(address), 1.0)


@triton.jit
def row_offset(
    args: Args,
    rows: Rows,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
) -> tl.tensor:
    """Where rows of q, out or rel_bias begin, in elements."""
    # Ragged queries have no axis for requests: their tokens lie along the first.
    query_stride = tl.where(given(args.cu_seqlens_q), batch_stride, token_stride)
    return rows.origin * batch_stride + rows.query * query_stride + rows.head * head_stride
