"""The work schedule, on the device. `xsplit/_schedule.py` defines it."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._spec import abi
from .args import Args, clamp, given, has, load_index, load_words

BALANCED = tl.constexpr(abi.Mode.BALANCED.value)
CHUNKED = tl.constexpr(abi.Mode.CHUNKED.value)
POSITIONAL = tl.constexpr(abi.Mode.POSITIONAL.value)
_STEPS = tl.constexpr(abi.MAX_STEPS)
_SCAN = tl.constexpr(256)  # requests read at once
_CHUNKS = tl.constexpr(256)  # the most that a positional rule has


class Request(NamedTuple):
    index: tl.tensor
    first_token: tl.tensor
    q_len: tl.tensor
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


class Share(NamedTuple):
    """A team's part of the line of all tiles: some requests, less the ends that others take."""

    first: tl.tensor
    stop: tl.tensor
    before: tl.tensor  # tiles of the first request that earlier teams have
    after: tl.tensor  # tiles of the last request that later teams have
    first_team: tl.tensor  # where the first request begins
    last_team: tl.tensor  # where the last request ends


class Cut(NamedTuple):
    """A request's split numbers, `first` to `stop`, of which a team has `mine` to `mine_stop`."""

    first: tl.tensor
    stop: tl.tensor
    mine: tl.tensor
    mine_stop: tl.tensor
    chunk: tl.tensor  # tiles, under Mode.CHUNKED


class Split(NamedTuple):
    """`main_tiles` tiles from `main_first` on, then tiles of extra: `tiles` in all."""

    main_first: tl.tensor
    main_tiles: tl.tensor
    extra_first: tl.tensor
    tiles: tl.tensor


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
def read_request(args: Args, index: tl.tensor, cfg: tl.constexpr) -> Request:
    """`index` is one request or a vector of them."""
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
        begin = tl.maximum(begin, tl.where(args.window > 0, end - q_len + 1 - args.window, 0))
        begin = tl.maximum(begin, 0)
        seen = (q_len > 0) & (begin < end)
        begin, end = tl.where(seen, begin, 0), tl.where(seen, end, 0)
        main_start = clamp(pages, args.table_width.to(tl.int32)) + index * args.table_stride
        extra_start, extra = zero, zero
    first_tile = begin // cfg.tile
    main_tiles = (end + (cfg.tile - 1)) // cfg.tile - first_tile
    extra_tiles = (extra + (cfg.tile - 1)) // cfg.tile
    cost = tl.where(live, tl.maximum(main_tiles + extra_tiles, 1), 0)
    return Request(
        index, first_token, q_len, begin, end, extra,
        first_tile, main_tiles, extra_tiles, cost, main_start, extra_start,
    )  # fmt: skip


@triton.jit
def _requests_between(args: Args, begin: tl.tensor, end: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The range of requests that touch a part of the line, and where that range lies on it."""
    first, stop, low, high = args.batch * 0, args.batch * 0, begin * 0, begin * 0
    for base in range(0, args.batch, _SCAN):
        costs = read_request(args, base + tl.arange(0, _SCAN), cfg).cost
        ends = high + tl.cumsum(costs, 0)
        # Requests count in the high word, and their tiles in the low one.
        counts = tl.where(costs > 0, costs.to(tl.int64) + 2**32, 0)
        ended = tl.sum(tl.where(ends <= begin, counts, 0))
        begun = tl.sum(tl.where(ends - costs < end, counts, 0))
        first, low = first + (ended >> 32).to(tl.int32), low + ended.to(tl.int32)
        stop, high = stop + (begun >> 32).to(tl.int32), high + begun.to(tl.int32)
    return first, stop, low, high


@triton.jit
def _share_of_line(args: Args, team: tl.tensor, cfg: tl.constexpr) -> Share:
    total = team.to(tl.int64) * 0
    for base in range(0, args.batch, _SCAN):
        total += tl.sum(read_request(args, base + tl.arange(0, _SCAN), cfg).cost)
    # It is positive already. Triton's analysis first takes it for 0, and crashes dividing by that.
    total = tl.maximum(total, 1)
    teams = total
    if args.mode == BALANCED:
        teams = args.batch * tl.maximum(total // (args.batch.to(tl.int64) * args.min_tiles), 1)
    teams = tl.minimum(teams, args.teams)
    begin, end = team * total // teams, (team + 1) * total // teams
    first, stop, low, high = _requests_between(args, begin, end, cfg)
    return Share(
        first, tl.where(team < teams, stop, 0),
        (begin - low).to(tl.int32), (high - end).to(tl.int32),
        (((low + 1) * teams - 1) // total).to(tl.int32),
        ((high * teams - 1) // total).to(tl.int32),
    )  # fmt: skip


@triton.jit
def _share_of_one(args: Args, team: tl.tensor, cfg: tl.constexpr) -> Share:
    """The same for a batch of one, which needs no scan and no 64-bit division."""
    zero = team * 0
    total = read_request(args, zero, cfg).cost
    least = tl.where(args.mode == BALANCED, args.min_tiles, 1)
    teams = tl.minimum(tl.maximum(total // least, 1), args.teams)
    each, rest = total // teams, total % teams
    begin, end = team * each + team * rest // teams, (team + 1) * each + (team + 1) * rest // teams
    return Share(zero, (team < teams).to(tl.int32), begin, total - end, zero, teams - 1)


@triton.jit
def find_share(args: Args, team: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The share, and the step from one of its requests to the next."""
    # Where nothing splits, teams take whole requests in turn and need no line.
    share = Share(team, args.batch, team * 0, team * 0, team, team)
    if args.split_limit > 1:
        if args.batch == 1:
            share = _share_of_one(args, team, cfg)
        else:
            share = _share_of_line(args, team, cfg)
    return share, tl.where(args.split_limit > 1, 1, args.teams)


@triton.jit
def _chunk_start(args: Args, number: tl.tensor) -> tl.tensor:
    """`Positional.first_tile`."""
    level = number // args.level_chunks
    within = number - level * args.level_chunks
    return (((args.level_chunks + within) << level) - args.level_chunks) * args.min_tiles


@triton.jit
def _share_within(share: Share, request: Request) -> tl.tuple:
    """The share's ends, counted in the request's tiles."""
    low = tl.where(request.index == share.first, share.before, 0)
    return low, request.cost - tl.where(request.index == share.stop - 1, share.after, 0)


@triton.jit
def cut_request(
    args: Args, team: tl.tensor, share: Share, request: Request, cfg: tl.constexpr
) -> Cut:
    low, high = _share_within(share, request)
    first, stop, mine, mine_stop, chunk = team * 0, team * 0 + 1, team * 0, team * 0 + 1, high
    if args.split_limit > 1:
        if args.mode == BALANCED:
            first = tl.where(request.index == share.first, share.first_team, team)
            stop = tl.where(request.index == share.stop - 1, share.last_team, team) + 1
            mine, mine_stop = team, team + 1
        elif args.mode == CHUNKED:
            keys = request.end - request.first_tile * cfg.tile
            keys = tl.where(request.extra > 0, request.main_tiles * cfg.tile + request.extra, keys)
            most = args.step_splits[_STEPS - 1]
            for step in tl.static_range(_STEPS - 2, -1, -1):
                most = tl.where(keys <= args.step_keys[step], args.step_splits[step], most)
            chunk = tl.maximum((request.cost + most - 1) // most, args.min_tiles)
            stop = (request.cost + chunk - 1) // chunk
            mine, mine_stop = (low + chunk - 1) // chunk, (high + chunk - 1) // chunk
        else:
            numbers = tl.arange(0, _CHUNKS)
            starts = _chunk_start(args, tl.minimum(numbers, args.step_splits[0] - 1))
            end = tl.maximum(request.first_tile + request.main_tiles, request.extra_tiles)
            exists = (numbers < args.step_splits[0]) & (starts < tl.maximum(end, 1))
            place = clamp(starts - request.first_tile, request.main_tiles)
            place += tl.minimum(starts, request.extra_tiles)
            # Four counts in one reduction, 16 bits each.
            counts = 1 + ((starts <= request.first_tile).to(tl.int64) << 16)
            counts += ((place < low).to(tl.int64) << 32) + ((place < high).to(tl.int64) << 48)
            sums = tl.sum(tl.where(exists, counts, 0))
            stop = sums.to(tl.int32) & 0xFFFF
            first = (sums.to(tl.int32) >> 16) - 1
            mine = tl.maximum((sums >> 32).to(tl.int32) & 0xFFFF, first)
            mine_stop = (sums >> 48).to(tl.int32)
    return Cut(first, stop, mine, mine_stop, chunk)


@triton.jit
def find_split(args: Args, share: Share, request: Request, cut: Cut, number: tl.tensor) -> Split:
    low, high = _share_within(share, request)
    if args.mode == CHUNKED:
        low, high = number * cut.chunk, (number + 1) * cut.chunk
    # Extra follows main, except that positional chunks take the two abreast.
    main_shift, extra_shift = low * 0, request.main_tiles
    if args.mode == POSITIONAL:
        low = _chunk_start(args, number)
        high = tl.where(number == cut.stop - 1, 2**30, _chunk_start(args, number + 1))
        main_shift, extra_shift = request.first_tile, low * 0
    main_first = clamp(low - main_shift, request.main_tiles)
    main_tiles = clamp(high - main_shift, request.main_tiles) - main_first
    extra_first = clamp(low - extra_shift, request.extra_tiles)
    extra_tiles = clamp(high - extra_shift, request.extra_tiles) - extra_first
    return Split(request.first_tile + main_first, main_tiles, extra_first, main_tiles + extra_tiles)
