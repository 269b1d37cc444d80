"""Packed latent caches: their bytes, and how they are read and written."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._problem.sparse_kv import SparseKV as SparseKV
from .._problem.writes import LatentWrite, checked_latent_write
from .._spec.cache_formats import (
    E2M1,
    E4M3_FLAVOURS,
    E4M3FN,
    E8M0,
    PACKED,
    CacheFormat,
    Element,
    Scales,
)
from .._spec.formats import dtype_of
from .._spec.variants.triton_small import SMALLEST_AMAX
from . import nvfp4
from .writes import indexable, rounded, scaled, scatter

_EXPONENT_BIAS = 127


class _Planes(NamedTuple):
    """Views of a packed cache's bytes, each `[pages, P, bytes]`."""

    codes: Tensor
    scales: Tensor
    tail: Tensor


def _encoding(format: CacheFormat, fp8: str) -> tuple[Element, Scales]:
    assert format.scales is not None
    return E4M3_FLAVOURS[fp8] if format.element == E4M3FN else format.element, format.scales


def _planes(cache: Tensor, format: CacheFormat) -> _Planes:
    record, page_size = format.record(), cache.size(1)
    assert format.scales is not None
    if format.scales_end_page:
        records, scales = cache.flatten(1).tensor_split([page_size * record.record_bytes], 1)
        cache, scales = (part.unflatten(1, (page_size, -1)) for part in (records, scales))
    else:
        scales = cache[..., record.code_bytes :]
    scales = scales[..., : record.scale_bytes - format.scales.spare_bytes]
    return _Planes(cache[..., : record.code_bytes], scales, cache[..., record.tail_offset :])


def read_latents(cache: Tensor, slots: Tensor, format: str, fp8: str, dtype: torch.dtype) -> Tensor:
    """The values `[len(slots), D]` of valid slots."""
    where = (slots // cache.size(1), slots % cache.size(1))
    if format == "plain":
        return indexable(cache)[where].view(cache.dtype).to(dtype)
    packed = PACKED[format]
    if not len(slots):
        return cache.new_empty((0, packed.head_dim), dtype=dtype)
    element, scaling = _encoding(packed, fp8)
    codes, scales, tail = (plane[where].contiguous() for plane in _planes(cache, packed))
    if element == E2M1:
        return nvfp4.widened(codes, scales, dtype)
    if scaling.element == E8M0:
        factors = torch.exp2(scales.double() - _EXPONENT_BIAS).to(dtype)
    else:
        factors = scales.view(dtype_of(scaling.element)).to(dtype)
    groups = codes.view(dtype_of(element)).to(dtype).unflatten(1, (-1, scaling.group_dims))
    values = (groups * factors[..., None]).flatten(1)
    return torch.cat([values, tail.view(torch.bfloat16)], 1) if packed.tail_dims else values


def _quantise(values: Tensor, format: CacheFormat, fp8: str, power_of_two: bool) -> _Planes:
    (element, scaling), coded_dims = _encoding(format, fp8), format.record().coded_dims
    if element == E2M1:
        codes, scales = nvfp4.quantised(values)
        return _Planes(codes, scales, codes[:, :0])
    groups = values[:, :coded_dims].float().unflatten(1, (-1, scaling.group_dims))
    amax = groups.abs().amax(-1).clamp(min=SMALLEST_AMAX)
    # By a tensor: torch's GPU kernels turn division by a number into an inexact product.
    factors = amax / torch.full_like(amax, element.largest)
    if power_of_two or scaling.element == E8M0:
        # ceil(log2(x)) from the bits, since a rounded logarithm errs next to powers of two.
        exponents = (factors.view(torch.int32) + 0x7FFFFF) >> 23
        factors = factors.where(factors.isnan(), (exponents << 23).view(torch.float32))
    if scaling.element == E8M0:
        scales = exponents.to(torch.uint8)
    else:
        scales = factors.to(dtype_of(scaling.element))
        factors = scales.float()
    codes = (groups / factors[..., None]).flatten(1).to(dtype_of(element))
    tail = values[:, coded_dims:].to(torch.bfloat16).contiguous()
    return _Planes(*(plane.view(torch.uint8) for plane in (codes, scales, tail)))


def store_latents(write: LatentWrite) -> None:
    """The torch form of a checked `xsplit.write_latents`."""
    cache, values = write.cache, write.values
    if not len(values) or not len(cache):
        return
    if packed := PACKED.get(write.format):
        rows = _quantise(values, packed, write.fp8, write.power_of_two)
        scatter(_planes(cache, packed), rows, write.slots)
    else:
        scatter((cache,), (rounded(scaled(values, write.scale), cache.dtype),), write.slots)


def write_latents(
    cache: Tensor, values: Tensor, slots: Tensor, *, format: str, fp8: str = "e4m3fn"
) -> None:
    """Builds the inputs of a check, with no kernel that is under test."""
    store_latents(checked_latent_write(LatentWrite(cache, values, slots, format, fp8, False, None)))
