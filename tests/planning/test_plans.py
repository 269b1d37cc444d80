"""Plans, and the options that come from the environment."""

import dataclasses

import pytest
import torch

import xsplit
from xsplit._gate import Dense

SHAPE = xsplit.GqaShape(8, 2, 128, torch.bfloat16)
ARGUMENTS = Dense((1000, 24), q_len=2).build(torch.device("cpu")).arguments


def plan(**options):
    return xsplit.plan(SHAPE, **{"max_rows": 4, "device": "cpu", **options})


def traced(**options):
    with xsplit.trace() as records:
        out = xsplit.decode(**ARGUMENTS, **options)
    return out, records[0]


def test_a_plan_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan().max_rows = 8


@pytest.mark.parametrize("name", ["max_rows", "max_seq_len"])
@pytest.mark.parametrize("value", [0, -1, True, 2.0, "8", 2**25])
def test_bad_capacity_is_refused(name, value):
    with pytest.raises(xsplit.XsplitError, match=name):
        plan(**{name: value})


@pytest.mark.parametrize(
    ("options", "needed"),
    [({"max_rows": 3}, "max_rows=4"), ({"max_seq_len": 1000}, "max_seq_len=1008")],
)
def test_a_call_beyond_capacity_names_what_it_needs(options, needed):
    out = torch.ones_like(ARGUMENTS["q"])
    with pytest.raises(xsplit.CapacityError, match=needed):
        traced(plan=plan(**options), out=out)
    assert (out == 1).all()


@pytest.mark.parametrize("policy", ["tuned", "pin", "per_token"])
def test_capacity_does_not_change_results(policy):
    want, record = traced(policy=policy)
    for options in ({"max_seq_len": 1008}, {"max_rows": 768, "max_seq_len": 2**20}, {}):
        got, planned = traced(plan=plan(policy=policy, **options))
        assert torch.equal(got, want) and planned.splits() == record.splits()
    assert record.splits()[0] > 1


def test_a_callers_scratch_is_used_within_its_stated_size():
    size = plan().scratch_bytes
    room = torch.full([size + 64], 0xFF, dtype=torch.uint8)
    traced(plan=plan(scratch=room[:size]))
    assert (room[:size] != 0xFF).any() and (room[size:] == 0xFF).all()
    for bad in (room[: size - 1], room[1:], room.repeat(2)[::2], b"x" * size):
        with pytest.raises(xsplit.XsplitError, match="scratch"):
            plan(scratch=bad)


@pytest.mark.parametrize("option", [{"policy": "tuned"}, {"num_splits": 3}, {"backend": "triton"}])
def test_an_option_that_contradicts_the_plan_raises(option):
    pinned = plan(policy="pin", num_splits=2)
    assert traced(plan=pinned, policy="PIN", num_splits=2, backend="torch")[1].splits()[0] == 2
    with pytest.raises(ValueError, match=f"{next(iter(option))}.*contradicts"):
        traced(plan=pinned, **option)


def test_a_plan_for_another_shape_raises():
    other = xsplit.plan(xsplit.GqaShape(8, 2, 128, torch.float16), max_rows=4, device="cpu")
    with pytest.raises(ValueError, match=r"plan is for .*float16"):
        traced(plan=other)


@pytest.mark.parametrize(
    ("variables", "arguments", "policy", "schedule"),
    [
        ({"POLICY": " Pin "}, {}, "pin", None),
        ({"POLICY": "pin"}, {"policy": "per_token"}, "per_token", None),
        ({"POLICY": "", "BACKEND": " TORCH"}, {}, "tuned", None),
        ({"NUM_SPLITS": " 7 "}, {}, "tuned", "split_kv_1x7"),
        ({"SPLIT_CHUNK": "128"}, {}, "tuned", "split_kv_128x256"),
        ({"SPLIT_CHUNK": "128", "NUM_SPLITS": "4"}, {}, "tuned", "split_kv_128x4"),
        ({"NUM_SPLITS": "STEPS_2to512_5"}, {}, "tuned", "steps_2to512_5"),
        ({"SPLIT_CHUNK": "128", "NUM_SPLITS": "4"}, {"num_splits": 2}, "tuned", "split_kv_1x2"),
    ],
)
def test_environment_pins(variables, arguments, policy, schedule, monkeypatch):
    traced(**arguments)  # a remembered signature must not hide the change
    for name, value in variables.items():
        monkeypatch.setenv(f"XSPLIT_{name}", value)
    record = traced(**arguments)[1]
    assert record.policy == policy and schedule in (None, record.schedule)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("BACKEND", "gpu"),
        ("POLICY", "fast"),
        *(("NUM_SPLITS", text) for text in ("0", "257", "-1", "2.5", "many", "balanced_64")),
        *(("SPLIT_CHUNK", text) for text in ("0", "1k")),
        ("CHECK", "maybe"),
    ],
)
def test_a_bad_variable_is_named(name, value, monkeypatch):
    monkeypatch.setenv(f"XSPLIT_{name}", value)
    with pytest.raises(ValueError, match=f"XSPLIT_{name}"):
        traced()


def test_per_token_refuses_other_splits(monkeypatch):
    assert traced(policy="per_token", num_splits=1)[1].splits() == [1] * 4
    with pytest.raises(ValueError, match="num_splits must be 1"):
        traced(policy="per_token", num_splits=2)
    monkeypatch.setenv("XSPLIT_NUM_SPLITS", "2")
    with pytest.raises(ValueError, match="XSPLIT_NUM_SPLITS"):
        traced(policy="per_token")
