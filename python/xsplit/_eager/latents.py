"""Packed latent caches: their bytes, and how they are read and written."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._planning.choices import wants_value_checks
from .._problem.call_checks.sparse import check_latent_cache, fp8_of
from .._problem.checks.scalars import choice
from .._problem.checks.tensors import INDEX_DTYPES, check_writable, tensor
from .._problem.sparse_kv import SparseKV as SparseKV
from .._spec.cache_formats import E4M3_FLAVOURS, E4M3FN, E8M0, PACKED, CacheFormat, Element, Scales
from .._spec.formats import QUERY_DTYPES, SPARSE_FORMATS, dtype_of

_EXPONENT_BIAS = 127
_SMALLEST_AMAX = 1e-4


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
        return cache[where].to(dtype)
    packed = PACKED[format]
    if not len(slots):
        return cache.new_empty((0, packed.head_dim), dtype=dtype)
    element, scaling = _encoding(packed, fp8)
    codes, scales, tail = (plane[where].contiguous() for plane in _planes(cache, packed))
    if scaling.element == E8M0:
        factors = torch.exp2(scales.double() - _EXPONENT_BIAS).to(dtype)
    else:
        factors = scales.view(dtype_of(scaling.element)).to(dtype)
    groups = codes.view(dtype_of(element)).to(dtype).unflatten(1, (-1, scaling.group_dims))
    values = (groups * factors[..., None]).flatten(1)
    return torch.cat([values, tail.view(torch.bfloat16)], 1) if packed.tail_dims else values


def _quantise(values: Tensor, format: CacheFormat, fp8: str) -> _Planes:
    (element, scaling), coded_dims = _encoding(format, fp8), format.record().coded_dims
    groups = values[:, :coded_dims].float().unflatten(1, (-1, scaling.group_dims))
    amax = groups.abs().amax(-1).clamp(min=_SMALLEST_AMAX)
    # By a tensor: torch's GPU kernels turn division by a number into an inexact product.
    factors = amax / torch.full_like(amax, element.largest)
    if scaling.element == E8M0:
        # ceil(log2(x)) from the bits, since a rounded logarithm errs next to powers of two.
        exponents = (factors.view(torch.int32) + 0x7FFFFF) >> 23
        factors, scales = (exponents << 23).view(torch.float32), exponents.to(torch.uint8)
    else:
        scales = factors.to(dtype_of(scaling.element))
        factors = scales.float()
    codes = (groups / factors[..., None]).flatten(1).to(dtype_of(element))
    tail = values[:, coded_dims:].to(torch.bfloat16).contiguous()
    return _Planes(*(plane.view(torch.uint8) for plane in (codes, scales, tail)))


def _scatter(planes: tuple[Tensor, ...], rows: tuple[Tensor, ...], slots: Tensor) -> None:
    """Writes rows to their valid slots without asking the device which those are."""
    pages, page_size = planes[0].shape[:2]
    valid = (slots >= 0) & (slots < pages * page_size)
    # A skipped row repeats a valid row's write. With none, all rewrite what slot 0 holds.
    stand_in = valid.int().argmax()
    source = torch.where(valid, torch.arange(len(slots), device=slots.device), stand_in)
    any_valid = valid.any()
    target = slots[source].long() * any_valid
    for plane, row in zip(planes, rows, strict=True):
        written = torch.where(any_valid, row[source], plane[0, 0])
        plane[target // page_size, target % page_size] = written


def write_latents(
    cache: Tensor, values: Tensor, slots: Tensor, *, format: str, fp8: str = "e4m3fn"
) -> None:
    """Quantise `values [N, D]` into `slots [N]` of `cache`, in place. Slot -1 is skipped.

    It does not synchronise, and is safe in graphs. The slots must differ from one another.
    """
    format = choice("format", format, SPARSE_FORMATS)
    fp8 = fp8_of(format, fp8)
    check_writable("cache", check_latent_cache("cache", cache, format, None))
    width = cache.size(-1) if format == "plain" else PACKED[format].head_dim
    tensor("values", values, QUERY_DTYPES, cache.device, ("N", width))
    tensor("slots", slots, INDEX_DTYPES, cache.device, [len(values)])
    if wants_value_checks() or cache.device.type == "cpu":
        capacity = cache.shape[:2].numel()
        if (past := (slots >= capacity).nonzero()).numel():
            row = int(past[0])
            raise ArgumentError(
                f"row {row}: slots is {int(slots[row])}, of a cache with {capacity}"
            )
    if not len(slots) or not len(cache):
        return
    values = values.detach()
    if format == "plain":
        _scatter((cache.view(torch.int16),), (values.to(cache.dtype).view(torch.int16),), slots)
    else:
        _scatter(_planes(cache, PACKED[format]), _quantise(values, PACKED[format], fp8), slots)
