"""Plans, their stored form, and the options that come from the environment."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

import xsplit
from xsplit._gate import Dense
from xsplit._planning import stored as _plan_json
from xsplit._planning.kernels import split_kernels

SHAPE = xsplit.GqaShape(8, 2, 128, torch.bfloat16)
ARGUMENTS = Dense((1000, 24), q_len=2).build(torch.device("cpu")).arguments
STORED = sorted((Path(__file__).parent / "stored_plans").glob("*.json"))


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
    "shape", [SHAPE, xsplit.MlaShape(16, torch.float16), xsplit.SparseShape(8, "plain", 576)]
)
@pytest.mark.parametrize(
    "options", [{}, {"policy": "per_token"}, {"num_splits": xsplit.StepTable({512: 2}, 9)}]
)
def test_json_round_trip(shape, options):
    made = xsplit.plan(shape, max_rows=96, max_seq_len=4096, device="cpu", **options)
    for text in (made.to_json(), "\ufeff" + made.to_json().replace("\n", "\r\n")):
        assert xsplit.Plan.from_json(text) == made


def test_stored_plans_open_whole():
    assert {json.loads(path.read_text())["version"] for path in STORED} == {1, 2}
    for path in STORED:
        record, stored = json.loads(path.read_text()), xsplit.Plan.from_json(path.read_text())
        assert json.loads(stored.to_json()) == record
        assert stored.shape.operator == record["operator"]
        assert stored.schedule.label == record["schedule"]
        for name in ("backend", "policy", "max_rows", "max_seq_len"):
            assert getattr(stored, name) == record[name]
        parts = [stored.device, *stored.kernels]
        for part, fields in zip(parts, [record["device"], *record["kernels"]], strict=True):
            assert fields.items() <= vars(part).items()


def test_a_version_1_plan_keeps_its_kernels_where_new_plans_fold():
    stored = xsplit.Plan.from_json((STORED[0].parent / "v1-mla-pin.json").read_text())
    have = split_kernels("cuda", stored.device, stored.shape)
    assert set(stored.kernels) < set(have) and not any(k.folds for k in stored.kernels)
    assert _plan_json.difference(stored) is None


def test_folding_kernels_refuse_a_schedule_that_they_cannot_follow():
    record = json.loads((STORED[0].parent / "v2-mla-pin.json").read_text())
    with pytest.raises(xsplit.ArgumentError, match="folding kernels cannot follow"):
        xsplit.Plan.from_json(json.dumps(record | {"policy": "tuned", "schedule": "balanced_64"}))


def test_a_spread_cost_must_be_a_number():
    record = json.loads((STORED[0].parent / "v2-mla-pin.json").read_text())
    record["kernels"][0]["spread_cost"] = "high"
    with pytest.raises(xsplit.ArgumentError, match="spread_cost"):
        xsplit.Plan.from_json(json.dumps(record))


def test_a_stored_plan_is_replayed_and_not_derived_again(monkeypatch):
    record = json.loads(plan(policy="pin", num_splits=xsplit.SplitConfig(320, 8)).to_json())
    monkeypatch.setenv("XSPLIT_NUM_SPLITS", "2")
    assert traced(plan=xsplit.Plan.from_json(json.dumps(record)))[1].splits()[0] == 4
    record["kernel"] = record["kernels"][0]["name"] = "retired"
    with pytest.raises(xsplit.BackendError, match="retired"):
        traced(plan=xsplit.Plan.from_json(json.dumps(record)))
    record["device"]["name"] = "Another"
    with pytest.raises(ValueError, match="Another"):
        traced(plan=xsplit.Plan.from_json(json.dumps(record)))


@pytest.mark.parametrize(
    "change",
    [
        {"version": 3},
        {"schedule": "split_kv_0x4"},
        {"policy": "pin"},
        {"kernels": []},
        {"max_rows": 0},
        {"shape": {"dtype": "nonsense"}},
    ],
    ids=str,
)
def test_a_damaged_record_is_refused(change):
    with pytest.raises(xsplit.ArgumentError, match="plan"):
        xsplit.Plan.from_json(json.dumps(json.loads(plan().to_json()) | change))


@pytest.mark.parametrize(
    "change", [{"scratch_bytes": 1}, {"grid": [1, 1]}, {"kernel": "x"}], ids=str
)
def test_a_record_of_other_launch_rules_opens_but_does_not_run(change):
    record, (name,) = json.loads(plan().to_json()) | change, change
    stored = xsplit.Plan.from_json(json.dumps(record))
    assert json.loads(stored.to_json()) == record
    for stale in (stored, stored.with_scratch(None)):
        with pytest.raises(xsplit.BackendError, match=f"records {name}=.*make a new plan"):
            traced(plan=stale)
    del record[name]
    with pytest.raises(xsplit.ArgumentError, match=f"{name}. is missing"):
        xsplit.Plan.from_json(json.dumps(record))


@pytest.mark.parametrize("text", ["", "[]", "{}", "not json"])
def test_other_text_is_no_plan(text):
    with pytest.raises(xsplit.ArgumentError, match="plan"):
        xsplit.Plan.from_json(text)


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
