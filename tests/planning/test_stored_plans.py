"""What users stored opens and runs, however the tuning has changed since.

`stored_plans` and `pickles` hold what earlier releases wrote. Never write them again.
"""

import copy
import json
import pickle
import warnings
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from fake_gpus import Machine

import xsplit
from xsplit._gate import Dense, Mla, Sparse
from xsplit._gate.compare import assert_close
from xsplit._planning import kernels, policies, scratch
from xsplit._runtime import dispatch
from xsplit._runtime.backends import torch_split

HERE = Path(__file__).parent
STORED = {path.stem: path.read_text() for path in sorted(HERE.glob("stored_plans/**/*.json"))}
ON_CPU, ON_H100 = ([n for n in STORED if n.startswith(where)] for where in ("cpu-", "h100-"))
CPU = torch.device("cpu")
SHAPE = xsplit.GqaShape(8, 2, 128, torch.bfloat16)

no_warning = pytest.mark.filterwarnings("error::xsplit.StalePlanWarning")
retuned_or_not = pytest.mark.filterwarnings("ignore::xsplit.StalePlanWarning")


def plan(shape=SHAPE, **options):
    return xsplit.plan(shape, **{"max_rows": 4, "device": "cpu", **options})


def reopened(change, **options):
    return xsplit.Plan.from_json(json.dumps(json.loads(plan().to_json()) | change), **options)


def call_for(shape):
    specs = {
        "decode": Dense((1000, 24)),
        "mla_decode": Mla((700, 24), shape.q_heads),
        "sparse_decode": Sparse((300, 300), heads=shape.q_heads),
    }
    return specs[shape.operator].build(CPU)


def run(made, wrap=lambda operator: operator):
    """The record of a call on the plan, whose result is right."""
    call = call_for(made.shape)
    with xsplit.trace() as records:
        got = wrap(getattr(xsplit, call.operator))(**call.arguments, plan=made, return_lse=True)
    assert_close(got, call.reference(), call.tolerance)
    return records[0]


@contextmanager
def one_warning(saying):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = [str(w.message) for w in caught if w.category is xsplit.StalePlanWarning]
    assert saying in message


@pytest.fixture
def other_tile(monkeypatch, fresh_dispatch):
    """The torch backend's kernel has a tile that no release gave it."""
    monkeypatch.setattr(kernels, "TORCH_VARIANT", replace(kernels.TORCH_VARIANT, tile=48))
    monkeypatch.setattr(torch_split, "_TILE", 48)


@pytest.fixture
def pickled():
    return pickle.loads((HERE / "pickles" / "fa2eb7b.pickle").read_bytes())


@pytest.mark.parametrize(
    "shape", [SHAPE, xsplit.MlaShape(16, torch.float16), xsplit.SparseShape(8, "plain", 576)]
)
@pytest.mark.parametrize(
    "options", [{}, {"policy": "per_token"}, {"num_splits": xsplit.StepTable({512: 2}, 9)}]
)
@no_warning
def test_a_plan_that_fits_comes_back_equal_with_no_warning(shape, options):
    made = plan(shape, max_rows=96, max_seq_len=4096, **options)
    for text in (made.to_json(), "\ufeff" + made.to_json().replace("\n", "\r\n")):
        assert xsplit.Plan.from_json(text, exact=True) == made
    assert pickle.loads(pickle.dumps(made)) == copy.copy(made) == made


@retuned_or_not
@pytest.mark.parametrize("name", STORED)
def test_a_stored_plan_keeps_what_its_user_chose(name):
    record, stored = json.loads(STORED[name]), xsplit.Plan.from_json(STORED[name])
    assert stored.shape.operator == record["operator"]
    for field, value in record["shape"].items():
        assert str(getattr(stored.shape, field)).removeprefix("torch.") == str(value)
    assert asdict(stored.device) == record["device"]
    for field in ("backend", "policy", "max_rows", "max_seq_len"):
        assert getattr(stored, field) == record[field]
    assert stored.own_rule == ("-own-" in name or "step-table" in name)
    assert not stored.own_rule or stored.schedule.label == record["schedule"]
    assert xsplit.Plan.from_json(stored.to_json(), exact=True) == stored


@pytest.mark.parametrize("name", ON_CPU)
def test_a_stored_plan_runs_after_a_tile_has_changed(name, other_tile):
    with one_warning("the tile of torch was 64 and is 48"):
        stored = xsplit.Plan.from_json(STORED[name])
        buffer = torch.empty(stored.scratch_bytes, dtype=torch.uint8)
        assert run(stored).backend == run(stored.with_scratch(buffer)).backend == "torch"
    with pytest.raises(xsplit.BackendError, match="tile of torch"):
        xsplit.Plan.from_json(STORED[name], exact=True)


@pytest.mark.slow
def test_a_plan_that_was_tuned_anew_runs_compiled(other_tile):
    with one_warning("tile"):
        stored = xsplit.Plan.from_json(STORED["cpu-decode-pin-own-steps"])
        buffer = torch.empty(stored.scratch_bytes, dtype=torch.uint8)
        for made in (stored, stored.with_scratch(buffer)):
            record = run(made, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True))
            assert record.schedule == "steps_2to512_9"


@retuned_or_not
def test_plans_stored_for_an_h100_launch_what_new_ones_do(monkeypatch, tmp_path, fresh_dispatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    machine = Machine(monkeypatch, tmp_path)
    gpu = machine.plug("sm_90", 132)
    gpu.facts = replace(gpu.facts, name="NVIDIA H100 80GB HBM3")
    machine.install("sm90")
    for name in ON_H100:
        stored = xsplit.Plan.from_json(STORED[name])
        call, rule = call_for(stored.shape), stored.schedule if stored.own_rule else None
        options = {"policy": stored.policy, "backend": stored.backend, "num_splits": rule}
        gpu.launched.clear()
        with xsplit.trace() as records:
            for how in ({"plan": stored}, options):
                getattr(xsplit, call.operator)(**call.arguments, **how)
        launched = [function.handle.decode().split()[2] for function in gpu.launched]
        assert records[0] == records[1] and launched == 2 * list(records[0].kernels), name


@pytest.mark.parametrize("change", ["renamed", "added", "removed"])
def test_a_changed_list_of_kernels_gives_one_warning(change, monkeypatch, fresh_dispatch):
    own, taller = kernels.TORCH_VARIANT, replace(kernels.TORCH_VARIANT, name="taller", rows=512)
    before, after = {
        "renamed": ([taller], [own]),
        "added": ([own], [own, taller]),
        "removed": ([own, taller], [own]),
    }[change]
    listed = [*before]
    for module in (kernels, dispatch):
        monkeypatch.setattr(module, "split_variants", lambda *_: listed)
    text = plan().to_json()
    listed[:] = after
    fresh_dispatch()
    with one_warning("kernels was"):
        assert run(xsplit.Plan.from_json(text)).kernel == "torch"


@no_warning
def test_a_kernel_may_gain_and_lose_fields_with_no_warning():
    (kernel,) = json.loads(plan().to_json())["kernels"]
    del kernel["gap"]
    assert reopened({"kernels": [kernel | {"retired": 1}]}) == plan()


@no_warning
def test_a_new_default_schedule_replaces_the_old_one_but_no_own_rule(monkeypatch):
    by_policy = plan(policy="pin")
    by_user = plan(policy="pin", num_splits=by_policy.schedule)
    monkeypatch.setattr(policies, "_chunk", lambda *_: 448)
    monkeypatch.setenv("XSPLIT_NUM_SPLITS", "2")
    for text in (by_policy.to_json(), STORED["cpu-decode-pin"]):
        with one_warning("schedule was"):
            assert run(xsplit.Plan.from_json(text)).splits() == [3, 1]
    assert run(xsplit.Plan.from_json(by_user.to_json())).schedule == by_policy.schedule.label


@pytest.mark.parametrize(
    "change", [{"scratch_bytes": 1}, {"grid": [1, 1]}, {"kernel": "x"}], ids=str
)
def test_derived_members_are_this_releases(change):
    (name,) = change
    with one_warning(f"{name} was"):
        assert reopened(change).to_json() == plan().to_json()
    record = json.loads(plan().to_json())
    del record[name]
    with pytest.raises(xsplit.ArgumentError, match=f"{name}. is missing"):
        xsplit.Plan.from_json(json.dumps(record))


def test_a_plan_for_another_device_opens_but_does_not_run():
    other = reopened({"device": {"name": "Another", "arch": "cpu", "sm_count": 8}})
    with pytest.raises(xsplit.ArgumentError, match="Another"):
        run(other)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 99},
        {"version": True},
        {"schedule": "split_kv_0x4"},
        {"policy": "pin"},
        {"own_rule": True},
        {"backend": "cuda"},
        {"kernels": []},
        {"kernels": [{"name": "torch", "tile": 64.0}]},
        {"kernels": [{"name": "torch", "spread_cost": "high"}]},
        {"kernels": [{"name": "torch", "spread_cost": 10**400}]},
        {"device": {"name": "CPU", "arch": "cpu", "sm_count": 8.0}},
        {"max_rows": 0},
        {"shape": {"dtype": "nonsense"}},
        {"note": json.loads("[" * 200 + "]" * 200)},
        {"note": "x" * 2**16},
    ],
    ids=lambda change: str(change)[:60],
)
def test_a_damaged_record_is_refused(change):
    with pytest.raises(xsplit.ArgumentError, match="plan"):
        reopened(change)


@pytest.mark.parametrize("text", ["", "[]", "{}", "not json", "[" * 60000, "[" * 100000], ids=len)
def test_other_text_is_no_plan(text):
    with pytest.raises(xsplit.ArgumentError, match="plan"):
        xsplit.Plan.from_json(text)


@retuned_or_not
def test_old_pickles_of_public_objects_open_whole(pickled):
    classes = [name for name in pickled if isinstance(getattr(xsplit, name, None), type)]
    assert len(classes) == 13 and all(type(pickled[n]) is getattr(xsplit, n) for n in classes)
    assert pickled["GqaShape"] == SHAPE
    assert pickled["MlaShape"] == xsplit.MlaShape(16, torch.bfloat16)
    assert pickled["SparseShape"] == xsplit.SparseShape(16, "v4")
    assert pickled["SplitConfig"] == xsplit.SplitConfig(64, 256)
    assert pickled["StepTable"] == xsplit.StepTable({512: 32}, 64)
    assert (pickled["SparseKV"].format, pickled["SparseKV"].lengths.tolist()) == ("v32", [2])
    assert pickled["CapacityError"].args == ("why",)
    assert pickled["CallRecord"].splits() == [2, 1]
    assert pickled["compiled CallRecord"].schedule == "split_kv_1x2"
    assert type(pickled["metadata"]) is type(xsplit.compat.get_mla_metadata()[0])
    assert (pickled["plan function"], pickled["trace function"]) == (xsplit.plan, xsplit.trace)


@retuned_or_not
def test_old_pickled_plans_run_as_stored_ones_do(other_tile, pickled):
    twins = {
        "plan": "cpu-decode-pin",
        "plan with a rule": "cpu-decode-pin-own-steps",
        "tuned plan": "cpu-mla-tuned",
        "H100 plan": "h100-mla-per_token",
    }
    for name, stored in twins.items():
        assert pickled[name] == xsplit.Plan.from_json(STORED[stored])
    assert pickled["plan with scratch"].scratch is not None
    for name in ("plan", "plan with a rule", "tuned plan", "plan with scratch"):
        assert run(pickled[name]).backend == "torch"


def test_an_old_pickle_with_no_record_keeps_its_rule():
    made = replace(plan(policy="pin", num_splits=3), max_rows=8)
    opened = object.__new__(xsplit.Plan)
    opened.__setstate__({k: v for k, v in vars(made).items() if k != "own_rule"})
    assert opened == made


def test_a_pickled_plan_gets_the_scratch_that_it_now_needs(monkeypatch):
    data = pickle.dumps(plan(scratch=torch.empty(plan().scratch_bytes, dtype=torch.uint8)))
    monkeypatch.setattr(scratch, "_SCRATCH_ALIGNMENT", 2**16)
    with one_warning("scratch_bytes was"):
        opened = pickle.loads(data)
    assert opened.scratch.nbytes >= run(opened).scratch_bytes > 2**16
