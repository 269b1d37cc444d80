"""Reads a tile's tokens from the bytes of each cache format, as 16-bit floats.

Keys are a tuple of slabs `[keys, SLAB]`, and values one of slabs `[SLAB, keys]`. Slabs cover any
width with shapes that are powers of two, and a thread's few row addresses serve all of them. Keys
that are not `live` are never read, and count as zeros.
"""

import triton
import triton.language as tl

from ..._spec.cache_formats import NVFP4, V41, V41_FP4
from .device import (
    SLAB,
    e2m1_to_float16,
    e4m3_to_float16,
    fp8_pairs_to_float16,
    fp8_to_float16,
    narrow,
    scale_e4m3,
)

_BLOCK_DIMS = tl.constexpr(NVFP4.record().group_dims)
_V41_GROUP_DIMS = tl.constexpr(V41.record().group_dims)
_V41_CODE_BYTES = tl.constexpr(V41.record().code_bytes)
_V41_FP4_CODE_BYTES = tl.constexpr(V41_FP4.record().code_bytes)


@triton.jit
def _touched(slab: tl.tensor) -> tl.tensor:
    """Carried to the next step with no arithmetic, a slab is neither pipelined nor kept packed."""
    return narrow(slab.to(tl.float32) + 0.0, slab.dtype)


@triton.jit
def load_keys(address: tl.tensor, live: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The key at each address of a cache that has no scales. fp8 becomes float16."""
    dtype: tl.constexpr = tl.int8 if cfg.fp8 else tl.bfloat16 if cfg.bfloat16 else tl.float16
    source = address.to(tl.pointer_type(dtype))[:, None]
    slabs = ()
    for first in tl.static_range(0, cfg.head_dim, SLAB):
        dims = first + tl.arange(0, SLAB)[None, :]
        slab = tl.load(source + dims, live[:, None] & (dims < cfg.head_dim), 0.0)
        if cfg.fp8:
            slab = fp8_to_float16(slab, cfg)
        elif cfg.lags:
            slab = _touched(slab)
        slabs += (slab,)
    return slabs


@triton.jit
def _load_wide(
    address: tl.tensor, live: tl.tensor, dtype: tl.constexpr, index: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """Values of 2 or 4 bytes from a cache of bytes, which may begin at any byte."""
    if cfg.unaligned:
        size: tl.constexpr = dtype.primitive_bitwidth // 8
        first = address.to(tl.pointer_type(tl.uint8)) + size * index
        bits: tl.constexpr = tl.int16 if size == 2 else tl.int32
        value = tl.load(first, live, 0).to(bits)
        for byte in tl.static_range(1, size):
            value |= tl.load(first + byte, live, 0).to(bits) << 8 * byte
        return value.to(dtype, bitcast=True)
    else:
        return tl.load(address.to(tl.pointer_type(dtype)) + index, live, 0.0)


@triton.jit
def load_values(address: tl.tensor, live: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """Triton pipelines no load that is transposed afterwards, so these are read transposed.

    Hardware transposes 16-bit words. fp8 is read as such, which gives a slab of even dims and then
    one of odd dims.
    """
    dtype: tl.constexpr = tl.bfloat16 if cfg.bfloat16 else tl.float16
    words: tl.constexpr = cfg.value_dim // 2 if cfg.fp8 else cfg.value_dim
    slabs = ()
    for first in tl.static_range(0, words, SLAB):
        index = first + tl.arange(0, SLAB)[:, None]
        inside = live[None, :] & (index < words)
        if cfg.fp8:
            pairs = _load_wide(address[None, :], inside, tl.int16, index, cfg)
            slabs += fp8_pairs_to_float16(pairs, cfg)
        else:
            slabs += (tl.load(address.to(tl.pointer_type(dtype))[None, :] + index, inside, 0.0),)
    return slabs


@triton.jit
def load_packed(
    page: tl.tensor,
    within: tl.tensor,
    page_size: tl.tensor,
    token_stride: tl.tensor,
    live: tl.tensor,
    fnuz: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tuple:
    """bfloat16 slabs of the tokens at places `within` their pages."""
    fp8_slabs: tl.constexpr = cfg.key_slabs - 1
    if cfg.cache == "v4":
        token = page + within * cfg.record_bytes
        scales = page + page_size.to(tl.int64) * cfg.record_bytes + within * cfg.scale_bytes
        rope = token + fp8_slabs * SLAB
    else:
        token = page + within * token_stride
        scales = token + fp8_slabs * SLAB
        rope = scales + cfg.scale_bytes
    slabs_per_word: tl.constexpr = 4 if cfg.cache == "v4" else 2
    dims = tl.arange(0, SLAB)[None, :]
    slabs = ()
    for slab in tl.static_range(fp8_slabs):
        if slab % slabs_per_word == 0:
            word = _load_wide(scales, live, tl.int32, slab // slabs_per_word, cfg)
        scale = word
        if cfg.cache == "v4":
            # Exponent 0 stands for 2**-127, which is subnormal.
            scale = tl.maximum((word >> slab % 4 * 8 & 0xFF) << 23, 1 << 22)
        byte = tl.load(token[:, None] + (slab * SLAB + dims), live[:, None], 0)
        slabs += (scale_e4m3(byte, scale.to(tl.float32, bitcast=True)[:, None], fnuz, cfg),)
    slabs += (_touched(_load_wide(rope[:, None], live[:, None], tl.bfloat16, dims, cfg)),)
    return slabs


@triton.jit
def _for_each_dim(of_groups: tl.tensor) -> tl.tensor:
    """`[keys, groups]` as a slab."""
    keys: tl.constexpr = of_groups.shape[0]
    groups: tl.constexpr = of_groups.shape[1]
    return tl.reshape(
        tl.broadcast_to(of_groups[:, :, None], [keys, groups, SLAB // groups]), [keys, SLAB]
    )


@triton.jit
def load_nvfp4(
    codes: tl.tensor, scales: tl.tensor, live: tl.tensor, width: tl.constexpr, cfg: tl.constexpr
) -> tl.tuple:
    """float16 slabs `[keys, SLAB]`. A code times its scale has six bits at most, so is exact."""
    slabs = ()
    for first in tl.static_range(0, width, SLAB):
        byte = first // 2 + tl.arange(0, SLAB // 2)[None, :]
        block = first // _BLOCK_DIMS + tl.arange(0, SLAB // _BLOCK_DIMS)[None, :]
        pairs = tl.load(codes[:, None] + byte, live[:, None] & (byte < width // 2), 0).to(tl.int16)
        scale = tl.load(scales[:, None] + block, live[:, None] & (block < width // _BLOCK_DIMS), 0)
        slab = e2m1_to_float16(tl.interleave(pairs, pairs >> 4))
        slabs += (slab * _for_each_dim(e4m3_to_float16(scale, False, cfg)),)
    return slabs


@triton.jit
def load_v41(
    token: tl.tensor, live: tl.tensor, fp4: tl.tensor, fnuz: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """bfloat16 slabs of the record at each address."""
    if fp4:
        narrower = load_nvfp4(token, token + _V41_FP4_CODE_BYTES, live, cfg.head_dim, cfg)
        slabs = ()
        for slab in tl.static_range(cfg.key_slabs):
            slabs += (narrow(narrower[slab].to(tl.float32), tl.bfloat16),)
    else:
        slabs = ()
        for slab in tl.static_range(cfg.key_slabs):
            group = slab * SLAB // _V41_GROUP_DIMS + tl.arange(0, SLAB // _V41_GROUP_DIMS)[None, :]
            exponent = tl.load(token[:, None] + (_V41_CODE_BYTES + group), live[:, None], 0)
            # Exponent 0 stands for 2**-127, which is subnormal.
            scale = tl.maximum((exponent.to(tl.int32) & 0xFF) << 23, 1 << 22)
            dims = slab * SLAB + tl.arange(0, SLAB)[None, :]
            byte = tl.load(token[:, None] + dims, live[:, None], 0)
            slabs += (
                scale_e4m3(byte, _for_each_dim(scale.to(tl.float32, bitcast=True)), fnuz, cfg),
            )
    return slabs
