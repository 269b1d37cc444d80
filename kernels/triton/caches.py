"""Reads tile `step` of a split: `locate` its page ids or slots, then `fetch` its keys and values.

A step past the split's end reads nothing. A latent cache has no values apart from its keys.
"""

import triton
import triton.language as tl

from .args import Args, Rows, given, has, load_words
from .formats import load_keys, load_nvfp4, load_packed, load_v41, load_values
from .requests import Request
from .rows import draft_allows
from .schedule import Split


@triton.jit
def _divide(n: tl.tensor, magic: tl.tensor, shift: tl.tensor) -> tl.tensor:
    product = n.to(tl.uint32).to(tl.uint64) * magic.to(tl.uint64)
    return (product >> shift.to(tl.uint64)).to(tl.int32)


@triton.jit
def _entries(request: Request, split: Split, step: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """Whether the tile is main's, its positions or list entries, and where those end."""
    main = step < split.main_tiles
    tile, end = split.main_first + step, tl.where(main, request.end, 0)
    if cfg.sparse:
        tile = tl.where(main, tile, split.extra_first + step - split.main_tiles)
        end = tl.where(~main & (step < split.tiles), request.extra, end)
    return main, tile * cfg.tile + tl.arange(0, cfg.tile), end


@triton.jit
def locate(
    args: Args, request: Request, split: Split, step: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """The low and the high word of each slot or page id. A key that no row sees gets page -1."""
    main, entries, end = _entries(request, split, step, cfg)
    if cfg.sparse:
        wide = tl.where(main, has(args, "main_indices_int64"), has(args, "extra_indices_int64"))
        indices = tl.where(main, args.main_indices, args.extra_indices)
        start = tl.where(main, request.main_start, request.extra_start)
        return load_words(indices, wide, start + entries, entries < end)
    else:
        paged, wide = given(args.block_table), has(args, "block_table_int64")
        # A flat table may end before the pages that a bad length asks for.
        columns = args.table_width - tl.where(given(args.page_indptr), request.main_start, 0)
        end = tl.where(paged, tl.minimum(end, columns * args.page_size).to(tl.int32), end)
        count = tl.maximum(end - request.begin, 0)
        listed = (entries - request.begin).to(tl.uint32) < count.to(tl.uint32)
        words = tl.where(wide, 2, 1)
        table = args.block_table.to(tl.pointer_type(tl.int32)) + request.main_start * words
        entry = table + _divide(entries, args.page_magic, args.page_shift) * words
        page = tl.load(entry, listed & paged, tl.where(listed, request.index, -1))
        return page, tl.load(entry + 1, listed & wide, 0)


@triton.jit
def _nvfp4_values(
    args: Args,
    codes: tl.tensor,
    kv_head: tl.tensor,
    page: tl.tensor,
    within: tl.tensor,
    live: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tuple:
    scales = args.v_block_scales + kv_head * args.v_block_scales_head_stride
    scales += page * args.v_block_scales_page_stride + within * args.v_block_scales_token_stride
    slabs = load_nvfp4(codes, scales, live, cfg.value_dim, cfg)
    values = ()
    for slab in tl.static_range(len(slabs)):
        values += (tl.trans(slabs[slab]),)
    return values


@triton.jit
def _fetch_paged(
    args: Args,
    kv_head: tl.tensor,
    keys: tl.tensor,
    page: tl.tensor,
    inside: tl.tensor,
    live: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tuple:
    """A key that is only a key need only lie `inside` the cache, since its logit is replaced."""
    page = page.to(tl.uint32).to(tl.int64)
    within = keys - _divide(keys, args.page_magic, args.page_shift) * args.page_size
    within = within.to(tl.uint32).to(tl.int64)
    size: tl.constexpr = 1 if cfg.quantised else 2
    k = args.k + kv_head * args.k_head_stride * size
    k += page * (args.k_page_stride * size) + within * (args.k_token_stride * size)
    if cfg.nvfp4:
        scales = args.k_block_scales + kv_head * args.k_block_scales_head_stride
        scales += page * args.k_block_scales_page_stride + within * args.k_block_scales_token_stride
        key_slabs = load_nvfp4(k, scales, live, cfg.head_dim, cfg)
    else:
        key_slabs = load_keys(k, live if cfg.latent else inside, cfg)
    if cfg.latent:
        return key_slabs, ()
    else:
        v = args.v + kv_head * args.v_head_stride * size
        v += page * (args.v_page_stride * size) + within * (args.v_token_stride * size)
        if cfg.nvfp4:
            return key_slabs, _nvfp4_values(args, v, kv_head, page, within, live, cfg)
        else:
            return key_slabs, load_values(v, live, cfg)


@triton.jit
def _fetch_listed(
    args: Args, main: tl.tensor, slot: tl.tensor, live: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    page_size = tl.where(main, args.page_size, args.extra_page_size)
    magic = tl.where(main, args.page_magic, args.extra_page_magic)
    page = _divide(slot, magic, tl.where(main, args.page_shift, args.extra_page_shift))
    within = (slot - page * page_size).to(tl.uint32).to(tl.int64)
    size: tl.constexpr = 1 if cfg.quantised else 2
    page_stride = tl.where(main, args.k_page_stride, args.extra_page_stride) * size
    token_stride = tl.where(main, args.k_token_stride, args.extra_token_stride) * size
    start = tl.where(main, args.k, args.extra) + page.to(tl.uint32).to(tl.int64) * page_stride
    if cfg.packed:
        fnuz = tl.where(main, has(args, "main_fnuz"), has(args, "extra_fnuz"))
        if cfg.v41:
            fp4 = tl.where(main, has(args, "main_fp4"), has(args, "extra_fp4"))
            return load_v41(start + within * token_stride, live, fp4, fnuz, cfg)
        else:
            return load_packed(start, within, page_size, token_stride, live, fnuz, cfg)
    else:
        return load_keys(start + within * token_stride, live, cfg)


@triton.jit
def fetch(
    args: Args,
    request: Request,
    rows: Rows,
    split: Split,
    step: tl.tensor,
    located: tl.tuple,
    cfg: tl.constexpr,
) -> tl.tuple:
    """Keys, values, and which entries are keys inside the cache that some row may see."""
    main, entries, end = _entries(request, split, step, cfg)
    if cfg.sparse:
        slot, high = located
        slots = tl.where(main, args.pages * args.page_size, args.extra_pages * args.extra_page_size)
        live = (entries < end) & (high == 0) & (slot >= 0) & (slot < slots)
        return _fetch_listed(args, main, slot, live, cfg), (), live
    else:
        page, high = located
        inside = page.to(tl.uint32) < args.pages.to(tl.uint32)
        live = inside & (high == 0)
        if cfg.tree:
            first_key = (split.main_first + step) * cfg.tile
            if first_key + cfg.tile > request.position:
                allowed = draft_allows(args, request, rows, first_key, cfg)
                live &= tl.max(allowed.to(tl.int32), 1) != 0
        keys, values = _fetch_paged(args, rows.kv_head, entries, page, inside, live, cfg)
        return keys, values, live
