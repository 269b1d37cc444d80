"""The shipped gate, on every backend that this machine has; and faults that it must catch."""

import math
import re
from dataclasses import replace

import pytest
import torch

from xsplit._cli import main
from xsplit._eager import attention as _requests
from xsplit._gate import GateFailure, Mla, Subject, all_cases, graphs, large
from xsplit._gate.subject import EVERY_POLICY
from xsplit._planning.rules import UNSPLIT
from xsplit._runtime import dispatch as _dispatch
from xsplit._runtime import drivers as _drivers
from xsplit._runtime.backends import torch_split
from xsplit._spec import abi

CASES = {case.name: case for case in all_cases()}
ON_CPU = Subject("torch", torch.device("cpu"))
QUICK_SIZE = 1000
# These cover kernels by height and format, where torch has one path. It takes the invariant
# policies token by token, so only a sample of the cases runs under them.
FOR_KERNELS = "/(extreme|rows|mixed)/(?!.*(all-at-once|tree|-h16$))"


def on_gpu(backend=None):
    device = torch.device("cuda", 0)
    return Subject(backend or _dispatch.native_name(_drivers.facts_for(device)), device)


def marked(case):
    return pytest.param(case, id=case.name, marks=[pytest.mark.slow] * (case.size > QUICK_SIZE))


@pytest.mark.parametrize("case", [marked(c) for c in CASES.values() if not c.skip_reason(ON_CPU)])
def test_torch_backend(case):
    tuned_only = re.search(FOR_KERNELS, case.name)
    case.run(replace(ON_CPU, settings=EVERY_POLICY[:1]) if tuned_only else ON_CPU)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [spec for name, spec, _ in large.specs() if "70000" in name])
def test_a_large_case_with_few_copies(spec):
    assert large.copies_agree(spec, 2, ON_CPU) > 0


@pytest.mark.slow
def test_changing_mixes_with_eager_calls_in_place_of_a_graph(monkeypatch):
    def capture(subject, call, **common):
        return lambda: subject.launch(call, **common)[0], None

    monkeypatch.setattr(graphs, "_capture", capture)
    monkeypatch.setattr(graphs, "EVERY_POLICY", EVERY_POLICY[:1])
    assert CASES["decode/graphs/one-graph-many-mixes"].run(ON_CPU) > 0


@pytest.mark.parametrize("place", [".", "nowhere/report.json", "file/report.json"])
def test_a_report_that_cannot_be_written_stops_the_gate_before_it_starts(place, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["check", "--only", "exact/page-tail", "--report", str(tmp_path / place)]) == 2
    printed = capsys.readouterr()
    assert "--report needs a file" in printed.err and not printed.out


@pytest.mark.slow
def test_cases_run_in_several_processes(capsys):
    assert main(["check", "--device", "cpu", "--only", "^decode/exact/page", "--jobs", "2"]) == 0
    assert "torch: 5 passed, 0 failed" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "triton"], ids=["native", "triton"])
@pytest.mark.parametrize("name", CASES)
def test_gpu_backend(name, backend):
    subject = on_gpu(backend)
    if reason := CASES[name].skip_reason(subject):
        pytest.skip(reason)
    CASES[name].run(subject)


def test_case_names_are_unique():
    assert len(CASES) == len(all_cases())


def test_a_spread_call_must_have_the_bits_of_a_crowded_one():
    call = Mla((100,)).build(ON_CPU.device)
    spread = ON_CPU.run(call, policy="pin")._replace(spread=True)
    ON_CPU.require_same_when_crowded(call, spread, policy="pin")
    with pytest.raises(GateFailure, match="not spread"):
        ON_CPU.require_same_when_crowded(call, spread._replace(out=-spread.out), policy="pin")


def drop_a_split(patch):
    merge = torch_split.merge_states
    patch.setattr(
        torch_split,
        "merge_states",
        lambda o, lse: merge(o[: max(1, len(o) - 1)], lse[: max(1, len(o) - 1)]),
    )


def widen_the_window(patch):
    """In the code that the reference shares, where only an exact case can see it."""
    visible = _requests.Batch._visible

    def wider(self, request, tokens, positions):
        return visible(self, request, tokens, positions) | visible(
            self, request, tokens, positions + 1
        )

    patch.setattr(
        _requests.Batch,
        "_visible",
        lambda s, r, t, p: wider(s, r, t, p) & (s._distances(r, t, p) >= 0),
    )


def count_the_sink_twice(patch):
    finish = _requests.Batch.finish
    patch.setattr(
        _requests.Batch, "finish", lambda self, *state: finish(self, *finish(self, *state))
    )


def give_lse_in_base_2(patch):
    merge = torch_split.merge_states
    patch.setattr(torch_split, "merge_states", lambda *p: (merge(*p)[0], merge(*p)[1] * 1.442695))


def round_partials(patch):
    merge = torch_split.merge_states
    patch.setattr(torch_split, "merge_states", lambda o, lse: merge(o.bfloat16().double(), lse))


def round_by_batch_size(patch):
    finish = _requests.Batch.finish
    patch.setattr(
        _requests.Batch,
        "finish",
        lambda self, out, lse: finish(self, out, lse + 1e-6 * self.problem.batch),
    )


def round_weights_to_float16(patch):
    def attend(logits, values):
        tiny = logits - logits.amax(-1, keepdim=True) < math.log(2**-25)
        return _requests.attend(logits.masked_fill(tiny, -math.inf), values)

    patch.setattr(torch_split, "attend", attend)


def round_by_longest_query(patch):
    finish = _requests.Batch.finish
    patch.setattr(
        _requests.Batch,
        "finish",
        lambda self, out, lse: finish(self, out, lse + 1e-5 * (self.problem.max_q_len > 100)),
    )


def never_split(patch):
    run = torch_split._run

    def unsplit(problem, layout, *rest):
        routes = tuple(replace(route, schedule=UNSPLIT) for route in layout.routes)
        run(problem, replace(layout, routes=routes), *rest)

    patch.setattr(torch_split, "_run", unsplit)


@pytest.mark.parametrize(
    ("plant", "name", "complaint"),
    [
        (drop_a_split, "decode/random/mha", "is off by"),
        (drop_a_split, "decode/exact/page-size-48", "not 499.5"),
        (drop_a_split, "sparse_decode/random/v4-d512-h16", "is off by"),
        (widen_the_window, "decode/exact/window-100", "out[0, 1"),
        (count_the_sink_twice, "decode/exact/sink-once", "not 0.5"),
        (give_lse_in_base_2, "decode/exact/log-base", "lse["),
        (round_partials, "decode/random/float16-d128-g5", "is off by"),
        (round_by_batch_size, "decode/invariance/pin-bf16", "other bits in a batch of 2"),
        (round_by_longest_query, "decode/invariance/pin-beside-a-chunk-g4-q1", "a long chunk"),
        (round_weights_to_float16, "decode/extreme/tiny-weights-float16-d64-g5", "is off by"),
        (never_split, "decode/random/mha", "the schedule says"),
    ],
)
def test_planted_fault_is_caught(plant, name, complaint, monkeypatch, fresh_dispatch):
    plant(monkeypatch)
    with pytest.raises(GateFailure, match=re.escape(complaint)):
        CASES[name].run(Subject("torch", torch.device("cpu"), EVERY_POLICY))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("field", "change", "name"),
    [("window", 1, "decode/exact/window-100"), ("split_limit", -1, "decode/exact/page-size-48")],
    ids=["window off by one", "dropped split"],
)
def test_fault_planted_in_a_kernel_is_caught(field, change, name, monkeypatch, fresh_dispatch):
    pack, init = abi.ScalarPacker.pack, abi.ScalarPacker.__init__

    def spoiled(fields):
        return fields | {field: fields[field] + change} if field in fields else fields

    monkeypatch.setattr(
        abi.ScalarPacker, "__init__", lambda self, fixed: init(self, spoiled(fixed))
    )
    monkeypatch.setattr(abi.ScalarPacker, "pack", lambda self, own: pack(self, spoiled(own)))
    with pytest.raises(GateFailure):
        CASES[name].run(on_gpu())
