"""What the calls that write a cache ask for, and their checks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError, ArgumentTypeError
from .._spec.cache_formats import E8M0, FLOAT32, PACKED
from .._spec.formats import FP8_DTYPES, QUERY_DTYPES, SPARSE_FORMATS
from .call_checks.narrow import asks_for_nvfp4, check_nvfp4, refuse_bare_bytes
from .call_checks.sparse import check_latent_cache, fp8_of
from .checks.scalars import boolean, choice, number
from .checks.tensors import INDEX_DTYPES, Axes, check_writable, optional, tensor

Scale = float | Tensor | None
CACHE_DTYPES = (*QUERY_DTYPES, *FP8_DTYPES)
KV_CACHES = ("k_cache", "v_cache", "k_block_scales", "v_block_scales")
_LEAST_SCALE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotary embedding of a head's first R dims.

    Row p of `cos_sin [positions, R]` has the R/2 cosines and then the R/2 sines of position p.
    Dim i pairs with i + R/2, or if `interleaved`, 2i with 2i + 1.
    """

    cos_sin: Tensor
    interleaved: bool = False


class KvWrite(NamedTuple):
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    slots: Tensor
    k_scale: Scale
    v_scale: Scale
    cos_sin: Tensor | None
    interleaved: bool
    positions: Tensor | None
    q: Tensor | None
    k_block_scales: Tensor | None
    v_block_scales: Tensor | None


class LatentWrite(NamedTuple):
    cache: Tensor
    values: Tensor
    slots: Tensor
    format: str
    fp8: str
    power_of_two: bool
    scale: Scale


class Append(NamedTuple):
    """FlashAttention's write, already checked: new tokens follow each request's `lengths`.

    `k`, `v` and `q` are `[B, N, H, D]`, or `[T, H, D]` where they have bounds.
    """

    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    lengths: Tensor
    table: Tensor | None = None
    k_bounds: Tensor | None = None
    new_lengths: Tensor | None = None  # int32, to be written
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False
    starts: Tensor | None = None  # the position of each request's first new token, if not `lengths`
    q: Tensor | None = None
    q_bounds: Tensor | None = None
    q_advances: bool = True  # else all of a request's queries have one position
    rotated_q: Tensor | None = None  # to be written


def kv_write(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_scale: Scale = None,
    v_scale: Scale = None,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
    rotary: Rotary | None = None,
    positions: Tensor | None = None,
    q: Tensor | None = None,
) -> KvWrite:
    """From the arguments of `write_kv`. `check_kv_write` checks the rest."""
    cos_sin, interleaved = None, False
    if rotary is not None:
        if not isinstance(rotary, Rotary) or not isinstance(rotary.cos_sin, Tensor):
            found = type(getattr(rotary, "cos_sin", rotary)).__name__
            raise ArgumentTypeError(f"rotary must be an xsplit.Rotary of a tensor, got {found}")
        cos_sin, interleaved = rotary.cos_sin, rotary.interleaved
    return KvWrite(
        k_cache, v_cache, k, v, slots, k_scale, v_scale, cos_sin, interleaved, positions, q,
        k_block_scales, v_block_scales,
    )  # fmt: skip


def _check_scale(name: str, scale: Any, device: torch.device, *forms: Axes) -> None:
    if isinstance(scale, Tensor):
        tensor(name, scale, [torch.float32], device, [], [1], *forms)
    elif scale is not None and abs(number(name, scale)) < _LEAST_SCALE:
        raise ArgumentError(f"{name} is a divisor, so it must not be 0 in float32; got {scale}")


def _check_rotation(write: KvWrite) -> None:
    (tokens, _, width), device = write.k.shape, write.k.device
    if write.cos_sin is None:
        if write.positions is not None or write.q is not None:
            raise ArgumentError("positions and q are only for rotation; pass rotary, or omit them")
        return
    boolean("rotary.interleaved", write.interleaved)
    table = tensor("rotary.cos_sin", write.cos_sin, QUERY_DTYPES, device, ("positions", "R"))
    if not len(table) or table.size(1) % 2 or not 0 < table.size(1) <= width:
        raise ArgumentError(
            f"rotary.cos_sin needs a row, and an even width from 2 to k's {width}; "
            f"got {list(table.shape)}"
        )
    if write.positions is None:
        raise ArgumentError("rotary needs positions, which has each token's row of cos_sin")
    tensor("positions", write.positions, INDEX_DTYPES, device, [tokens])
    optional("q", write.q, QUERY_DTYPES, device, (tokens, "Hq", width))
    if write.q is not None:
        check_writable("q", write.q)


def _cache_widths(write: KvWrite) -> tuple[int, int]:
    if asks_for_nvfp4(write):
        return check_nvfp4(write.k_cache, write.v_cache, write, None)
    refuse_bare_bytes(write.k_cache)
    k = tensor("k_cache", write.k_cache, CACHE_DTYPES, None, ("pages", "P", "Hkv", "D"))
    v = tensor("v_cache", write.v_cache, [k.dtype], k.device, (*k.shape[:3], "Dv"))
    return k.size(-1), v.size(-1)


def check_kv_write(write: KvWrite) -> None:
    key_dim, value_dim = _cache_widths(write)
    device, heads = write.k_cache.device, write.k_cache.size(2)
    for name in KV_CACHES:
        if (cache := getattr(write, name)) is not None:
            check_writable(name, cache)
    k = tensor("k", write.k, QUERY_DTYPES, device, ("T", heads, key_dim))
    tensor("v", write.v, QUERY_DTYPES, device, (len(k), heads, value_dim))
    tensor("slots", write.slots, INDEX_DTYPES, device, [len(k)])
    _check_scale("k_scale", write.k_scale, device, [heads])
    _check_scale("v_scale", write.v_scale, device, [heads])
    _check_rotation(write)


def check_positions(write: KvWrite) -> None:
    """It synchronises. A token that is skipped may have any position."""
    if write.cos_sin is None or write.positions is None:
        return
    stored = (write.slots >= 0) & (write.slots.long() < write.k_cache.shape[:2].numel())
    outside = (write.positions < 0) | (write.positions >= len(write.cos_sin))
    if (rows := (stored & outside).nonzero()).numel():
        row = int(rows[0])
        raise ArgumentError(
            f"row {row}: positions is {int(write.positions[row])}, but rotary.cos_sin has "
            f"{len(write.cos_sin)} rows"
        )


def checked_latent_write(write: LatentWrite) -> LatentWrite:
    """`write`, with its names in their usual spelling."""
    format = choice("format", write.format, SPARSE_FORMATS)
    fp8, packed = fp8_of(format, write.fp8), PACKED.get(format)
    if packed:
        cache = check_latent_cache("cache", write.cache, format, None)
    else:
        name = "cache (format 'plain')"
        cache = tensor(name, write.cache, CACHE_DTYPES, None, ("pages", "P", "D"))
    check_writable("cache", cache)
    width = packed.head_dim if packed else cache.size(-1)
    tensor("values", write.values, QUERY_DTYPES, cache.device, ("N", width))
    tensor("slots", write.slots, INDEX_DTYPES, cache.device, [len(write.values)])
    multiplier = packed.scales.element if packed and packed.scales else None
    if boolean("power_of_two", write.power_of_two) and multiplier not in (FLOAT32, E8M0):
        raise ArgumentError(f"format {format!r} has no multipliers for power_of_two; omit it")
    if write.scale is not None and cache.dtype not in FP8_DTYPES:
        raise ArgumentError(
            f"scale is for an fp8 cache of format 'plain', got {cache.dtype} of format "
            f"{format!r}; omit it"
        )
    _check_scale("scale", write.scale, cache.device)
    return write._replace(format=format, fp8=fp8)


def check_latent_slots(write: LatentWrite) -> None:
    """It synchronises."""
    capacity = write.cache.shape[:2].numel()
    if (past := (write.slots.long() >= capacity).nonzero()).numel():
        row = int(past[0])
        raise ArgumentError(
            f"row {row}: slots is {int(write.slots[row])}, of a cache with {capacity}"
        )
