"""The launches of the small kernels. A call that has none takes the torch form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._problem.prefixes import Search
from .._problem.writes import Append, KvWrite, LatentWrite, Scale
from .._spec import prefixes
from .._spec.cache_formats import E2M1, E4M3_FLAVOURS, E4M3FN, E8M0, FLOAT32, PACKED
from .._spec.formats import NVFP4_DTYPES, dtype_of
from .._spec.variants import triton_small as spec
from .._spec.variants.triton_small import SmallKernel

KIND_OF = {dtype_of(element): kind for kind, element in enumerate(spec.KINDS)}
_INT32_LIMIT = 2**31
_GRID_LIMITS = (2**24, 2**16)  # AMD counts a grid's threads in 32 bits


class SmallLaunch(NamedTuple):
    kernel: SmallKernel
    grid: tuple[int, int]
    pointers: Sequence[str]  # what each points at; it is null if the call has no such tensor
    scalars: bytes


def _launch(
    kernel: SmallKernel, grid: tuple[int, int], pointers: Sequence[str], **scalars: Any
) -> SmallLaunch | None:
    if all(0 < size < limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
        return SmallLaunch(kernel, grid, pointers, kernel.pack_scalars(scalars))
    return None


def _fit(call: Sequence[Any]) -> bool:
    """An empty tensor has a null pointer, and the kernels count along an axis in 32 bits."""
    return all(0 < n < _INT32_LIMIT for t in call if isinstance(t, Tensor) for n in t.shape)


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def _stride(value: Tensor | None, axis: int) -> int:
    return 0 if value is None else value.stride(axis) * value.itemsize


def _is_wide(indices: Tensor | None) -> bool:
    return indices is not None and indices.dtype == torch.int64


def _scale_fields(scale: Scale) -> dict[str, Any]:
    number = 1.0 if scale is None or isinstance(scale, Tensor) else float(scale)
    return {"scaled": scale is not None, "scale": number}


def _part(source: Tensor, target: Tensor, scale: Scale = None, **more: Any) -> dict[str, Any]:
    """The fields for the keys, the values or the queries."""
    by_head = isinstance(scale, Tensor) and scale.numel() > 1
    return {
        "source_row_stride": _stride(source, 0),
        "source_token_stride": _stride(source, -3),
        "source_head_stride": _stride(source, -2),
        "target_page_stride": _stride(target, 0),
        "target_token_stride": _stride(target, -3),
        "target_head_stride": _stride(target, -2),
        "tokens": source.shape[:-2].numel(),
        "row_tokens": source.shape[1:-2].numel(),
        "heads": source.size(-2),
        "width": source.size(-1),
        "source_kind": KIND_OF[source.dtype],
        "target_kind": 0 if target.dtype in NVFP4_DTYPES else KIND_OF[target.dtype],
        "scale_stride": FLOAT32.bits // 8 * by_head,
        **_scale_fields(scale),
        **more,
    }


def _plain_kernel(
    lists: dict[str, list[Any]], rotary_kind: int | None, ragged: bool
) -> SmallKernel:
    kinds = {*lists["source_kind"], *lists["target_kind"], rotary_kind} - {None}
    general = ragged or any(lists["scaled"]) or max(lists["width"]) > 2 * spec.KV_PAIRS
    if general or len(kinds) > 1:
        return spec.WRITE_KV
    return spec.SIMPLE_WRITE_KV.get(lists["source_kind"][0], spec.WRITE_KV)


def _kv_launch(
    cache: Tensor,
    parts: list[dict[str, Any]],
    pointers: str,
    new_lengths: int = 0,
    ragged: bool = False,
    kernel: SmallKernel | None = None,
    **scalars: Any,
) -> SmallLaunch | None:
    """`new_lengths` is how many to write, for which the grid gets a last row."""
    blocks, tokens = 0, max(new_lengths, *(part["tokens"] for part in parts))
    for part in parts:
        part["first_block"] = blocks
        blocks += _blocks(part["heads"], spec.KV_HEADS) * _blocks(part["width"], 2 * spec.KV_PAIRS)
    lists = {name: [part.get(name, 0) for part in parts] for part in parts for name in part}
    lists["first_block"] += [blocks] * (3 - len(parts))
    pages, page_size = cache.shape[:2]
    if pages * page_size > _INT32_LIMIT or tokens >= _GRID_LIMITS[0]:
        return None
    scalars |= {"pages": pages, "page_size": page_size}
    grid = (tokens, blocks + bool(new_lengths))
    kernel = kernel or _plain_kernel(lists, scalars.get("rotary_kind"), ragged)
    return _launch(kernel, grid, pointers.split(), **lists, **scalars)


def _rotary_fields(cos: Tensor | None, sin: Tensor | None) -> dict[str, Any]:
    if cos is None:
        return {}
    return {
        "cos_stride": _stride(cos, 0),
        "sin_stride": _stride(sin, 0),
        "rotary_kind": KIND_OF[cos.dtype],
        "rotary_rows": len(cos),
    }


def write_kv(write: KvWrite) -> SmallLaunch | None:
    if not _fit(write):
        return None
    table = write.cos_sin
    pairs = 0 if table is None else table.size(1) // 2
    parts = [
        _part(write.k, write.k_cache, write.k_scale, rotated_pairs=pairs),
        _part(write.v, write.v_cache, write.v_scale),
    ]
    if write.q is not None:
        parts.append(_part(write.q, write.q, rotated_pairs=pairs))
    pointers = (
        "k v q  k_cache v_cache q  k_scale v_scale -  - - -  slots positions - cos_sin cos_sin -"
    )
    own: dict[str, Any] = {}
    if write.k_block_scales is not None:
        pointers += "  k_block_scales v_block_scales"
        own["kernel"] = spec.WRITE_NVFP4
        for axis, name in enumerate(("page", "token", "head")):
            scales = write.k_block_scales, write.v_block_scales
            own[f"block_{name}_stride"] = [_stride(each, axis) for each in scales]
    return _kv_launch(
        write.k_cache,
        parts,
        pointers,
        interleaved=write.interleaved,
        **own,
        table_width=len(write.k_cache),
        wide_places=_is_wide(write.slots),
        wide_positions=_is_wide(write.positions),
        sin_offset=0 if table is None else pairs * table.itemsize,
        **_rotary_fields(table, table),
    )


def append(call: Append) -> SmallLaunch | None:
    cos, sin = call.cos, call.sin
    one_kind = cos is None or sin is None or (cos.dtype == sin.dtype and cos.dtype in KIND_OF)
    if not (one_kind and _fit(call)):
        return None
    pairs, wide = 0 if cos is None else cos.size(1), _is_wide(call.k_bounds)
    parts = [
        _part(call.k, call.k_cache, wide_bounds=wide, rotated_pairs=pairs, advance=1),
        _part(call.v, call.v_cache, wide_bounds=wide),
    ]
    if call.q is not None and call.rotated_q is not None:
        own = {"wide_bounds": _is_wide(call.q_bounds), "advance": call.q_advances}
        parts.append(_part(call.q, call.rotated_q, rotated_pairs=pairs, **own))
    starts = "lengths" if call.starts is None else "starts"
    return _kv_launch(
        call.k_cache,
        parts,
        "k v q  k_cache v_cache rotated_q  - - -  k_bounds k_bounds q_bounds  "
        f"lengths {starts} table cos sin new_lengths",
        new_lengths=0 if call.new_lengths is None else len(call.lengths),
        ragged=call.k_bounds is not None or call.q_bounds is not None,
        batch=len(call.lengths),
        interleaved=call.interleaved,
        appends=True,
        table_stride=_stride(call.table, 0),
        table_width=1 if call.table is None else call.table.size(1),
        wide_places=_is_wide(call.lengths),
        wide_positions=_is_wide(getattr(call, starts)),
        wide_table=_is_wide(call.table),
        **_rotary_fields(cos, sin),
    )


def _nvfp4_latents(write: LatentWrite) -> SmallLaunch | None:
    """As the keys of one head, whose block scales follow their codes."""
    cache, code_bytes = write.cache[:, :, None], PACKED[write.format].record().code_bytes
    return _kv_launch(
        cache,
        [_part(write.values[:, None], cache)],
        "values - -  cache - -  - - -  - - -  slots - - - - -  cache -",
        kernel=spec.WRITE_NVFP4,
        table_width=len(cache),
        wide_places=_is_wide(write.slots),
        block_offset=code_bytes,
        block_page_stride=_stride(cache, 0),
        block_token_stride=_stride(cache, 1),
    )


def write_latents(write: LatentWrite) -> SmallLaunch | None:
    cache, (tokens, width) = write.cache, write.values.shape
    pages, page_size = cache.shape[:2]
    if not _fit(write) or pages * page_size >= _INT32_LIMIT:
        return None
    fields: dict[str, Any] = {"token_stride": _stride(cache, 1), "groups": 0}
    tail_dims, tail_dtype = width, cache.dtype
    if (format := PACKED.get(write.format)) and (scales := format.scales):
        if format.element == E2M1:
            return _nvfp4_latents(write)
        known = format.element == E4M3FN and scales.element in (E8M0, FLOAT32)
        if not known or scales.group_dims > spec.LATENT_DIMS:
            return None
        record, element = format.record(), E4M3_FLAVOURS[write.fp8]
        tail_dims, tail_dtype = format.tail_dims, torch.bfloat16
        fields |= {
            "groups": record.coded_dims // record.group_dims,
            "group_dims": record.group_dims,
            "code_kind": spec.KINDS.index(element),
            "largest": element.largest,
            "tail_offset": record.tail_offset,
            "scale_offset": record.code_bytes,
            "scale_stride": fields["token_stride"],
            "stores_exponent": scales.element == E8M0,
            "power_of_two": write.power_of_two or scales.element == E8M0,
        }
        if format.scales_end_page:
            fields["token_stride"], fields["scale_stride"] = record.record_bytes, record.scale_bytes
            fields["scale_offset"] = page_size * record.record_bytes
    return _launch(
        spec.WRITE_LATENTS,
        (tokens, fields["groups"] + _blocks(tail_dims, spec.LATENT_DIMS)),
        ("cache", "values", "slots", "scale"),
        source_stride=_stride(write.values, 0),
        page_stride=_stride(cache, 0),
        source_kind=KIND_OF[write.values.dtype],
        tail_kind=KIND_OF[tail_dtype],
        wide_slots=_is_wide(write.slots),
        pages=pages,
        page_size=page_size,
        width=width,
        **_scale_fields(write.scale),
        **fields,
    )


def _row_axes(tensors: Sequence[Tensor], axes: range) -> list[tuple[int, int]]:
    """The size and innermost axis of each run of `axes` that all tensors walk with one stride."""
    runs: list[tuple[int, int]] = []
    for axis in axes:
        if (size := tensors[0].size(axis)) > 1:
            joins = runs and all(t.stride(runs[-1][1]) == size * t.stride(axis) for t in tensors)
            runs.append((size * (runs.pop()[0] if joins else 1), axis))
    return runs


def merge_states(
    stacked: bool, outs: Sequence[Tensor], lses: Sequence[Tensor]
) -> SmallLaunch | None:
    """Its pointers go by their place among all the tensors, which out and lse follow."""
    out, lse, count = outs[0], lses[0], len(outs)
    runs = _row_axes([*outs, *lses], range(stacked, lse.dim()))
    rows, width = lse.shape[stacked:].numel(), out.size(-1)
    strided = width > 1 and any(part.stride(-1) != 1 for part in outs)
    if strided or len(runs) > 2 or count > spec.MERGE_POINTERS or not _fit([out]):
        return None
    if rows >= _INT32_LIMIT:
        return None
    strides: dict[str, Any] = {}
    for name, parts in (("out", outs), ("lse", lses)):
        strides[f"{name}_part_stride"] = _stride(parts[0], 0) if stacked else 0
        for side, (_, axis) in zip(("inner", "outer"), reversed(runs), strict=False):
            strides[f"{name}_{side}_stride"] = [_stride(part, axis) for part in parts]
    places, unused = [*map(str, range(2 * count + 2))], ["-"] * (spec.MERGE_POINTERS - count)
    return _launch(
        spec.MERGE_STATES,
        (_blocks(rows, spec.MERGE_ROWS), _blocks(width, spec.MERGE_DIMS)),
        [*places[:count], *unused, *places[count:-2], *unused, *places[-2:]],
        parts=len(out) if stacked else count,
        stacked=stacked,
        rows=rows,
        inner_rows=runs[-1][0] if runs else 1,
        width=width,
        out_kind=KIND_OF[out.dtype],
        lse_kind=KIND_OF[lse.dtype],
        **strides,
    )


def find_prefixes(search: Search) -> list[SmallLaunch]:
    table, batch = search.block_table, len(search.seq_lens)
    scalars = {
        "table_stride": table.stride(0) if table.dim() == 2 else 0,
        "batch": batch,
        "table_width": table.size(-1),
        "page_size": search.page_size,
        "max_keys": search.max_keys,
        "max_q_len": search.max_q_len,
        "most_queries": min(search.max_q_len, prefixes.MOST_QUERIES),
        "least_saved_grains": search.least_saved_keys // prefixes.GRAIN,
        "wide_lens": _is_wide(search.seq_lens),
        "wide_table": _is_wide(table),
        "wide_indptr": _is_wide(search.page_indptr),
        "wide_bounds": _is_wide(search.cu_seqlens_q),
    }
    kernel, pointers = spec.FIND_PREFIXES, Search._fields[: len(spec.FIND_PREFIXES.pointers)]
    return [
        SmallLaunch(kernel, (blocks, 1), pointers, kernel.pack_scalars(scalars | {"phase": phase}))
        for phase, blocks in enumerate((batch, min(batch, prefixes.MOST_REQUESTS), 1))
        if batch
    ]
