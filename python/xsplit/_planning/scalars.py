"""Fills in the scalars of the attention kernels' argument struct."""

import torch
from torch import Tensor

from .._problem.checks.scalars import MAX_KEYS
from .._problem.checks.tensors import is_aligned
from .._problem.problem import Operands, Problem
from .._problem.shapes import group_size
from .._spec import abi
from .._spec.cache_formats import FORMATS
from .._spec.operators import kernel_settings
from .layout import Layout, Route
from .rules import Balanced, Positional, Schedule, SplitConfig, ceil_div


def _strides(prefix: str, axes: str, tensor: Tensor | None) -> dict[str, int]:
    """The leading strides. An axis of one element gets 0, since its stride is arbitrary."""
    names = [f"{prefix}_{axis}_stride" for axis in axes.split()]
    if tensor is None:
        return dict.fromkeys(names, 0)
    strides = [s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True)]
    return dict(zip(names, strides[:-1] + [0] * len(names), strict=False))


def _row_strides(prefix: str, tensor: Tensor | None) -> dict[str, int]:
    if tensor is not None and tensor.dim() == 3:
        tensor = tensor.unsqueeze(1)
    return _strides(prefix, "batch token head", tensor)


def _list_layout(prefix: str, tensor: Tensor | None) -> dict[str, int]:
    stride = tensor.stride(0) if tensor is not None and tensor.dim() == 2 else 0
    return {f"{prefix}_stride": stride, f"{prefix}_width": 0 if tensor is None else tensor.size(-1)}


def _paging(prefix: str, cache: Tensor | None) -> dict[str, int]:
    # The page size holds for a cache with no pages too, since it bounds the reads of the table.
    pages = len(cache) if cache is not None and cache.numel() else 0
    size = 1 if cache is None else max(1, cache.size(1))
    shift = 31 + (size - 1).bit_length()
    return {
        f"{prefix}pages": pages,
        f"{prefix}page_size": size,
        f"{prefix}page_shift": shift,
        f"{prefix}page_magic": ceil_div(1 << shift, size),
    }


def _flags(problem: Problem, operands: Operands) -> int:
    dtypes = {name: t.dtype for name, t in operands._asdict().items() if t is not None}
    caches = (operands.k, operands.v, operands.extra)
    flags = {
        **{f"{name}_int64": dtypes.get(name) == torch.int64 for name in abi.INDEX_TENSORS},
        **{f"{name}_float32": dtypes.get(name) == torch.float32 for name in abi.FLOAT_TENSORS},
        "q_bfloat16": problem.shape.dtype == torch.bfloat16,
        **{name: getattr(problem, name) for name in kernel_settings(bool)},
        "main_fnuz": problem.main_fp8 == "e4m3fnuz",
        "extra_fnuz": problem.extra_fp8 == "e4m3fnuz",
        # Where scales end a page, records lie closer together than the tensor's stride says.
        "unaligned": not all(
            is_aligned(cache[:, :1] if FORMATS[problem.shape.cache].scales_end_page else cache)
            for cache in caches
            if cache is not None
        ),
    }
    return sum(flags[name] << bit for bit, name in enumerate(abi.FLAGS))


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
        "step_keys": keys,
        "step_splits": splits,
    }


def step_fields(problem: Problem, layout: Layout, route: Route, tokens: range) -> abi.Scalars:
    """Those of `abi.SCALARS` that differ between the routes and the rounds of a call."""
    shape, scratch = problem.shape, layout.scratch
    # Kernels number slots from token 0, and each round's first token takes the first slot.
    skipped_bytes = tokens.start * layout.token_slots * shape.q_heads * 4
    return {
        **_schedule_fields(route.schedule, route.kernel.tile),
        "partial_lse_offset": scratch.lse_offset - skipped_bytes,
        "partial_out_offset": scratch.out_offset - skipped_bytes * shape.value_dim,
        "spread_limit": route.spread_limit,
        "pass_tokens": route.pass_tokens,
        "least_q_len": route.q_lens[0],
        "most_q_len": route.q_lens[-1],
        "token_begin": tokens.start,
        "token_end": tokens.stop,
        "teams": route.teams,
        "even_teams": route.even_teams or route.teams,
        "split_tiles": route.split_tiles,
        "row_tiles": route.row_tiles,
    }


def call_fields(problem: Problem, layout: Layout, operands: Operands, out: Tensor) -> abi.Scalars:
    """The rest of `abi.SCALARS`."""
    shape, scratch = problem.shape, layout.scratch
    return {
        **_row_strides("q", operands.q),
        **_row_strides("out", out),
        **_row_strides("bias", operands.rel_bias),
        **_strides("k", "page token head", operands.k),
        **_strides("v", "page token head", operands.v),
        **_strides("extra", "page token", operands.extra),
        **_strides("mask", "batch row", operands.draft_mask),
        **_list_layout("table", operands.block_table),
        **_list_layout("main", operands.main_indices),
        **_list_layout("extra", operands.extra_indices),
        **_paging("", operands.k),
        **_paging("extra_", operands.extra),
        "place_offset": scratch.place_offset,
        "tile_result_offset": scratch.tile_result_offset,
        "flags": _flags(problem, operands),
        "batch": problem.batch,
        "tokens": problem.tokens,
        "batch_tokens": 1 if problem.ragged else problem.max_q_len,
        "max_q_len": problem.max_q_len,
        "q_heads": shape.q_heads,
        "kv_heads": shape.kv_heads,
        "group": group_size(shape),
        "head_dim": shape.head_dim,
        "value_dim": shape.value_dim,
        "max_keys": problem.max_keys,
        "max_extra_keys": problem.max_extra_keys,
        "bias_extent": 0 if operands.rel_bias is None else operands.rel_bias.size(-1),
        "k_scale_stride": int(operands.k_scales is not None and operands.k_scales.numel() > 1),
        "v_scale_stride": int(operands.v_scales is not None and operands.v_scales.numel() > 1),
        **{name: getattr(problem, name) or 0 for name in kernel_settings(int)},
        **{name: getattr(problem, name) or 0.0 for name in kernel_settings(float)},
        "merges": int(scratch.size > 0),
        "merge_ways": layout.merge_ways,
        "token_slots": layout.token_slots,
        "split_slots": layout.split_slots,
        "split_limit": layout.split_limit,
    }
