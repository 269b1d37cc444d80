"""Packed latent caches: their bytes, and how they are read and written."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._planning.choices import wants_value_checks
from .._problem.checks.scalars import choice
from .._problem.checks.sparse import check_latent_cache, fp8_of
from .._problem.checks.tensors import INDEX_DTYPES, check_writable, tensor
from .._problem.sparse_kv import SparseKV as SparseKV
from .._spec.formats import LATENT_FP8, PACKED_FORMATS, QUERY_DTYPES, SPARSE_FORMATS

_V4_RECORD_BYTES = 576
_V4_SCALE_BYTES = 8
_EXPONENT_BIAS = 127
_SMALLEST_AMAX = 1e-4


class _Planes(NamedTuple):
    """Views of a packed cache's bytes, each `[pages, P, bytes]`."""

    fp8: Tensor
    scales: Tensor
    bf16: Tensor


def _planes(cache: Tensor, format: str) -> _Planes:
    packed = PACKED_FORMATS[format]
    groups = packed.fp8_dims // packed.group_dims
    if format == "v32":
        scales_end = packed.fp8_dims + 4 * groups
        return _Planes(*cache.tensor_split([packed.fp8_dims, scales_end], -1))
    page_size = cache.size(1)
    records, scales = cache.flatten(1).tensor_split([page_size * _V4_RECORD_BYTES], 1)
    fp8, bf16 = records.unflatten(1, (page_size, -1)).tensor_split([packed.fp8_dims], -1)
    return _Planes(fp8, scales.unflatten(1, (page_size, _V4_SCALE_BYTES))[..., :groups], bf16)


def read_latents(cache: Tensor, slots: Tensor, format: str, fp8: str, dtype: torch.dtype) -> Tensor:
    """The values `[len(slots), D]` of valid slots."""
    where = (slots // cache.size(1), slots % cache.size(1))
    if format == "plain":
        return cache[where].to(dtype)
    packed = PACKED_FORMATS[format]
    if not len(slots):
        return cache.new_empty((0, packed.head_dim), dtype=dtype)
    narrow, scales, wide = (plane[where].contiguous() for plane in _planes(cache, format))
    if format == "v32":
        factors = scales.view(torch.float32).to(dtype)
    else:
        factors = torch.exp2(scales.double() - _EXPONENT_BIAS).to(dtype)
    groups = narrow.view(LATENT_FP8[fp8].dtype).to(dtype).unflatten(1, (-1, packed.group_dims))
    return torch.cat([(groups * factors[..., None]).flatten(1), wide.view(torch.bfloat16)], 1)


def _quantise(values: Tensor, format: str, fp8: str) -> _Planes:
    packed, (dtype, largest) = PACKED_FORMATS[format], LATENT_FP8[fp8]
    groups = values[:, : packed.fp8_dims].float().unflatten(1, (-1, packed.group_dims))
    amax = groups.abs().amax(-1).clamp(min=_SMALLEST_AMAX)
    # By a tensor: torch's GPU kernels turn division by a number into an inexact product.
    factors = amax / torch.full_like(amax, largest)
    if format == "v32":
        scales = factors.view(torch.uint8)
    else:
        # ceil(log2(x)) from the bits, since a rounded logarithm errs next to powers of two.
        exponents = (factors.view(torch.int32) + 0x7FFFFF) >> 23
        factors, scales = (exponents << 23).view(torch.float32), exponents.to(torch.uint8)
    narrow = (groups / factors[..., None]).flatten(1).to(dtype)
    wide = values[:, packed.fp8_dims :].to(torch.bfloat16).contiguous()
    return _Planes(narrow.view(torch.uint8), scales, wide.view(torch.uint8))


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
    width = cache.size(-1) if format == "plain" else PACKED_FORMATS[format].head_dim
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
        _scatter(_planes(cache, format), _quantise(values, format, fp8), slots)
