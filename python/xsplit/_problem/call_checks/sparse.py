"""Checks for `sparse_decode` and its caches."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._errors import ArgumentError, ArgumentTypeError
from ..._spec.cache_formats import E4M3_FLAVOURS, E4M3FN, MIXABLE, PACKED
from ..._spec.formats import LATENT_KEY_DIM, LATENT_VALUE_DIM, cache_dtypes
from ..checks.scalars import MAX_KEYS, MAX_ROWS, choice, number
from ..checks.tensors import INDEX_DTYPES, Axes, tensor
from ..problem import Operands, Problem
from ..shapes import SparseShape
from .narrow import with_kv_scale

_PLAIN_DTYPES = cache_dtypes(SparseShape.operator, SparseShape.dtype)
_sparse_shape = lru_cache(256)(SparseShape)  # calls of all sizes share it


def fp8_of(format: str, fp8: str) -> str:
    fp8 = choice("fp8", fp8, tuple(E4M3_FLAVOURS))
    if fp8 != "e4m3fn" and (format not in PACKED or PACKED[format].element != E4M3FN):
        raise ArgumentError(
            f"format {format!r} holds no fp8 codes in bytes, so fp8={fp8!r} cannot apply; omit it"
        )
    return fp8


def check_latent_cache(name: str, cache: Any, format: str, device: torch.device | None) -> Tensor:
    name = f"{name} (format {format!r})"
    if packed := PACKED.get(format):
        tensor(name, cache, [torch.uint8], device, ("pages", "P", packed.record().token_bytes))
    else:
        forms = [("pages", "P", width) for width in (LATENT_VALUE_DIM, LATENT_KEY_DIM)]
        tensor(name, cache, _PLAIN_DTYPES, device, *forms)
    pages, page_size, width = cache.shape
    if page_size < 1 or pages * page_size >= 2**31:
        raise ArgumentError(
            f"{name} needs at least 1 token a page and under 2**31 slots, got {list(cache.shape)}"
        )
    if packed and packed.scales_end_page and page_size > 1 and pages and cache.stride(1) != width:
        raise ArgumentError(
            f"the pages of {name} must be contiguous, with stride(1) == {width}; "
            f"got {cache.stride(1)}"
        )
    return cache


def check_index_list(
    prefix: str,
    indices: Any,
    lengths: Any,
    indptr: Any,
    device: torch.device,
    rows: int | None,
) -> int:
    """The most entries that a row can have."""
    if lengths is not None and indptr is not None:
        raise ArgumentError(f"pass {prefix}lengths or {prefix}indptr, not both")
    form: Axes = ["rows" if rows is None else rows, "width"] if indptr is None else ["entries"]
    width = tensor(f"{prefix}indices", indices, INDEX_DTYPES, device, form).shape[-1]
    if width > (limit := MAX_KEYS if indptr is None else 2**31 - 1):
        raise ArgumentError(f"{prefix}indices is {width} wide; the limit is {limit}")
    if lengths is not None:
        tensor(f"{prefix}lengths", lengths, INDEX_DTYPES, device, [indices.shape[0]])
    if indptr is not None:
        bounds = "rows + 1" if rows is None else rows + 1
        tensor(f"{prefix}indptr", indptr, INDEX_DTYPES, device, [bounds])
    return min(width, MAX_KEYS)


def _with_sizes(problem: Problem, given: Operands) -> Problem:
    rows, device = given.q.shape[0], problem.device
    if rows > MAX_ROWS:
        raise ArgumentError(f"q has {rows} query rows; the limit is {MAX_ROWS}")
    main = given.main_indices, given.main_lengths, given.main_indptr
    extra = given.extra_indices, given.extra_lengths, given.extra_indptr
    return problem.having(
        batch=rows,
        tokens=rows,
        max_keys=check_index_list("main.", *main, device, rows),
        max_extra_keys=0
        if given.extra is None
        else check_index_list("extra.", *extra, device, rows),
    )


def check_sparse_decode(given: Operands, settings: dict[str, Any]) -> Problem:
    format, extra_format = settings.pop("main_format"), settings.pop("extra_format")
    scale = settings.pop("scale")
    q = tensor("q", given.q, [torch.bfloat16], None, ("rows", "H", "D"))
    _, heads, width = q.shape
    if extra_format != format and {format, extra_format} != {*MIXABLE}:
        raise ArgumentError(
            f"extra must have main's format {format!r}, got {extra_format!r}; "
            f"only {' and '.join(map(repr, MIXABLE))} can be mixed"
        )
    kv_dtype = getattr(given.k, "dtype", None) if format == "plain" else None
    shape = _sparse_shape(heads, format, width, kv_dtype if kv_dtype in _PLAIN_DTYPES else None)

    for name, own_format, cache in (
        ("main", format, given.k),
        ("extra", extra_format, given.extra),
    ):
        if cache is None:
            continue
        check_latent_cache(f"{name}.cache", cache, own_format, q.device)
        if format == "plain" and cache.size(-1) != width:
            raise ArgumentError(f"{name}.cache must be {width} wide like q, got {cache.size(-1)}")
        if cache.dtype != given.k.dtype:
            raise ArgumentTypeError(
                f"{name}.cache must have dtype {given.k.dtype} like main's, got {cache.dtype}"
            )
    bounds = given.main_lengths, given.main_indptr, given.extra_lengths, given.extra_indptr
    problem = Problem(
        shape,
        q.device,
        lengths_known=all(each is None for each in bounds),
        scale=width**-0.5 if scale is None else number("scale", scale),
        main_fp8=settings.pop("main_fp8"),
        extra_fp8=settings.pop("extra_fp8"),
        extra_format=None if extra_format == format else extra_format,
    )
    return with_kv_scale(_with_sizes(problem, given), given, settings)
