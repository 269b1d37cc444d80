"""The work schedule, on the device. `xsplit/_planning/schedule.py` defines it."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._spec import abi
from .args import Args, clamp
from .prefixes import line_requests
from .requests import Request, count_passes, pass_of, read_request, taken_queries

BALANCED = tl.constexpr(abi.Mode.BALANCED.value)
CHUNKED = tl.constexpr(abi.Mode.CHUNKED.value)
POSITIONAL = tl.constexpr(abi.Mode.POSITIONAL.value)
_STEPS = tl.constexpr(abi.MAX_STEPS)
_SCAN = tl.constexpr(256)  # requests read at once
_MOST_WIDTH = tl.constexpr(2**20)  # beyond any positional rule's last level, and exact in float32


class Share(NamedTuple):
    """A team's part of the line of all tiles: some passes, less the ends that others take.

    Without `pass_tokens`, each request is one pass.
    """

    first: tl.tensor  # request
    first_turn: tl.tensor  # and which of its passes
    visits: tl.tensor  # one to each pass, and to each request among them that has none
    before: tl.tensor  # tiles of the first pass that earlier teams have
    after: tl.tensor  # tiles of the last pass that later teams have
    first_team: tl.tensor  # where the first pass begins
    last_team: tl.tensor  # where the last pass ends


class Cut(NamedTuple):
    """A pass's split numbers, `first` to `stop`, of which a team has `mine` to `mine_stop`."""

    first: tl.tensor
    stop: tl.tensor
    mine: tl.tensor
    mine_stop: tl.tensor
    # In the pass's tiles: where chunk 0 or the team's one balanced split begins, and its length.
    origin: tl.tensor
    chunk: tl.tensor


class Split(NamedTuple):
    """`main_tiles` tiles from `main_first` on, then tiles of extra: `tiles` in all."""

    main_first: tl.tensor
    main_tiles: tl.tensor
    extra_first: tl.tensor
    tiles: tl.tensor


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
def _live_teams(args: Args, total: tl.tensor, passes: tl.tensor) -> tl.tensor:
    teams = total
    if args.mode == BALANCED:
        teams = passes * tl.maximum(total // (passes.to(tl.int64) * args.min_tiles), 1)
    return tl.minimum(teams, args.teams)


@triton.jit
def _team_at(place: tl.tensor, total: tl.tensor, teams: tl.tensor) -> tl.tensor:
    return (((place + 1) * teams - 1) // total).to(tl.int32)


@triton.jit
def _share_of_line(args: Args, team: tl.tensor, cfg: tl.constexpr) -> Share:
    total = team.to(tl.int64) * 0
    for base in range(0, args.batch, _SCAN):
        total += tl.sum(read_request(args, base + tl.arange(0, _SCAN), cfg).cost)
    # It is positive already. Triton's analysis first takes it for 0, and crashes dividing by that.
    total = tl.maximum(total, 1)
    teams = _live_teams(args, total, args.batch)
    begin, end = team * total // teams, (team + 1) * total // teams
    first, stop, low, high = _requests_between(args, begin, end, cfg)
    return Share(
        first, team * 0, tl.where(team < teams, stop - first, 0),
        (begin - low).to(tl.int32), (high - end).to(tl.int32),
        _team_at(low, total, teams), _team_at(high - 1, total, teams),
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
    return Share(zero, zero, (team < teams).to(tl.int32), begin, total - end, zero, teams - 1)


@triton.jit
def _tiles_of_passes(args: Args, whole: Request, turns: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    tiles = tl.zeros([_SCAN], tl.int64)
    for turn in range(turns):
        tiles += pass_of(args, whole, turn, cfg).cost
    return tiles


@triton.jit
def _passes_between(args: Args, begin: tl.tensor, end: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The first request and turn, the visits, and where the passes that touch a part lie."""
    first, first_turn, visits = args.batch * 0, args.batch * 0, args.batch * 0
    passed, low, high = begin * 0, begin * 0, begin * 0
    for base in range(0, line_requests(args, cfg), _SCAN):
        whole = read_request(args, base + tl.arange(0, _SCAN), cfg)
        turns = tl.max(count_passes(args, whole, cfg))
        tiles = _tiles_of_passes(args, whole, turns, cfg)
        place = passed + tl.cumsum(tiles, 0) - tiles
        behind = place + tiles <= begin
        own_visits = ((tiles == 0) & ~behind & (place < end)).to(tl.int32)
        own_turn, own_low, own_high = own_visits * 0, tiles * 0, tiles * 0
        for turn in range(turns):
            cost = pass_of(args, whole, turn, cfg).cost
            ended, begun = place + cost <= begin, place < end
            own_turn += (ended & ~behind).to(tl.int32)
            own_visits += ((cost > 0) & begun & ~ended).to(tl.int32)
            own_low += tl.where(ended, cost, 0)
            own_high += tl.where(begun, cost, 0)
            place += cost
        first += tl.sum(behind.to(tl.int32))
        first_turn, visits = first_turn + tl.sum(own_turn), visits + tl.sum(own_visits)
        passed, low, high = passed + tl.sum(tiles), low + tl.sum(own_low), high + tl.sum(own_high)
    return first, first_turn, visits, low, high


@triton.jit
def _share_of_passes(args: Args, team: tl.tensor, cfg: tl.constexpr) -> Share:
    total, passes = team.to(tl.int64) * 0, team * 0
    for base in range(0, line_requests(args, cfg), _SCAN):
        whole = read_request(args, base + tl.arange(0, _SCAN), cfg)
        counts = count_passes(args, whole, cfg)
        total += tl.sum(_tiles_of_passes(args, whole, tl.max(counts), cfg))
        passes += tl.sum(counts)
    # The line may be empty. A share that lies beyond its end has no visits.
    total = tl.maximum(total, 1)
    teams = _live_teams(args, total, tl.maximum(passes, 1))
    begin, end = team * total // teams, (team + 1) * total // teams
    first, first_turn, visits, low, high = _passes_between(args, begin, end, cfg)
    return Share(
        first, first_turn, visits, (begin - low).to(tl.int32), (high - end).to(tl.int32),
        _team_at(low, total, teams), _team_at(high - 1, total, teams),
    )  # fmt: skip


@triton.jit
def _deals_requests(args: Args) -> tl.tensor:
    """Where nothing is cut, teams take whole requests in turn and need no line."""
    return (args.split_limit == 1) & (args.pass_tokens == 0)


@triton.jit
def find_share(args: Args, team: tl.tensor, cfg: tl.constexpr) -> Share:
    zero = team * 0
    if cfg.grouped:
        share = _share_of_passes(args, team, cfg)
    elif _deals_requests(args):
        visits = zero + 1
        if args.batch != args.teams:
            visits = tl.cdiv(args.batch - team, args.teams)
        share = Share(team, zero, visits, zero, zero, team, team)
    elif args.pass_tokens > 0:
        share = _share_of_passes(args, team, cfg)
    elif args.batch == 1:
        share = _share_of_one(args, team, cfg)
    else:
        share = _share_of_line(args, team, cfg)
    return share


@triton.jit
def rest_of(
    args: Args, team: tl.tensor, share: Share, request: Request, cfg: tl.constexpr
) -> Share:
    """The share without its first visit, to `request`. It leaves little to keep in registers."""
    zero = team * 0
    # `_deals_requests`, with a term that is always 0, so that the stride takes no register.
    deals = args.split_limit + args.pass_tokens + tl.minimum(share.visits, 0) == 1
    index, turn = share.first + tl.where(deals, args.teams, 1), zero
    if not cfg.sparse:
        _, stop = taken_queries(args, request, cfg)
        stays = request.query_stop < stop
        index, turn = tl.where(stays, share.first, index), tl.where(stays, share.first_turn + 1, 0)
    return Share(index, turn, share.visits - 1, zero, share.after, team, share.last_team)


@triton.jit
def _chunk_start(args: Args, number: tl.tensor) -> tl.tensor:
    """`Positional.first_tile`."""
    level = number // args.level_chunks
    within = number - level * args.level_chunks
    return (((args.level_chunks + within) << level) - args.level_chunks) * args.min_tiles


@triton.jit
def _chunk_at(args: Args, tile: tl.tensor) -> tl.tensor:
    """`positional_chunk`."""
    widths = tile // args.min_tiles + args.level_chunks
    width = tl.minimum(widths // args.level_chunks, _MOST_WIDTH)
    level = (width.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return tl.minimum((level - 1) * args.level_chunks + (widths >> level), args.step_splits[0] - 1)


@triton.jit
def _chunks_begun(args: Args, request: Request, tiles: tl.tensor) -> tl.tensor:
    """One past the last positional chunk that begins within a pass's first `tiles`, at least 1."""
    # Main and extra advance abreast for as long as both last.
    abreast = tl.minimum(tl.minimum(request.main_tiles, request.extra_tiles), tiles >> 1)
    return _chunk_at(args, request.first_tile + tiles - abreast - 1) + 1


@triton.jit
def _chunk_of(args: Args, whole: Request, cfg: tl.constexpr) -> tl.tensor:
    """In tiles, under Mode.CHUNKED."""
    keys = whole.end - whole.first_tile * cfg.tile
    keys = tl.where(whole.extra > 0, whole.main_tiles * cfg.tile + whole.extra, keys)
    most = args.step_splits[_STEPS - 1]
    for step in tl.static_range(_STEPS - 2, -1, -1):
        most = tl.where(keys <= args.step_keys[step], args.step_splits[step], most)
    return tl.maximum(tl.cdiv(whole.cost, most), args.min_tiles)


@triton.jit
def cut_pass(
    args: Args, team: tl.tensor, share: Share, whole: Request, request: Request, cfg: tl.constexpr
) -> Cut:
    """Cuts the share's first pass. Fixed splits keep the whole request's borders and numbers."""
    is_last = share.visits == 1
    low, high = share.before, request.cost - tl.where(is_last, share.after, 0)
    first, stop, mine, mine_stop = team * 0, team * 0 + 1, team * 0, team * 0 + 1
    origin, chunk = low, high - low
    if ~_deals_requests(args):
        if args.mode == BALANCED:
            first, stop = share.first_team, tl.where(is_last, share.last_team, team) + 1
            mine, mine_stop = team, team + 1
        elif args.mode == CHUNKED:
            chunk = _chunk_of(args, whole, cfg)
            skipped = tl.maximum(request.first_tile - whole.first_tile, 0)
            origin = -skipped
            first, stop = skipped // chunk, tl.cdiv(skipped + request.cost, chunk)
            mine = tl.where(low > 0, tl.cdiv(skipped + low, chunk), first)
            mine_stop = tl.cdiv(skipped + high, chunk)
        else:
            first = _chunk_at(args, request.first_tile)
            stop = _chunks_begun(args, request, request.cost)
            mine = tl.where(low > 0, _chunks_begun(args, request, tl.maximum(low, 1)), first)
            mine_stop = _chunks_begun(args, request, high)
    return Cut(first, stop, mine, mine_stop, origin, chunk)


@triton.jit
def find_split(
    args: Args, request: Request, origin: tl.tensor, cut: Cut, number: tl.tensor, cfg: tl.constexpr
) -> Split:
    # A term that is always 0 has these found anew for each split, and not kept in registers.
    anew = tl.minimum(number, 0)
    all_main = tl.cdiv(request.end + anew, cfg.tile) - request.first_tile
    all_extra = tl.cdiv(request.extra + anew, cfg.tile) if cfg.sparse else request.extra_tiles
    low = origin + tl.where(args.mode == CHUNKED, number * cut.chunk, 0)
    high = low + cut.chunk
    # Extra follows main, except that positional chunks take the two abreast.
    main_shift, extra_shift = low * 0, all_main
    if args.mode == POSITIONAL:
        low = _chunk_start(args, number)
        high = tl.where(number == args.step_splits[0] - 1, 2**30, _chunk_start(args, number + 1))
        main_shift, extra_shift = request.first_tile, low * 0
    main_first = clamp(low - main_shift, all_main)
    main_tiles = clamp(high - main_shift, all_main) - main_first
    extra_first = clamp(low - extra_shift, all_extra)
    extra_tiles = clamp(high - extra_shift, all_extra) - extra_first
    return Split(request.first_tile + main_first, main_tiles, extra_first, main_tiles + extra_tiles)
