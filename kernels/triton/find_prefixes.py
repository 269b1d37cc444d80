"""Finds shared prefixes in three launches. `xsplit/_eager/prefixes.py` makes the same choices.

First each request picks the nodes of the prefix tree that it will read with others. Then it finds
its place among those that picked the same. Last, one block numbers the groups and lists members.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._spec import prefixes as spec
from .args import clamp, given, load_index, load_words
from .device import wait_for_inputs
from .prefixes import entry_of, group_of, part_of, place

_LANES = tl.constexpr(spec.MOST_REQUESTS)
_GRAIN, _LEVELS = tl.constexpr(spec.GRAIN), tl.constexpr(spec.LEVELS)
_LEAST_PART, _LEAST_SAVED = tl.constexpr(spec.LEAST_PART), tl.constexpr(spec.LEAST_SAVED)
_LEAST_SAVED_SHARE = tl.constexpr(spec.LEAST_SAVED_SHARE)
_MIXERS, _MOST_WORK = tl.constexpr(spec.MIXERS), tl.constexpr(spec.MOST_WORK)
_NONE = tl.constexpr(2**30)


class _Request(NamedTuple):
    length: tl.tensor
    first_token: tl.tensor
    token_stop: tl.tensor
    origin: tl.tensor  # of its pages in the table
    pages: tl.tensor
    grains: tl.tensor  # that it may share: whole ones, before its new tokens


@triton.jit
def _read(args: tl.tuple, index: tl.tensor) -> _Request:
    live, ragged = index < args.batch, given(args.cu_seqlens_q)
    length = clamp(load_index(args.seq_lens, args.wide_lens != 0, index, live), args.max_keys)
    first = load_index(args.cu_seqlens_q, args.wide_bounds != 0, index, live)
    stop = load_index(args.cu_seqlens_q, args.wide_bounds != 0, index + 1, live)
    first = tl.where(ragged, first, index * args.max_q_len)
    stop = tl.where(ragged, stop, first + args.max_q_len)
    start = clamp(
        load_index(args.page_indptr, args.wide_indptr != 0, index, live), args.table_width
    )
    listed = tl.minimum((args.table_width - start).to(tl.int64) * args.page_size, length).to(
        tl.int32
    )
    may_share = (stop - first > 0) & (stop - first <= args.most_queries)
    old_keys = tl.where(may_share, clamp(length - (stop - first), listed), 0)
    pages = tl.where(listed > 0, (listed - 1) // args.page_size + 1, 0)
    return _Request(
        length, first, stop, start + index * args.table_stride, pages, old_keys // _GRAIN
    )


@triton.jit
def _checksum(args: tl.tuple, own: _Request) -> tl.tensor:
    terms = tl.zeros([_LANES], tl.int32)
    for base in range(0, own.pages, _LANES):
        column = base + tl.arange(0, _LANES)
        page = load_index(args.table, args.wide_table != 0, own.origin + column, column < own.pages)
        terms += page * (2 * column + 1)
    of_queries = own.first_token * _MIXERS[2] + own.token_stop * _MIXERS[3]
    return tl.sum(terms) * _MIXERS[0] + own.length * _MIXERS[1] + of_queries


@triton.jit
def _agree(
    args: tl.tuple, own: _Request, others: _Request, end: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Whether the last keys before `end` grains lie in the same page."""
    column, wide = (end * _GRAIN - 1) // args.page_size, args.wide_table != 0
    page = load_index(args.table, wide, own.origin + column, live)
    return page == load_index(args.table, wide, others.origin + column, live)


@triton.jit
def _common_grains(
    args: tl.tuple, request: tl.tensor, own: _Request, others: _Request
) -> tl.tensor:
    """With every other request, on the guess that equal pages have equal pages before them."""
    pairs = (tl.arange(0, _LANES) != request) & (request < _LANES)
    high = tl.where(pairs, tl.minimum(own.grains, others.grains), 0)
    low = high * 0
    high = tl.where(_agree(args, own, others, low + 1, high > 0), high, 0)
    reach = tl.max(high)
    while reach > 0:
        middle, searching = (low + high + 1) >> 1, low < high
        same = _agree(args, own, others, middle, searching)
        low, high = tl.where(searching & same, middle, low), tl.where(same, high, middle - 1)
        reach >>= 1
    return low


@triton.jit
def _best_end(common: tl.tensor, deepest: tl.tensor, begin: tl.tensor) -> tl.tensor:
    """Of the node below `begin` that saves the most, or 0."""
    best, end, depth = begin * 0 + (_LEAST_SAVED - 1), begin * 0, begin + (_LEAST_PART - 1)
    promising = deepest > depth
    while promising:
        others = tl.sum((common > depth).to(tl.int32))
        depth = tl.min(tl.where(common > depth, common, deepest))
        saved = others * (depth - begin)
        best, end = tl.maximum(best, saved), tl.where(saved > best, depth, end)
        promising = (depth < deepest) & (others * (deepest - begin) > best)
    return end


@triton.jit
def _proven_end(
    args: tl.tuple, own: tl.tensor, other: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Compares every page of two rows, from their origins, between two grains."""
    stop, wide = (end * _GRAIN - 1) // args.page_size + 1, args.wide_table != 0
    differing = tl.zeros([_LANES], tl.int32) + stop
    for base in range(begin * _GRAIN // args.page_size, stop, _LANES):
        column = base + tl.arange(0, _LANES)
        low, high = load_words(args.table, wide, own + column, column < stop)
        other_low, other_high = load_words(args.table, wide, other + column, column < stop)
        same = (low == other_low) & (high == other_high)
        differing = tl.where(same, differing, tl.minimum(differing, column))
    first = tl.min(differing)
    return tl.where(first < stop, first * args.page_size // _GRAIN, end)


@triton.jit
def _choose(args: tl.tuple, request: tl.tensor) -> None:
    lanes = tl.arange(0, _LANES)
    own, others = _read(args, request), _read(args, lanes)
    tl.store(entry_of(args.words, request) + place("Entry.CHECKSUM"), _checksum(args, own))
    common = _common_grains(args, request, own, others)
    deepest, begin = tl.max(common), request * 0
    for level in range(_LEVELS):
        end, owner = _best_end(common, deepest, begin), request
        if end > 0:
            owner = tl.minimum(tl.min(tl.where(common >= end, lanes, _NONE)), request)
            end = _proven_end(args, own.origin, _read(args, owner).origin, begin, end)
        used = end > begin
        part = part_of(args.words, request, level)
        tl.store(part + place("Part.OWNER"), tl.where(used, owner, 0))
        tl.store(part + place("Part.END"), tl.where(used, end * _GRAIN, 0))
        begin, deepest = tl.maximum(begin, end), tl.where(used, deepest, 0)
    tl.store(entry_of(args.words, request) + place("Entry.PRIVATE"), begin * _GRAIN)


@triton.jit
def _join(args: tl.tuple, request: tl.tensor) -> None:
    lanes = tl.arange(0, _LANES)
    live, others = lanes < args.batch, _read(args, lanes)
    same_begin = live
    for level in tl.static_range(_LEVELS):
        own, all_parts = part_of(args.words, request, level), part_of(args.words, lanes, level)
        end, owner = tl.load(own + place("Part.END")), tl.load(own + place("Part.OWNER"))
        same_end = tl.load(all_parts + place("Part.END"), live, 0) == end
        same = same_begin & same_end & (tl.load(all_parts + place("Part.OWNER"), live, -1) == owner)
        if end > 0:
            tokens = tl.where(same, others.token_stop - others.first_token, 0)
            tl.store(own + place("Part.HEAD"), tl.min(tl.where(same, lanes, _NONE)))
            tl.store(own + place("Part.OFFSET"), tl.sum(tl.where(lanes < request, tokens, 0)))
            tl.store(own + place("Part.TOKENS"), tl.sum(tokens))
        same_begin = same_end


@triton.jit
def _work(grains: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.sum(grains), _MOST_WORK).to(tl.int32)


@triton.jit
def _list_groups(args: tl.tuple) -> None:
    lanes = tl.arange(0, _LANES)
    requests, zero = _read(args, lanes), args.batch * 0
    members = group_of(args.words, args.batch, args.batch)
    groups, places, saved, begin = zero, zero, lanes * 0, lanes * 0
    shared, attended = lanes * 0, lanes.to(tl.int64) * 0
    for level in range(_LEVELS):
        part = part_of(args.words, lanes, level)
        end = tl.load(part + place("Part.END"), lanes < args.batch, 0)
        if tl.max(end) > 0:
            head = tl.load(part + place("Part.HEAD"), end > 0, -1)
            tokens = tl.load(part + place("Part.TOKENS"), head == lanes, 0)
            heads = (head == lanes).to(tl.int32)
            number, first = groups + tl.cumsum(heads, 0) - 1, places + tl.cumsum(tokens, 0) - tokens
            group, fits = (
                group_of(args.words, args.batch, number),
                (head == lanes) & (number < args.batch),
            )
            tl.store(group + place("Group.OWNER"), tl.load(part + place("Part.OWNER"), fits), fits)
            tl.store(group + place("Group.BEGIN"), begin, fits)
            tl.store(group + place("Group.END"), end, fits)
            tl.store(group + place("Group.PLACE"), first, fits)
            tl.store(group + place("Group.TOKENS"), tokens, fits)
            tl.store(group + place("Group.PART"), lanes * 0 + 1 + level, fits)
            tl.store(part + place("Part.PLACE"), first, head == lanes)
            tl.debug_barrier()
            own = tl.load(part_of(args.words, head, level) + place("Part.PLACE"), end > 0, 0)
            own += tl.load(part + place("Part.OFFSET"), end > 0, 0)
            for query in range(args.most_queries):
                token = requests.first_token + query
                tl.store(members + own + query, token, (end > 0) & (token < requests.token_stop))
            groups, places = groups + tl.sum(heads), places + tl.sum(tokens)
            grains = tl.where(end > 0, (end - begin) // _GRAIN, 0)
            saved += tl.where(head != lanes, grains, 0)
            shared += tl.where(head == lanes, grains, 0)
            attended += grains.to(tl.int64) * tokens
        begin = end
    total = tl.sum(requests.length // _GRAIN)
    least = tl.maximum(args.least_saved_grains, total // _LEAST_SAVED_SHARE)
    pays = (tl.sum(saved) > least) & (groups <= args.batch)
    header = args.words.to(tl.pointer_type(tl.int32))
    tl.store(header + place("Header.GROUPS"), tl.where(pays, groups, 0))
    tl.store(header + place("Header.SHARED"), _work(shared))
    tl.store(header + place("Header.ATTENDED"), _work(attended))
    tl.store(header + place("Header.PRIVATE"), _work(requests.length // _GRAIN - shared - saved))


@triton.jit
def xsplit_find_prefixes(args: tl.tuple, cfg: tl.constexpr) -> None:
    wait_for_inputs(cfg)
    if args.phase == 0:
        _choose(args, tl.program_id(0))
    elif args.phase == 1:
        _join(args, tl.program_id(0))
    else:
        _list_groups(args)
