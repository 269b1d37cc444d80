"""Fills in the scalars of the attention kernels' argument struct."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, repeat
from math import gcd
from typing import Any

import torch
from torch import Tensor

from .._problem.checks.scalars import MAX_KEYS
from .._problem.checks.tensors import ALIGNMENT, has_aligned_rows, row_strides
from .._problem.problem import Operands, Problem
from .._problem.shapes import Shape, SparseShape, group_size
from .._spec import abi
from .._spec.cache_formats import FORMATS, V41_FP4
from .._spec.operators import kernel_settings
from .layout import Groups, Layout, Route
from .rules import Balanced, Positional, Schedule, SplitConfig, ceil_div

_BITS = {name: 1 << bit for bit, name in enumerate(abi.FLAGS)}
# By a tensor's place among the operands: the dtype that has a flag, and that flag.
_DTYPE_FLAGS = [
    (Operands._fields.index(name), getattr(torch, dtype), _BITS[f"{name}_{dtype}"])
    for names, dtype in ((abi.INDEX_TENSORS, "int64"), (abi.FLOAT_TENSORS, "float32"))
    for name in names
]
_SWITCHES = kernel_settings(bool)
_NUMBERS = kernel_settings(int) + kernel_settings(float)
_AXES = ("batch", "token", "head")
_ROWS = {name: [f"{name}_{axis}_stride" for axis in _AXES] for name in ("q", "out", "bias")}
_LISTS = {
    operand: [f"{name}_stride", f"{name}_width"]
    for operand, name in (
        ("block_table", "table"),
        ("main_indices", "main"),
        ("extra_indices", "extra"),
    )
}
_LIST_PLACES = [(Operands._fields.index(operand), names) for operand, names in _LISTS.items()]
_SCALES = {
    name: [f"{name}_{axis}_stride" for axis in ("page", "token", "head")]
    for name in abi.BLOCK_SCALES
}
_NVFP4_STRIDES = [
    f"{plane}_{axis}_stride"
    for plane in ("k", "v", *abi.BLOCK_SCALES)
    for axis in ("page", "token")
]
_MASK = ["mask_batch_stride", "mask_row_stride"]
_OF_PREFIXES = [
    *("role", "first_group_token", "group_tokens", "group_split_slots", "group_teams"),
    *("room", "group_room", "group_pace", "group_start"),
]
# The fields that follow the batch where an operand is present, and are 0 where it is not.
_SIZED = _LISTS | {
    "rel_bias": [*_ROWS["bias"], "bias_extent"],
    "draft_mask": _MASK,
    "prefixes": _OF_PREFIXES,
}

Fields = dict[str, Any]
_CacheLayout = tuple[Sequence[int], Sequence[int]] | None  # shape and strides


def _paging(prefix: str, cache: _CacheLayout) -> Fields:
    # The page size holds for a cache with no pages too, since it bounds the reads of the table.
    pages = cache[0][0] if cache and all(cache[0]) else 0
    size = max(1, cache[0][1]) if cache else 1
    shift = 31 + (size - 1).bit_length()
    return {
        f"{prefix}pages": pages,
        f"{prefix}page_size": size,
        f"{prefix}page_shift": shift,
        f"{prefix}page_magic": ceil_div(1 << shift, size),
    }


def _cache_strides(prefix: str, axes: str, cache: _CacheLayout) -> Fields:
    strides = chain(row_strides(*cache) if cache else (), repeat(0))
    return {f"{prefix}_{axis}_stride": next(strides) for axis in axes.split()}


@lru_cache(maxsize=256)
def _layer_fields(
    shape: Shape, k: _CacheLayout, v: _CacheLayout, extra: _CacheLayout
) -> tuple[Fields, int]:
    """What calls of all sizes share, and the greatest divisor of the steps between cache rows."""
    strides = {
        **_cache_strides("k", "page token head", k),
        **_cache_strides("v", "page token head", v),
        **_cache_strides("extra", "page token", extra),
    }
    # Where scales end a page, records lie closer together than the tensor's stride says.
    pages_only = FORMATS[shape.cache].scales_end_page
    steps = [n for name, n in strides.items() if not pages_only or name.endswith("page_stride")]
    fields = {
        **dict.fromkeys(chain(*_SCALES.values()), 0),
        **strides,
        **_paging("", k),
        **_paging("extra_", extra),
        "q_heads": shape.q_heads,
        "kv_heads": shape.kv_heads,
        "group": group_size(shape),
        "head_dim": shape.head_dim,
        "value_dim": shape.value_dim,
    }
    return fields, gcd(*steps)


def _rows(prefix: str, tensor: Tensor) -> Fields:
    strides = row_strides(tensor.shape, tensor.stride())
    token = strides[1] if len(strides) == 3 else 0
    return dict(zip(_ROWS[prefix], (strides[0], token, strides[-1]), strict=True))


def _add_block_scales(fields: Fields, operands: Operands) -> None:
    for name, stride_names in _SCALES.items():
        scales = getattr(operands, name)
        strides = row_strides(scales.shape, scales.stride())
        fields.update(zip(stride_names, strides, strict=True))
        if gcd(scales.data_ptr(), *strides) % gcd(ALIGNMENT, scales.shape[-1]):
            fields["flags"] |= _BITS["unaligned"]
    # The fast copies of such a cache multiply in 32 bits.
    if max(fields[name] for name in _NVFP4_STRIDES) >= 2**32:
        fields["flags"] |= _BITS["unaligned"]


def _flags(problem: Problem, operands: Operands, cache_step: int) -> int:
    borders = cache_step * operands.k.itemsize
    for cache in (operands.k, operands.v, operands.extra):
        if cache is not None:
            borders |= cache.data_ptr()
    flags = _BITS["unaligned"] * (borders % ALIGNMENT != 0)
    flags |= _BITS["q_bfloat16"] * (problem.shape.dtype == torch.bfloat16)
    flags |= _BITS["main_fnuz"] * (problem.main_fp8 == "e4m3fnuz")
    flags |= _BITS["extra_fnuz"] * (problem.extra_fp8 == "e4m3fnuz")
    if isinstance(problem.shape, SparseShape):
        main = problem.shape.format
        flags |= _BITS["main_fp4"] * (main == V41_FP4.name)
        flags |= _BITS["extra_fp4"] * ((problem.extra_format or main) == V41_FP4.name)
    for name in _SWITCHES:
        flags |= _BITS[name] * getattr(problem, name)
    for place, dtype, bit in _DTYPE_FLAGS:
        if operands[place] is not None and operands[place].dtype == dtype:
            flags |= bit
    return flags


@lru_cache(maxsize=256)
def _schedule_fields(schedule: Schedule, tile: int) -> abi.Scalars:
    steps: tuple[tuple[int, int], ...] = ()
    if isinstance(schedule, Balanced):
        mode, min_tokens, beyond = abi.Mode.BALANCED, schedule.min_tokens, 1
    elif isinstance(schedule, Positional | SplitConfig):
        mode = abi.Mode.POSITIONAL if isinstance(schedule, Positional) else abi.Mode.CHUNKED
        min_tokens, beyond = schedule.chunk_tokens, schedule.max_chunks
    else:
        mode, min_tokens, beyond, steps = abi.Mode.CHUNKED, 1, schedule.beyond, schedule.steps
    keys, splits = zip(
        *steps, *[(4 * MAX_KEYS, beyond)] * (abi.MAX_STEPS - len(steps)), strict=True
    )
    return {
        "mode": mode.value,
        "min_tiles": ceil_div(min_tokens, tile),
        "level_chunks": schedule.level_chunks if isinstance(schedule, Positional) else 1,
        "step_keys": array("i", keys).tobytes(),
        "step_splits": array("i", splits).tobytes(),
    }


def fill_step(
    fields: Fields, problem: Problem, layout: Layout, route: Route, tokens: range
) -> None:
    """Those of `abi.SCALARS` that follow from the sizes of a call, for one route and round."""
    scratch, begin = layout.scratch, tokens.start
    fields["partial_lse_offset"] = scratch.lse_offset
    fields["partial_out_offset"] = scratch.out_offset
    if begin:
        # Kernels number slots from token 0, and each round's first token takes the first slot.
        skipped_bytes = begin * layout.token_slots * problem.shape.q_heads * 4
        fields["partial_lse_offset"] -= skipped_bytes
        fields["partial_out_offset"] -= skipped_bytes * problem.shape.value_dim
    fields["place_offset"] = scratch.place_offset
    fields["tile_result_offset"] = scratch.tile_result_offset
    fields["batch"], fields["tokens"] = problem.batch, problem.tokens
    fields["max_keys"], fields["max_extra_keys"] = problem.max_keys, problem.max_extra_keys
    fields["merges"], fields["merge_ways"] = scratch.size > 0, layout.merge_ways
    fields["token_slots"], fields["split_slots"] = layout.token_slots, layout.split_slots
    fields["split_limit"], fields["spread_limit"] = layout.split_limit, route.spread_limit
    fields["least_q_len"], fields["most_q_len"] = route.q_lens[0], route.q_lens[-1]
    fields["token_begin"], fields["token_end"] = begin, tokens.stop
    fields["teams"], fields["even_teams"] = route.teams, route.even_teams or route.teams
    fields["pass_tokens"], fields["row_tiles"] = route.pass_tokens, route.row_tiles
    fields["split_tiles"] = route.split_tiles
    fields |= _schedule_fields(route.schedule, route.kernel.tile)
    if "prefixes" in problem.features:
        fields |= _prefix_fields(layout.groups)


def fill_grouped(fields: Fields, problem: Problem, layout: Layout, groups: Groups) -> None:
    """`fill_step` for the launch of the groups."""
    fill_step(fields, problem, layout, groups.route, range(groups.tokens.stop))
    fields["role"] = abi.Role.GROUPED
    fields["split_slots"], fields["split_limit"] = groups.route.pass_tokens, groups.route.splits


def _prefix_fields(groups: Groups | None) -> Fields:
    if groups is None:
        return dict.fromkeys(_OF_PREFIXES, 0)
    route, tokens, *overlap = groups
    values = abi.Role.PRIVATE, tokens.start, len(tokens), route.pass_tokens, route.teams, *overlap
    return dict(zip(_OF_PREFIXES, values, strict=True))


def fixed_fields(problem: Problem, operands: Operands) -> Fields:
    """Those of `abi.SCALARS` that no size of the batch changes, but for `row_fields`."""
    caches = operands.k, operands.v, operands.extra
    layouts = [None if cache is None else (cache.shape, cache.stride()) for cache in caches]
    shared, cache_step = _layer_fields(problem.shape, *layouts)
    absent = (names for operand, names in _SIZED.items() if getattr(operands, operand) is None)
    fields = shared | {
        **dict.fromkeys(chain(*absent), 0),
        "flags": _flags(problem, operands, cache_step),
        "batch_tokens": 1 if problem.ragged else problem.max_q_len,
        "max_q_len": problem.max_q_len,
        "k_scale_stride": int(operands.k_scales is not None and operands.k_scales.numel() > 1),
        "v_scale_stride": int(operands.v_scales is not None and operands.v_scales.numel() > 1),
        **{name: getattr(problem, name) or 0 for name in _NUMBERS},
    }
    if operands.k_block_scales is not None:
        _add_block_scales(fields, operands)
    return fields


def row_fields(q: Tensor, out: Tensor) -> Fields:
    """The strides of both. One row keeps its first stride, if more rows could have it."""
    fields = _rows("q", q) | _rows("out", out)
    for name, tensor in (("q", q), ("out", out)):
        if has_aligned_rows(tensor):
            fields[_ROWS[name][0]] = tensor.stride(0)
    return fields


def fill_operands(fields: Fields, operands: Operands) -> None:
    """The sizes and strides of the other tensors that follow the batch."""
    for place, (stride, width) in _LIST_PLACES:
        if (entries := operands[place]) is not None:
            fields[width] = entries.shape[-1]
            fields[stride] = entries.stride(0) if entries.dim() == 2 else 0
    if (bias := operands.rel_bias) is not None:
        fields |= _rows("bias", bias) | {"bias_extent": bias.shape[-1]}
    if (mask := operands.draft_mask) is not None:
        fields.update(zip(_MASK, row_strides(mask.shape, mask.stride()), strict=True))
