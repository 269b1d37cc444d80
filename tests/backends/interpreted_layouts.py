"""Small calls with passes, routes, rounds and striding, for test_triton_interpreter.py to run."""

import sys
from dataclasses import replace
from unittest.mock import patch

import torch

from xsplit._gate.compare import assert_close, assert_same_bits
from xsplit._gate.inputs import Dense, Sparse
from xsplit._gate.subject import Subject
from xsplit._planning import grid, policies, scratch
from xsplit._planning.plan import layout_for
from xsplit._planning.rules import Positional
from xsplit._spec.variants import triton

SUBJECT = Subject("triton", torch.device("cpu"))
RAGGED = Dense((200, 101, 9, 3), 4, 1, 64, q_len=(1, 10, 0, 6), leading_tokens=1, spare_tokens=1)
PINNED = {"policy": "pin", "num_splits": 3}


def run(spec, **setting):
    """`Subject.run` holds the splits that the kernels record to the host's schedule."""
    call = spec.build(SUBJECT.device)
    outcome = SUBJECT.run(call, **setting)
    assert_close(outcome.pair, call.reference(), call.tolerance)
    return outcome, layout_for(SUBJECT.plan(call, **setting), call.checked()[0])


def slots(count, spec):
    return patch.object(scratch, "_MOST_PARTIAL_BYTES", count * spec.q_heads * (spec.dim + 1) * 4)


def balanced_passes():
    outcome, layout = run(replace(RAGGED, lens=(400, 101, 9, 3), tree=True), policy="tuned")
    assert layout.tallest.pass_tokens and max(outcome.splits) > 1


def unsplit_passes():
    _, layout = run(replace(RAGGED, causal=False, window=40, bias_extent=9), num_splits=1)
    assert layout.tallest.pass_tokens and layout.split_limit == 1


def rounds_change_no_bit():
    # The window leaves the first tile, and so the first split, behind in the second round.
    spec = Dense((134,), 4, 1, 64, q_len=4, window=69)
    whole, layout = run(spec, **PINNED)
    assert not layout.tallest.pass_tokens
    with slots(6, spec):
        cut, layout = run(spec, **PINNED)
    assert len(layout.rounds) == 2 and (whole.splits, cut.splits) == ([3] * 4, [3, 3, 2, 2])
    assert_same_bits(cut.pair, whole.pair, "in rounds")


def two_routes():
    def with_a_taller_kernel(target, key, tilings=triton.tilings):
        (tiling,) = tilings(target, key)
        return tiling, tiling._replace(rows=32)

    spec = Dense((70, 130, 5, 66), 4, 1, 56, q_len=(1, 9, 2, 5))  # a width that no plan has cached
    with patch.object(triton, "tilings", with_a_taller_kernel):
        _, layout = run(spec, **PINNED)
    assert len(layout.routes) == 2


def striding():
    with patch.object(grid, "_MAX_TEAMS", 2):
        _, layout = run(Dense((9, 0, 70, 3, 5), 4, 1, 64), num_splits=1)
    assert layout.tallest.teams == 2


def positions_past_256_chunks():
    spec = Dense((64 * 400 + 3, 70), 4, 1, 64, q_len=(6, 1), window=130)
    with patch.object(policies, "_positional", return_value=Positional(64, 200, 3200)):
        _, layout = run(spec, policy="per_token")
    assert layout.tallest.pass_tokens and layout.split_limit > 256


def sparse_rounds():
    spec = Sparse((140, 0, 3), (33, 0, 130), 2, "plain")
    with patch.object(scratch, "_MOST_PARTIAL_BYTES", 4 * spec.heads * (spec.dim + 1) * 4):
        outcome, layout = run(spec, policy="per_token")
    assert len(layout.rounds) == 2 and outcome.splits == [2, 1, 2]


CHECKS = (
    *(balanced_passes, unsplit_passes, rounds_change_no_bit, two_routes, striding),
    *(positions_past_256_chunks, sparse_rounds),
)

if __name__ == "__main__":
    for check in CHECKS:
        if not sys.argv[1:] or check.__name__ in sys.argv:
            check()
            print(check.__name__, "passed", flush=True)
