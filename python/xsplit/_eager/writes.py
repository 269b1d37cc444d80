"""Rotating, rounding and storing tokens, in torch operations that never synchronise."""

import torch
from torch import Tensor

from .._problem.writes import KvWrite, Scale
from .._spec.cache_formats import E2M1, E4M3FN
from .._spec.formats import FP8_DTYPES, NVFP4_DTYPES
from . import nvfp4

_MOST_NVFP4 = E2M1.largest * E4M3FN.largest


def indexable(values: Tensor) -> Tensor:
    """fp8 as bytes, because torch cannot index every fp8 dtype on every device."""
    return values.view(torch.uint8) if values.itemsize == 1 else values


def scatter(planes: tuple[Tensor, ...], rows: tuple[Tensor, ...], slots: Tensor) -> None:
    """Writes rows to their valid slots without asking the device which those are."""
    pages, page_size = planes[0].shape[:2]
    if not len(slots) or not pages * page_size:
        return
    valid = (slots >= 0) & (slots.long() < pages * page_size)
    # A skipped row repeats a valid row's write. With none, all rewrite what slot 0 holds.
    stand_in = valid.int().argmax()
    source = torch.where(valid, torch.arange(len(slots), device=slots.device), stand_in)
    any_valid = valid.any()
    target = slots[source].long() * any_valid
    for plane, row in zip(map(indexable, planes), map(indexable, rows), strict=True):
        written = torch.where(any_valid, row[source], plane[0, 0])
        plane[target // page_size, target % page_size] = written


def rotated(values: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """A copy of `values [T, H, D]`, in the dtype of `cos` and `sin [T, 1, pairs]`."""
    half = cos.size(-1)
    first, second = slice(0, half), slice(half, 2 * half)
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    result = values.to(cos.dtype, memory_format=torch.contiguous_format, copy=True)
    a, b = result[..., first], result[..., second]
    result[..., first], result[..., second] = a * cos - b * sin, a * sin + b * cos
    return result


def _divisor(values: Tensor, scale: float | Tensor) -> Tensor:
    """A tensor: torch's GPU kernels turn division by a number into an inexact product."""
    if not isinstance(scale, Tensor):
        scale = values.new_full([], float(scale), dtype=torch.float32)
    return scale.view(-1, 1)


def scaled(values: Tensor, scale: Scale, precision: torch.dtype = torch.float32) -> Tensor:
    """`values [..., H, D]`, divided by one scale or by each head's."""
    if scale is None:
        return values
    return values.to(precision) / _divisor(values, scale).to(precision)


def saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Within the range of a narrow `dtype`, beyond which torch's cast may give NaN or infinity."""
    if dtype in NVFP4_DTYPES:
        return values.clamp(-_MOST_NVFP4, _MOST_NVFP4)
    if dtype not in FP8_DTYPES:
        return values
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.dtype == dtype else saturated(values, dtype).to(dtype)


def unrounded(write: KvWrite, precision: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    """The keys, the values and the queries, with their arithmetic done in `precision`."""
    k, q = write.k, write.q
    if write.cos_sin is not None and write.positions is not None:
        rows = write.cos_sin[write.positions.clamp(0, len(write.cos_sin) - 1), None]
        cos, sin = rows.to(precision).chunk(2, -1)
        k = rotated(k, cos, sin, write.interleaved)
        q = None if q is None else rotated(q, cos, sin, write.interleaved)
    return scaled(k, write.k_scale, precision), scaled(write.v, write.v_scale, precision), q


def _nvfp4_rows(values: Tensor, scale: Scale) -> tuple[Tensor, Tensor]:
    return nvfp4.quantised(values, None if scale is None else _divisor(values, scale))


@torch.no_grad()
def write_kv(write: KvWrite) -> None:
    if write.k_block_scales is not None and write.v_block_scales is not None:
        k, v, q = unrounded(write._replace(k_scale=None, v_scale=None), torch.float32)
        planes = write.k_cache, write.k_block_scales, write.v_cache, write.v_block_scales
        scatter(planes, _nvfp4_rows(k, write.k_scale) + _nvfp4_rows(v, write.v_scale), write.slots)
    else:
        k, v, q = unrounded(write, torch.float32)
        dtype = write.k_cache.dtype
        scatter((write.k_cache, write.v_cache), (rounded(k, dtype), rounded(v, dtype)), write.slots)
    if write.q is not None and q is not None:
        write.q.copy_(q)
