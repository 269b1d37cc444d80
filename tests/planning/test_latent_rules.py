"""The kernels, teams and chunks that the latent operators get on Hopper."""

from itertools import product

import pytest
import torch

import xsplit
from xsplit._planning.choices import Options
from xsplit._planning.explain import explain
from xsplit._planning.folding import finisher_grid
from xsplit._planning.kernels import (
    native_variants,
    resident_teams,
    row_tiles,
    split_kernels,
    target_of,
)
from xsplit._planning.latent_grid import Timer, fastest
from xsplit._planning.layout import Route
from xsplit._planning.plan import layout_for, make_plan
from xsplit._planning.rules import Balanced
from xsplit._planning.schedule import Extent, Queries
from xsplit._planning.stored import Choices
from xsplit._problem.problem import Problem
from xsplit._spec.targets import NAMED_DEVICES

H100 = NAMED_DEVICES["H100"]
TUNED, PIN = Options("tuned", None, None), Options("pin", None, None)


def mla(heads):
    return xsplit.MlaShape(heads, torch.bfloat16)


def laid_out(shape, policy, batch, keys, q_len=1):
    choices = Choices(shape, H100, "cuda", policy, None, batch * q_len, keys)
    plan = make_plan(choices, split_kernels("cuda", H100, shape))
    known = isinstance(shape, xsplit.SparseShape)
    problem = Problem(
        shape, torch.device("cpu"), batch, batch * q_len, q_len, keys, lengths_known=known
    )
    return plan, problem, layout_for(plan, problem)


def route(*arguments, **options):
    return laid_out(*arguments, **options)[2].tallest


def busiest_teams_keys(shape, policy, keys):
    _, problem, layout = laid_out(shape, policy, 1, keys)
    (only,) = layout.passes(problem, [Queries(range(1), Extent(0, keys))])
    assert not only.spread
    tiles = [0] * only.route.teams
    for split in only.splits:
        tiles[split.team] += len(split.tiles)
    return max(tiles) * only.route.kernel.tile


@pytest.mark.parametrize("policy", ["tuned", "pin"])
@pytest.mark.parametrize(("heads", "q_len"), [(17, 1), (32, 1), (16, 2), (8, 3), (16, 4)])
def test_more_than_16_rows_read_many_keys_once(policy, heads, q_len):
    assert route(mla(heads), policy, 20, 8192, q_len).row_tiles == 1


@pytest.mark.parametrize("shape", [mla(64), xsplit.SparseShape(128, "v32")])
def test_few_keys_go_to_short_kernels_and_many_to_the_tall_one(shape):
    few, many = (route(shape, "tuned", batch, 1024) for batch in (1, 100))
    assert few.kernel.rows <= 16 and few.splits > 1
    assert many.kernel.rows == 64


@pytest.mark.parametrize("batch", [80, 132, 528, 1056])
def test_only_a_narrow_table_stops_the_splitting(batch):
    assert route(mla(64), "tuned", batch, 256).splits == 1
    assert route(mla(64), "tuned", batch, 2**17).splits > 1


@pytest.mark.parametrize("policy", ["pin", "per_token"])
@pytest.mark.parametrize(("heads", "keys"), list(product((16, 64, 128), (10**6, 2**20))))
def test_a_lone_long_request_keeps_most_teams_busy(policy, heads, keys):
    fixed, balanced = (busiest_teams_keys(mla(heads), p, keys) for p in (policy, "tuned"))
    assert fixed <= 1.9 * balanced


@pytest.mark.parametrize("batch", [40, 54, 58])
def test_only_equal_requests_leave_teams_idle_to_be_cut_alike(batch):
    equal = explain(H100, mla(64), TUNED, [3000] * batch)
    mixed = explain(H100, mla(64), TUNED, [3000] + [2000] * (batch - 1))
    assert len(equal.tiles_by_team) % batch == 0
    assert len(mixed.tiles_by_team) == H100.sm_count


def test_a_long_request_among_many_of_one_tile_is_cut_finely():
    found = explain(H100, mla(64), TUNED, [700] + [40] * 45)
    assert max(found.tiles_by_team.values()) * found.route.kernel.tile <= 192


@pytest.mark.parametrize(("heads", "keys"), [(16, 512), (64, 1024), (128, 2048)])
def test_lists_of_fewer_heads_have_shorter_chunks(heads, keys):
    found = explain(H100, xsplit.SparseShape(heads, "v32"), PIN, [2048] * 100)
    tile = found.route.kernel.tile
    assert {len(split.tiles) * tile for splits in found.splits for split in splits} == {keys}


def test_many_short_requests_are_not_spread():
    assert not explain(H100, mla(64), PIN, [40] * 190, max_keys=512).spread_tiles
    assert explain(H100, mla(64), PIN, [512] * 4, max_keys=512).spread_tiles


def test_among_short_requests_only_the_long_one_is_spread():
    found = explain(H100, mla(128), PIN, [100] * 20 + [2500] + [180] * 5)
    assert [each.request for each in found.passes if each.spread] == [20]
    assert found.spread_tiles == 40
    assert sum(found.tiles_by_team.values()) == 20 * 2 + 40 + 5 * 3
    # The results lie at the tiles' places on the line, which has gaps.
    kernel, scratch = found.route.kernel, found.launch.scratch
    line = 95 + 26 * kernel.gap
    assert scratch.size - scratch.tile_result_offset >= line * 2 * kernel.spread_bytes


@pytest.mark.parametrize(("heads", "q_len"), [(24, 1), (32, 1), (16, 2)])
def test_up_to_32_rows_are_not_padded_to_64(heads, q_len):
    assert route(mla(heads), "tuned", 16, 8192, q_len).kernel.rows == 32


@pytest.mark.parametrize("batch", [6, 12, 48, 60])
def test_a_finisher_fills_the_gpu_whatever_the_batch(batch):
    _, problem, layout = laid_out(mla(128), "pin", batch, 4096, q_len=2)
    variants = native_variants(target_of(H100))
    folding = variants[layout.tallest.kernel.name].folding
    finisher = variants[folding.finisher]
    across, down = finisher_grid(problem, layout.tallest, folding, finisher, H100.sm_count)
    assert across * down >= 0.7 * H100.sm_count


def test_many_latent_rows_take_their_own_merge():
    few, many = (explain(H100, mla(64), TUNED, [2000] * batch).launch for batch in (4, 40))
    assert [launch.steps[-1].kernel for launch in (few, many)] == ["merge_small_w2", "latent_merge"]


@pytest.mark.parametrize("policy", ["tuned", "pin", "per_token"])
@pytest.mark.parametrize("heads", [8, 20, 128])
def test_every_choice_fits_the_plans_scratch(policy, heads):
    for batch, keys, q_len in product((1, 5, 70, 400), (100, 3000, 2**17), (1, 4)):
        plan, _, layout = laid_out(mla(heads), policy, batch, keys, q_len)
        assert layout.scratch.size <= plan.scratch_bytes


@pytest.mark.parametrize("heads", [16, 128])
def test_no_kernel_is_skipped_that_would_be_faster(heads):
    shape = mla(heads)
    timers = [
        Timer(
            shape, Route(k, Balanced(1), range(2), row_tiles(k, shape), resident_teams(k, shape), 0)
        )
        for k in split_kernels("cuda", H100, shape)
        if not k.folds
    ]
    for batch, keys, known in product((1, 7, 64, 500), (64, 1000, 100_000), (False, True)):
        problem = Problem(shape, torch.device("cpu"), batch, batch, 1, keys, lengths_known=known)
        for order in (timers, timers[::-1]):
            best = min(order, key=lambda timer: timer.fastest(problem)[0])
            assert fastest(order, problem) == fastest([best], problem)


@pytest.mark.parametrize(("batch", "keys"), [(70, 84), (79, 65), (60, 125)])
def test_many_short_requests_are_not_cut(batch, keys):
    for table in (512, 2**17):
        found = explain(H100, mla(16), TUNED, [keys] * batch, max_keys=table)
        assert {len(splits) for splits in found.splits} == {1}


def test_short_kernels_need_not_split_within_a_table_of_512_keys():
    assert route(mla(16), "tuned", 120, 512).splits == 1 < route(mla(16), "tuned", 120, 2048).splits


def test_a_request_of_one_tile_is_not_spread():
    assert not explain(H100, mla(8), PIN, [40] * 160, max_keys=512).spread_tiles
    assert not explain(H100, xsplit.SparseShape(8, "v4"), PIN, [40] * 4).route.spread_limit


@pytest.mark.parametrize(
    ("heads", "batch", "keys"), [(16, 32, 8000), (64, 30, 3900), (128, 21, 5900)]
)
def test_equal_requests_with_a_team_for_each_chunk_give_no_team_two(heads, batch, keys):
    found = explain(H100, mla(heads), PIN, [keys] * batch)
    teams = [split.team for splits in found.splits for split in splits]
    assert not found.spread_tiles and len(set(teams)) == len(teams) > batch


@pytest.mark.parametrize("heads", [8, 16])
def test_fp8_latents_are_spread_only_while_their_chunks_leave_most_sms_idle(heads):
    shape = xsplit.MlaShape(heads, torch.bfloat16, torch.float8_e4m3fn)
    few, many = (explain(H100, shape, PIN, [8000] * batch) for batch in (7, 30))
    assert few.spread_tiles and not many.spread_tiles
    assert len(many.tiles_by_team) > 1.5 * H100.sm_count
