"""The schedule that CUDA and HIP share, run in the emulator: passes, rounds and dealt requests."""

from dataclasses import replace

import pytest
import torch
from emulator.cases import CPU

from xsplit._gate import Dense, Mla, Sparse, Subject, assert_close, assert_same_bits
from xsplit._gate.batches import ragged
from xsplit._planning import grid

pytestmark = pytest.mark.slow
pytest_plugins = ["emulator.fixtures"]

HIP = Subject("hip", CPU)
# (keys, queries): decodes, long queries, and requests with no queries or too few keys.
MIX = ((300, 1), (0, 0), (420, 37), (50, 0), (900, 1), (3, 20), (131, 5), (0, 1))
BASE = ragged(Dense, MIX, q_heads=6, kv_heads=2, dim=64, leading_tokens=2, spare_tokens=3)
SPECS = {
    "plain": BASE,
    "window": replace(BASE, window=70, starts=(0, 0, 200, 0, 950, 0, 7, 0)),
    "tree": replace(BASE, tree=True),
    "both-ways": replace(BASE, causal=False, alibi=True, bias_extent=9),
    "equal-queries": Dense((200, 75), 4, 1, 64, q_len=70),
    "many-without-queries": ragged(Dense, ((90, 30), *[(9, 0)] * 150, (200, 40)), dim=64),
    "latent": ragged(Mla, ((200, 1), (150, 14), (40, 2)), q_heads=5),
}


def run(call, **setting):
    outcome = HIP.run(call, **setting)
    assert_close(outcome.pair, call.reference(), call.tolerance)
    return outcome


@pytest.mark.parametrize("policy", ["tuned", "pin", "per_token"])
@pytest.mark.parametrize("name", SPECS)
def test_long_queries_run_in_passes(emulate, name, policy):
    emulate("gfx942")
    run(SPECS[name].build(CPU), policy=policy)


@pytest.mark.parametrize(
    "spec",
    [
        BASE,
        replace(SPECS["equal-queries"], lens=(1300, 75)),
        Sparse((300, 0, 33) * 9, (70, 9, 0) * 9, 8, "v4"),
    ],
)
@pytest.mark.parametrize("policy", ["tuned", "pin", "per_token"])
def test_rounds_share_scratch_and_change_no_invariant_bit(
    emulate, monkeypatch, fresh_dispatch, spec, policy
):
    driver, call = emulate("gfx942"), spec.build(CPU)
    at_once, launches = run(call, policy=policy), len(driver.launched)
    fresh_dispatch()

    def with_room_for_23_tokens(grids, *sizes, slots=grid.Grids._slots):
        of_a_token, _, of_teams, _ = found = slots(grids, *sizes)
        grids._most_slots = 23 * of_a_token + of_teams
        return found

    monkeypatch.setattr(grid.Grids, "_slots", with_room_for_23_tokens)
    in_rounds = run(call, policy=policy)
    assert len(driver.launched) - launches > launches
    if policy != "tuned":
        assert_same_bits(in_rounds.pair, at_once.pair, "in rounds")


@pytest.mark.parametrize(("first", "stays_whole"), [(70, True), (4000, False)])
def test_the_device_decides_whether_requests_stay_whole(emulate, first, stays_whole):
    emulate("gfx942")
    call = Dense((first, 96, 65), 4, 1, 64, table_keys=8192).build(CPU)
    assert HIP.launch(call)[1].kernels[-1].startswith("merge")
    assert (max(run(call).splits) == 1) == stays_whole


def test_unsplit_requests_outnumber_the_teams(emulate, monkeypatch):
    emulate("gfx942")
    monkeypatch.setattr(grid, "_MAX_TEAMS", 4)
    call = Dense(tuple(range(0, 44, 4)), 4, 1, 64, dtype=torch.bfloat16).build(CPU)
    assert HIP.launch(call, num_splits=1)[1].grid == (1, 4)
    run(call, num_splits=1)
