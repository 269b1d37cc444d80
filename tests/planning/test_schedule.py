"""Split rules, and the schedule and scratch that follow from them on real GPUs."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xsplit
from xsplit import SplitConfig, StepTable
from xsplit._gate import Dense, Mla, Sparse, Subject
from xsplit._planning.choices import Options
from xsplit._planning.explain import explain
from xsplit._planning.kernels import split_kernels, target_of
from xsplit._planning.plan import layout_for, make_plan
from xsplit._planning.policies import POLICIES
from xsplit._planning.rules import Balanced, Positional, parse_schedule
from xsplit._planning.schedule import Extent, Line, Queries, dense_extent, split_batch
from xsplit._planning.stored import Choices
from xsplit._problem.problem import Problem
from xsplit._spec.targets import NAMED_DEVICES, TARGETS

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
H100 = NAMED_DEVICES["H100"]
LLAMA = xsplit.GqaShape(32, 8, 128, torch.bfloat16)
INKLING = xsplit.GqaShape(4, 1, 128, torch.bfloat16)
SHAPES = [LLAMA, INKLING, xsplit.MlaShape(128, torch.float16), xsplit.SparseShape(16, "v4")]
TABLE = StepTable({512: 32, 6144: 64}, beyond=256)
RULES = [Balanced(64), Balanced(200), SplitConfig(100, 7), TABLE, Positional(128, 2, 16)]
TUNED, PIN = Options("tuned", None, None), Options("pin", None, None)
MLA_16, MLA_128 = (xsplit.MlaShape(heads, torch.bfloat16) for heads in (16, 128))


def planned(shape, policy, rows, keys, facts=H100):
    backend = target_of(facts).backend
    choices = Choices(shape, facts, backend, policy, None, rows, keys)
    return make_plan(choices, split_kernels(backend, facts, shape))


def problem_of(shape, batch, tokens, q_len, keys, ragged):
    return Problem(
        shape, torch.device("cpu"), batch, tokens, q_len, keys, ragged=ragged, causal=True
    )


def test_split_config_formula_and_label():
    config = SplitConfig(64, 256)
    assert [config.chunk(n) for n in (0, 16384, 16385, 131072)] == [64, 64, 65, 512]
    assert config.chunk(16385, tile=64) == 128
    assert config.label == "split_kv_64x256"
    assert SplitConfig.parse(" Split_KV_64x256 ") == config


def test_step_table_borders():
    assert [TABLE.count(n) for n in (0, 512, 513, 6144, 6145)] == [32, 32, 64, 64, 256]
    assert StepTable([(512, 32), (6144, 64)], 256) == TABLE


@pytest.mark.parametrize("rule", [*RULES, StepTable({}, 3)], ids=lambda rule: rule.label)
def test_labels_parse_back(rule):
    assert parse_schedule(rule.label) == rule


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda a=a: SplitConfig(*a)
            for a in [(0, 4), (64, 0), (-1, 4), (True, 4), (6.0, 4), (1, 257)]
        ),
        *(lambda t=t: SplitConfig.parse(t) for t in ["split_kv_0x4", "split_kv_64", "", None]),
        *(lambda s=s: StepTable(s, 4) for s in [{0: 1}, {5: 0}, [(9, 1), (9, 2)], [1], None]),
        lambda: StepTable(dict.fromkeys(range(1, 9), 2), 4),
    ],
)
def test_bad_rules_cannot_be_made(make):
    with pytest.raises(xsplit.XsplitError):
        make()


extents = st.one_of(
    st.builds(
        lambda begin, n: Extent(begin, begin + n), st.integers(0, 9000), st.integers(1, 9000)
    ),
    st.builds(Extent, st.just(0), st.integers(0, 900), st.integers(0, 900)),
)


def split(rule, batch, teams, gap):
    return split_batch(rule, batch, 64, Line.of(rule, batch, 64, teams, gap))


@seeded
@given(
    st.sampled_from(RULES),
    st.lists(extents, min_size=1, max_size=9),
    st.integers(1, 20) | st.integers(1, 300),
    st.integers(0, 4),
)
def test_every_tile_is_in_exactly_one_split(rule, batch, teams, gap):
    for extent, splits in zip(batch, split(rule, batch, teams, gap), strict=True):
        assert [t for s in splits for t in s.tiles] == list(
            range(extent.begin // 64, -(-extent.end // 64))
        )
        assert [t for s in splits for t in s.extra_tiles] == list(range(-(-extent.extra // 64)))
        assert [s.number - splits[0].number for s in splits] == list(range(len(splits)))
        assert all(0 <= s.team < teams for s in splits)


@seeded
@given(
    st.sampled_from(list(NAMED_DEVICES.values())),
    st.sampled_from([*SHAPES[:3], MLA_16]),
    st.sampled_from(["tuned", "pin", "per_token"]),
    st.integers(1, 300),
    st.integers(1, 20) | st.integers(1, 600),
    st.integers(1, 200000) | st.just(2**24),
    st.booleans(),
)
def test_a_plan_has_scratch_for_any_call_that_fits(
    facts, shape, policy, batch, q_len, keys, ragged
):
    tokens = (batch + q_len - 1) if ragged else batch * q_len
    plan = planned(shape, policy, tokens, keys, facts)
    layout = layout_for(plan, problem_of(shape, batch, tokens, q_len, keys, ragged))
    scratch = layout.scratch
    assert scratch.size <= plan.scratch_bytes
    assert [token for own in layout.rounds for token in own] == list(range(tokens))
    if layout.split_limit > 1:
        last = (max(map(len, layout.rounds)) - 1) * layout.token_slots
        last += (layout.split_limit - 1) * layout.split_slots
        end = scratch.out_offset + (last + 1) * shape.q_heads * shape.value_dim * 4
        assert end <= (scratch.place_offset or scratch.size)
    for route in layout.routes:
        if route.spread_limit:
            assert scratch.place_offset + 4 * batch <= scratch.tile_result_offset
            results = route.spread_limit * route.row_tiles * route.kernel.spread_bytes
            assert scratch.tile_result_offset + results <= scratch.size


@pytest.mark.parametrize("policy", POLICIES)
def test_many_rows_on_a_wide_table_need_under_a_gibibyte(policy):
    assert planned(LLAMA, policy, 8192, 2**20).scratch_bytes <= 2**30


def scheduled(shape, policy, batch):
    """The passes of a ragged call on a wide table. `batch` holds (length, queries) pairs."""
    starts = list(accumulate((q_len for _, q_len in batch), initial=0))
    longest = max(q_len for _, q_len in batch)
    problem = problem_of(shape, len(batch), starts[-1], longest, 2**21, ragged=True)
    requests = [
        Queries(range(start, start + q_len), dense_extent(length, q_len, 0, None))
        for start, (length, q_len) in zip(starts, batch, strict=False)
    ]
    return list(layout_for(planned(shape, policy, 8192, 2**21), problem).passes(problem, requests))


def busiest_teams_tiles(passes):
    tiles = Counter()
    for each in passes:
        for split in each.splits:
            tiles[split.team] += len(split.tiles)
    return max(tiles.values())


@pytest.mark.parametrize("chunk", [256, 512, 4096])
def test_a_long_query_neither_stops_the_splitting_nor_costs_the_others(chunk):
    decodes, long = [(600000, 1)] + [(3000, 1)] * 62, [(chunk + 2000, chunk)]
    together = scheduled(LLAMA, "tuned", decodes + long)
    assert [each.request for each in together[:64]] == list(range(64))
    assert len(together[0].splits) > 1
    tiles = sum(len(split.tiles) for each in together for split in each.splits)
    assert busiest_teams_tiles(together) <= 1.15 * tiles / together[0].route.teams


@pytest.mark.parametrize("shape", [LLAMA, MLA_16])
@pytest.mark.parametrize("q_len", [1, 3, 8, 40])
def test_pin_gives_a_request_the_same_kernels_and_borders_beside_a_long_query(shape, q_len):
    def of_last_query(batch):
        *_, own = (each for each in scheduled(shape, "pin", batch) if each.request == 0)
        return own.route.kernel.family, [(split.number, split.tiles) for split in own.splits]

    assert of_last_query([(9000, q_len)]) == of_last_query([(9000, q_len), (700, 600), (5, 1)])


@pytest.mark.parametrize("shape", [LLAMA, INKLING])
@pytest.mark.parametrize("policy", ["pin", "per_token"])
def test_a_million_keys_still_spread_over_half_of_the_teams(shape, policy):
    (own,) = scheduled(shape, policy, [(10**6, 1)])
    share = 10**6 / own.route.kernel.tile / own.route.teams
    assert busiest_teams_tiles([own]) <= 2.2 * share


@pytest.mark.parametrize(
    ("batch", "keys", "rows"), [(3, 1500, 64), (20, 900, 64), (20, 30_000, 128), (90, 200, 128)]
)
def test_many_rows_take_two_short_blocks_only_with_few_keys_and_requests(batch, keys, rows):
    found = explain(H100, xsplit.GqaShape(32, 2, 128, torch.bfloat16), TUNED, [keys] * batch, 6)
    assert (found.route.kernel.rows, found.route.row_tiles) == (rows, 128 // rows)


def test_narrow_heads_keep_short_chunks_and_one_route_up_to_64_rows():
    shape = xsplit.GqaShape(12, 1, 64, torch.bfloat16)
    passes = scheduled(shape, "pin", [(1300, 2), (1300, 5)])
    assert [len(each.splits) for each in passes] == [3, 3]
    assert passes[0].route is passes[1].route


def test_one_grid_keeps_short_requests_whole_and_splits_a_long_one():
    short, with_long = (
        scheduled(LLAMA, "tuned", [(first, 1)] + [(250, 1)] * 29) for first in (250, 90000)
    )
    assert short[0].route == with_long[0].route
    assert {len(each.splits) for each in short} == {1}
    assert len(with_long[0].splits) > 20


def test_equal_requests_begin_where_shares_begin_and_others_use_every_team():
    equal, unequal = (
        scheduled(LLAMA, "tuned", [(first, 1)] + [(9000, 1)] * 14) for first in (9000, 30000)
    )
    assert {len(each.splits) for each in equal} == {2}
    assert unequal[-1].splits[-1].team == unequal[0].route.teams - 1 > 30


def test_two_teams_are_not_rounded_down_to_one():
    many_heads = xsplit.GqaShape(128, 128, 128, torch.bfloat16)
    assert explain(H100, many_heads, TUNED, [90000, 50, 50]).launch.layout.merges


def test_a_ragged_call_that_is_not_split_launches_no_merge():
    problem = problem_of(LLAMA, 8, 8, 1, 64, ragged=True)
    assert not layout_for(planned(LLAMA, "tuned", 8, 64), problem).merges


@pytest.mark.parametrize("facts", NAMED_DEVICES.values(), ids=lambda facts: facts.name)
def test_tuned_fills_the_gpu_from_the_live_lengths(facts):
    for shape, lens in ((INKLING, [65536]), (LLAMA, [100000] + [700] * 63)):
        found = explain(facts, shape, TUNED, lens, max_keys=2**17)
        assert found.live_blocks >= 0.8 * facts.sm_count
        assert found.balance > 0.75


def test_each_unsplit_request_has_its_own_team():
    found = explain(H100, LLAMA, Options("tuned", SplitConfig(1, 1), None), [100000] + [700] * 63)
    assert found.live_blocks == 64 * LLAMA.kv_heads


def test_explain_gives_a_shape_with_no_native_kernel_to_triton():
    found = explain(H100, xsplit.GqaShape(32, 8, 96, torch.bfloat16), TUNED, [9000])
    assert found.plan.backend == "triton" and "widths 96/96" in found.passed_over
    assert [step.variant.backend for step in found.launch.steps] == ["triton", "triton"]


def test_a_targets_own_costs_steer_its_grids(monkeypatch):
    assert explain(H100, LLAMA, TUNED, [9000]).launch.layout.merges
    hopper = TARGETS["sm90"]
    slow_merge = replace(hopper, costs=replace(hopper.costs, merge_tiles=1000))
    monkeypatch.setitem(TARGETS, "sm90", slow_merge)
    assert len(explain(H100, LLAMA, TUNED, [9000]).launch.steps) == 1
    assert explain(NAMED_DEVICES["MI300X"], LLAMA, TUNED, [9000]).launch.layout.merges


def test_a_share_of_many_short_requests_has_fewer_tiles():
    def first_share(lens, gap):
        splits = split(Balanced(64), [Extent(0, n) for n in lens], 2, gap)
        return len(splits[0][0].tiles)

    ragged = [64 * 80] + [64 * 2] * 10
    assert (first_share(ragged, 0), first_share(ragged, 2)) == (50, 59)
    assert first_share([64 * 80], 2) == 40


@pytest.mark.parametrize(
    ("rows", "keys", "splits"),
    [(1, 128, True), (32, 128, False), (64, 640, True), (384, 640, False)],
)
def test_tuned_splits_only_where_that_repays_the_merge(rows, keys, splits):
    assert explain(H100, SHAPES[3], TUNED, [keys] * rows).launch.layout.merges == splits


@pytest.mark.parametrize("shape", [MLA_16, MLA_128], ids=["h16", "h128"])
def test_pin_spreads_a_lone_request_but_not_a_full_batch(shape):
    alone, full = (explain(H100, shape, PIN, [32768] * b, max_keys=2**17) for b in (1, 64))
    assert alone.spread_tiles and alone.live_blocks >= 0.9 * H100.sm_count
    assert not full.spread_tiles
    assert [s.tiles for s in alone.splits[0]] == [s.tiles for s in full.splits[7]]


def test_pin_leaves_no_partial_result_for_short_lists_in_a_full_batch():
    one, many = (explain(H100, SHAPES[3], PIN, [128] * rows, extra=512) for rows in (1, 768))
    assert one.spread_tiles * one.route.kernel.tile == 640 and not one.launch.layout.merges
    assert many.launch.scratch.size == 0
    assert one.route.kernel.family == many.route.kernel.family


@pytest.mark.parametrize("policy", [PIN, Options("per_token", None, None)])
def test_lists_of_many_heads_are_spread_alone_and_stay_whole_in_a_full_batch(policy):
    shape = xsplit.SparseShape(128, "v32")
    few, many = (explain(H100, shape, policy, [2048] * rows) for rows in (2, 256))
    assert few.spread_tiles == 64 and few.route.kernel.rows == 64
    assert many.launch.scratch.size == 0


def test_only_an_invariant_policys_own_rule_folds():
    forced = Options("pin", SplitConfig(1, 4), None)
    folds = [explain(H100, MLA_16, how, [9000]).route.kernel.folds for how in (PIN, TUNED, forced)]
    assert folds == [True, False, False]


def test_an_idle_gpu_takes_the_shorter_latent_kernel():
    rows = [explain(H100, SHAPES[3], TUNED, [640] * n).route.kernel.rows for n in (1, 768)]
    assert rows == [8, 16]


def test_tuned_scratch_does_not_grow_with_the_context():
    sizes = {
        explain(H100, LLAMA, TUNED, [9] * 64, max_keys=n).plan.scratch_bytes for n in (2**12, 2**24)
    }
    assert len(sizes) == 1


def test_a_short_window_is_unsplit_and_a_long_one_reads_only_itself():
    short, long = (explain(H100, LLAMA, TUNED, [100000], window=w) for w in (128, 4096))
    assert not short.launch.layout.merges
    assert len(long.splits[0]) > 1
    assert sum(long.tiles_by_team.values()) * long.route.kernel.tile < 4096 + 256


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["tuned", "pin", "per_token"])
@pytest.mark.parametrize(
    "spec",
    [
        Dense((20000, 0, 700, 64), q_len=2, window=9000),
        Mla((5000, 64), 64),
        Sparse((640,) * 5, lists="padded"),
    ],
    ids=lambda spec: spec.operator,
)
def test_explain_gives_the_splits_that_the_kernel_makes(spec, policy):
    device = torch.device("cuda", 0)
    call = spec.build(device)
    problem, _ = call.checked()
    lens = spec.main if isinstance(spec, Sparse) else spec.lens
    facts = xsplit._runtime.drivers.facts_for(device)
    told = explain(
        facts,
        problem.shape,
        Options(policy, None, None),
        lens,
        problem.max_q_len,
        problem.window,
        problem.max_keys,
    )
    _, record = Subject(told.plan.backend, device).launch(call, policy=policy)
    assert (record.kernel, record.grid) == (told.route.kernel.name, told.grid)
    assert record.splits() == [len(own) for own in told.splits for _ in range(problem.max_q_len)]
    assert max(record.splits()) > 1 or told.spread_tiles


def test_per_token_can_be_planned_on_a_gpu_with_over_512_teams():
    shape = xsplit.GqaShape(4, 1, 128, torch.bfloat16)
    found = explain(NAMED_DEVICES["MI300X"], shape, Options("per_token", None, None), [2**24])
    assert len(found.splits[0]) > 256
