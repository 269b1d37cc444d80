"""A request's queries and keys, read from the live lengths, and its passes."""

from typing import NamedTuple

import triton
import triton.language as tl

from .args import Args, clamp, given, has, load_index, load_words
from .prefixes import count_groups, entry_of, group_of, line_requests, place


class Request(NamedTuple):
    """A whole request, or one pass of it: a run of its queries, and the keys that those see."""

    # Always of the whole request.
    index: tl.tensor
    first_token: tl.tensor
    q_len: tl.tensor
    position: tl.tensor  # of the first query's own key
    # The queries of the pass.
    first_query: tl.tensor
    query_stop: tl.tensor
    # The extent: keys `begin` to `end`, and `extra` entries of the second list.
    begin: tl.tensor
    end: tl.tensor
    extra: tl.tensor
    # The same in tiles.
    first_tile: tl.tensor
    main_tiles: tl.tensor
    extra_tiles: tl.tensor
    cost: tl.tensor
    # Where its pages or indices begin in their tensors.
    main_start: tl.tensor
    extra_start: tl.tensor


@triton.jit
def read_queries(args: Args, index: tl.tensor, live: tl.tensor) -> tl.tuple:
    """A request's first query token, and how many it has."""
    wide = has(args, "cu_seqlens_q_int64")
    first = clamp(load_index(args.cu_seqlens_q, wide, index, live), args.tokens)
    stop = clamp(load_index(args.cu_seqlens_q, wide, index + 1, live), args.tokens)
    ragged = given(args.cu_seqlens_q)
    q_len = tl.where(ragged, clamp(stop - first, args.max_q_len), args.max_q_len)
    return tl.where(ragged, first, index * args.max_q_len), q_len


@triton.jit
def _read_list(
    index: tl.tensor,
    live: tl.tensor,
    lengths: tl.tensor,
    lengths_wide: tl.tensor,
    indptr: tl.tensor,
    indptr_wide: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    most: tl.tensor,
) -> tl.tuple:
    """Where a row's index list begins, and its length."""
    width = width.to(tl.int32)
    first = clamp(load_index(indptr, indptr_wide, index, live), width)
    stop = clamp(load_index(indptr, indptr_wide, index + 1, live), width)
    length = tl.where(given(lengths), load_index(lengths, lengths_wide, index, live), width)
    length = tl.where(given(indptr), stop - first, length)
    return first + index * stride, clamp(length, most)


@triton.jit
def _seen_keys(
    args: Args, begin: tl.tensor, end: tl.tensor, position: tl.tensor, any_query: tl.tensor
) -> tl.tuple:
    """Narrows keys to the window of the first query, at `position`. No keys are (0, 0)."""
    begin = tl.maximum(begin, tl.where(args.window > 0, position + 1 - args.window, 0))
    seen = any_query & (begin < end)
    return tl.where(seen, begin, 0), tl.where(seen, end, 0)


@triton.jit
def _in_tiles(
    begin: tl.tensor, end: tl.tensor, extra_tiles: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """The first tile, main's count, and the cost: a team must write the zeros of no keys too."""
    first_tile = begin // cfg.tile
    main_tiles = (end + (cfg.tile - 1)) // cfg.tile - first_tile
    return first_tile, main_tiles, tl.maximum(main_tiles + extra_tiles, 1)


@triton.jit
def group_field(args: Args, index: tl.tensor, name: tl.constexpr, most: tl.tensor) -> tl.tensor:
    live = index < count_groups(args)
    return clamp(tl.load(group_of(args.prefixes, args.batch, index) + place(name), live, 0), most)


@triton.jit
def _read_group(args: Args, index: tl.tensor, cfg: tl.constexpr) -> Request:
    """Its queries see all its keys."""
    own = _read_whole(args, group_field(args, index, "Group.OWNER", args.batch - 1), cfg)
    first = group_field(args, index, "Group.PLACE", args.group_tokens)
    q_len = group_field(args, index, "Group.TOKENS", args.group_tokens - first)
    begin = group_field(args, index, "Group.BEGIN", args.max_keys)
    position = group_field(args, index, "Group.END", args.max_keys)
    begin, end = _seen_keys(args, begin, position, position, q_len > 0)
    first_tile, main_tiles, cost = _in_tiles(begin, end, own.extra_tiles, cfg)
    return Request(
        index, args.first_group_token + first, q_len, position, own.first_query, q_len, begin, end,
        own.extra, first_tile, main_tiles, own.extra_tiles, cost, own.main_start, own.extra_start,
    )  # fmt: skip


@triton.jit
def read_request(args: Args, index: tl.tensor, cfg: tl.constexpr) -> Request:
    """A whole request of the line. `index` is one or a vector of them."""
    if cfg.grouped:
        return _read_group(args, index, cfg)
    else:
        return _read_whole(args, index, cfg)


@triton.jit
def _read_whole(args: Args, index: tl.tensor, cfg: tl.constexpr) -> Request:
    live = index < args.batch
    zero = index * 0
    if cfg.sparse:
        first_token, q_len, begin = index, zero + 1, zero
        main_start, end = _read_list(
            index, live, args.main_lengths, has(args, "main_lengths_int64"),
            args.main_indptr, has(args, "main_indptr_int64"),
            args.main_stride, args.main_width, args.max_keys,
        )  # fmt: skip
        extra_start, extra = _read_list(
            index, live, args.extra_lengths, has(args, "extra_lengths_int64"),
            args.extra_indptr, has(args, "extra_indptr_int64"),
            args.extra_stride, args.extra_width, args.max_extra_keys,
        )  # fmt: skip
    else:
        length = load_index(args.seq_lens, has(args, "seq_lens_int64"), index, live)
        start, high = load_words(args.seq_starts, has(args, "seq_starts_int64"), index, live)
        pages = load_index(args.page_indptr, has(args, "page_indptr_int64"), index, live)
        first_token, q_len = read_queries(args, index, live)
        end = clamp(length, args.max_keys)
        beyond = (high > 0) | (has(args, "seq_starts_int64") & (start < 0))
        begin = tl.where(high < 0, 0, tl.where(beyond, end, start))
        private = entry_of(args.prefixes, index) + place("Entry.PRIVATE")
        begin += tl.load(private, live & (count_groups(args) > 0), 0)
        begin, end = _seen_keys(args, tl.maximum(begin, 0), end, end - q_len, q_len > 0)
        main_start = clamp(pages, args.table_width.to(tl.int32)) + index * args.table_stride
        extra_start, extra = zero, zero
    extra_tiles = (extra + (cfg.tile - 1)) // cfg.tile
    first_tile, main_tiles, cost = _in_tiles(begin, end, extra_tiles, cfg)
    return Request(
        index, first_token, q_len, end - q_len, zero, q_len, begin, end, extra,
        first_tile, main_tiles, extra_tiles, tl.where(live, cost, 0), main_start, extra_start,
    )  # fmt: skip


@triton.jit
def taken_queries(args: Args, whole: Request, cfg: tl.constexpr) -> tl.tuple:
    """The range of a request's queries that this launch takes."""
    first = tl.maximum(args.token_begin - whole.first_token, 0)
    stop = tl.minimum(args.token_end - whole.first_token, whole.q_len)
    routed = (whole.q_len >= args.least_q_len) & (whole.q_len <= args.most_q_len)
    return first, tl.where(routed & (whole.index < line_requests(args, cfg)), stop, 0)


@triton.jit
def count_passes(args: Args, whole: Request, cfg: tl.constexpr) -> tl.tensor:
    first, stop = taken_queries(args, whole, cfg)
    return tl.cdiv(tl.maximum(stop - first, 0), args.pass_tokens)


@triton.jit
def pass_of(args: Args, whole: Request, turn: tl.tensor, cfg: tl.constexpr) -> Request:
    """Pass `turn` of a request, which may hold no query. Without `pass_tokens` it holds all."""
    first, stop = taken_queries(args, whole, cfg)
    begin, end = whole.begin, whole.end
    if cfg.sparse:
        first = first * 0  # its one query is taken or not, so it needs no turn
        stop = ((whole.index >= args.token_begin) & (stop > 0)).to(tl.int32)
    else:
        first += turn * args.pass_tokens
        stop = tl.where(args.pass_tokens > 0, tl.minimum(first + args.pass_tokens, stop), stop)
        if not cfg.tree:
            end = tl.where(has(args, "causal"), whole.position + stop, end)
        if cfg.grouped:
            end = tl.minimum(end, whole.end)
        begin, end = _seen_keys(args, begin, end, whole.position + first, first < stop)
    first_tile, main_tiles, cost = _in_tiles(begin, end, whole.extra_tiles, cfg)
    return Request(
        whole.index, whole.first_token, whole.q_len, whole.position, first, stop,
        begin, end, whole.extra, first_tile, main_tiles, whole.extra_tiles,
        tl.where(first < stop, cost, 0), whole.main_start, whole.extra_start,
    )  # fmt: skip
