"""The perf tools on a CPU, with a scripted clock in place of the GPU's."""

import copy
import os
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

import xsplit
from perf import (
    PerfError,
    gpu,
    isolation,
    model,
    page,
    projection,
    random_shapes,
    regression,
    reports,
    rivals,
    scaling,
    studies,
    suite,
    survey,
    workload,
)
from perf.__main__ import main
from perf.case import DROP_IN, STEP, Case, engine_case
from xsplit._runtime import timing as _timing
from xsplit._runtime import trace
from xsplit._runtime.backends import torch_split
from xsplit_build import ROOT

SMALL = xsplit.GqaShape(4, 2, 64, torch.bfloat16)
CASES = (
    Case("qwen3-b1-4k", suite.QWEN3, (4096,)),
    Case("ragged", SMALL, (900, 70), q_len=2),
    Case("mla", xsplit.MlaShape(4, torch.bfloat16), (300,)),
    Case("v4-80+32", xsplit.SparseShape(8, "v4"), (80, 80), extra=32),
    Case("v32", xsplit.SparseShape(8, "v32"), (300,)),
    engine_case("mix", SMALL, (2, 900, 1), (1, 70, 20)).within("engine batches", "engine"),
)
PROJECTIONS = []


class ScriptedReplay:
    """Work takes less time the more it splits, and a rival's takes as long as one split.

    A projection takes 1000 us.
    """

    def __init__(self, work, calls=1):
        PROJECTIONS.clear()
        with xsplit.trace() as records:
            work()
        self.us = 10 + 100 / max((max(record.splits()) for record in records), default=1)
        if PROJECTIONS:
            self.us = 1000 + self.us * bool(records)

    def microseconds(self):
        return self.us


@pytest.fixture
def perf(monkeypatch, tmp_path):
    """Runs `python -m perf` on small cases, with its stored results in tmp_path/results."""
    changes = {
        gpu: {"current": lambda: torch.device("cpu"), "name": lambda: "Card", "wait": lambda: None},
        isolation: {"START_METHOD": "fork"},  # so that the child has these patches
        _timing: {"Replay": ScriptedReplay, "_MOST_LAYERS": 2, "_FEWEST_CALLS": 2},
        workload: {"_FEWEST_SLOTS": 256},
        projection: {"_HIDDEN": 8, "linear": lambda *_: PROJECTIONS.append(1)},
        random_shapes: {"ROUNDS": 0},
        scaling: {"_DECODES": 2, "_DECODE_KEYS": 70, "_CHUNKS": (5,), "_BATCHES": (7,)}
        | {"_LONG_KEYS": 200, "_NEW_BATCHES": 3},
        suite: {"SUITE": CASES},
        survey: {"_floor": lambda w, capture: ScriptedReplay(lambda: None)},
        rivals: {"RIVALS": [rival for rival in rivals.RIVALS if rival.name == "SDPA*"]},
        reports: {"RESULTS": tmp_path / "results"},
        model: {"Replay": ScriptedReplay, "LAYERS": 2, "HIDDEN": 32, "VOCABULARY": 64},
        studies: {"COUNTS": (1, 4), "_HOST_CALLS": 1, "_CLIFF_BASE": Case("", SMALL, (300,) * 2)}
        | {"_SHARING_REQUESTS": 4, "_SHARING_KEYS": 512, "_SHARED_KEYS": (0, 256)},
    }
    for module, values in changes.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    return lambda line: main([*line.split(), "--output", str(tmp_path)])


@pytest.fixture
def baseline(perf, tmp_path):
    assert perf("--update-baseline") == 0
    return reports.read(tmp_path / "results" / "survey-card.json", "survey")


def test_narrow_caches_are_timed_without_rivals(perf, monkeypatch, tmp_path):
    shapes = {
        "nvfp4": xsplit.GqaShape(4, 2, 64, torch.bfloat16, torch.uint8, 32),
        "mla": xsplit.MlaShape(4, torch.bfloat16, torch.float8_e4m3fn),
        "v41_fp4": xsplit.SparseShape(4, "v41_fp4"),
    }
    monkeypatch.setattr(
        suite, "SUITE", [Case(name, shape, (70,)) for name, shape in shapes.items()]
    )
    assert perf("survey") == 0
    cases = reports.read(tmp_path / "survey-card.json", "survey")["cases"]
    assert [case["bytes"] // 70 for case in cases.values()] == [108, 576, 288]
    assert all(len(case["results"]) == 3 for case in cases.values())


def test_a_survey_says_when_it_has_no_baseline(perf, tmp_path, capsys):
    assert perf("--only qwen3") == 0
    assert "Card has no baseline" in capsys.readouterr().out
    report = reports.read(tmp_path / "survey-card.json", "survey")
    results = report["cases"]["qwen3-b1-4k"]["results"]
    assert list(results) == ["floor", "xsplit", "xsplit, pin", "SDPA*"]
    assert 0 < results["SDPA*"]["error"] < 1e-2 and results["xsplit"]["backend"] == "torch"
    assert report["command"] == "python -m perf survey --only qwen3"


def test_one_forced_split_fails_the_regression_check(perf, baseline, capsys):
    assert list(baseline["cases"]) == [case.name for case in CASES]
    assert perf("--only qwen3") == 0
    assert perf("--only qwen3 --num-splits 1") == 1
    assert "qwen3-b1-4k: xsplit takes 1.00x the floor, up from" in capsys.readouterr().out


def test_the_projections_time_is_taken_off(baseline):
    results = baseline["cases"]["engine-mix"]["results"]
    assert list(results) == ["floor", "xsplit", "xsplit, pin"], "no unpaged rival serves engines"
    assert 10 < results["xsplit"]["us"] < 110


def test_a_survey_records_the_kernels_that_trace_saw(perf, tmp_path, monkeypatch):
    record = trace.CallRecord
    seen = ("tall", "merge")  # neither is the plan's
    monkeypatch.setattr(trace, "CallRecord", lambda *a, **k: replace(record(*a, **k), kernels=seen))
    assert perf("--only ragged") == 0
    report = reports.read(tmp_path / "survey-card.json", "survey")
    assert report["cases"]["ragged"]["results"]["xsplit"]["kernel"] == "tall + merge"


def test_steps_append_what_they_attend_to(perf, tmp_path, monkeypatch):
    case = Case("small", SMALL, (70, 70), q_len=2)
    monkeypatch.setattr(suite, "SUITE", [case.within(STEP, "step"), case.within(DROP_IN, "drop")])
    assert perf("--only step") == 0
    cases = reports.read(tmp_path / "survey-card.json", "survey")["cases"]
    assert list(cases["drop-small"]["results"]) == ["floor", "xsplit"]
    assert all(0 < each["results"]["xsplit"]["error"] < 3e-3 for each in cases.values())


def test_random_shapes_follow_their_seed(perf, tmp_path, monkeypatch):
    monkeypatch.setattr(random_shapes, "ROUNDS", 1)
    monkeypatch.setattr(random_shapes, "_log_uniform", lambda draw, low, high: low)
    assert random_shapes.cases(1) == random_shapes.cases(1)
    assert [c.shape for c in random_shapes.cases(1)] != [c.shape for c in random_shapes.cases(2)]
    assert perf("--only any --seed 5") == 0
    cases = reports.read(tmp_path / "survey-card.json", "survey")["cases"]
    assert list(cases) == [case.name for case in random_shapes.cases(5)]


def test_a_version_1_baseline_is_compared_where_it_can_be(baseline):
    old = reports.read(ROOT / "tests" / "perf" / "survey-version-1.json", "survey")
    report = copy.deepcopy(old) | {"version": 2}
    report["cases"]["engine-mix"] = baseline["cases"]["engine-mix"]
    result = report["cases"]["qwen3-b1-512"]["results"]["xsplit"]
    result["kernel"] += " + merge"
    assert old["version"] == 1 and not regression.slowdowns(report, old)
    result["us"] *= 1.5
    assert "qwen3-b1-512: xsplit takes" in regression.slowdowns(report, old)[0]


def test_each_published_survey_passes_against_itself():
    surveys = [reports.read(path, "survey") for path in reports.RESULTS.glob("survey-*.json")]
    assert surveys and not any(regression.slowdowns(survey, survey) for survey in surveys)


def test_what_counts_as_a_regression(baseline):
    def changed(names, factor=1.0, **fields):
        report = copy.deepcopy(baseline)
        for name in names:
            result = report["cases"]["mla"]["results"][name]
            result.update(fields, us=result["us"] * factor)
        return report

    def complaints(report, stored=baseline):
        return " ".join(regression.slowdowns(report, stored))

    assert "mla: xsplit takes" in complaints(changed(["xsplit"], 1.06))
    assert "mla: xsplit, pin takes" in complaints(changed(["xsplit, pin"], 1.06))
    assert not complaints(changed(["xsplit"], 1.04))
    assert not complaints(changed(["xsplit"], 1.06, noise=0.02))
    assert not complaints(changed(["floor", "xsplit", "xsplit, pin"], 1.5)), "a slower card"
    assert "the baseline records" in complaints(changed(["xsplit"], kernel="another"))
    assert "the baseline records" in complaints(*[changed(["xsplit"], schedule=None)] * 2)
    assert "cannot be compared" in complaints(baseline, baseline | {"cases": {}})
    with pytest.raises(PerfError, match="Another"):
        complaints(baseline | {"device": "Another"})


def test_a_wrong_result_is_not_timed_or_stored(perf, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch_split, "merge_states", lambda outs, lses: (outs[0], lses[0]))
    assert perf("--update-baseline") == 1
    assert "qwen3-b1-4k: xsplit failed: GateFailure" in capsys.readouterr().out
    report = reports.read(tmp_path / "survey-card.json", "survey")
    assert list(report["cases"]["qwen3-b1-4k"]["results"]) == ["floor", "SDPA*"]
    assert not (tmp_path / "results").exists()


def spoil_the_device(w):
    gpu.current = None
    raise RuntimeError("an illegal memory access")


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (lambda w: 1 / 0, "ZeroDivisionError"),
        (lambda w: lambda layer: w.q, "its output is off"),
        (lambda w: os._exit(9), "it ended the process"),
        (spoil_the_device, "an illegal memory access"),
    ],
    ids=["refuses", "is wrong", "crashes", "faults"],
)
def test_a_failing_rival_loses_nothing_else(prepare, reason, perf, tmp_path):
    rivals.RIVALS.insert(0, rivals.Rival("XQA", "decode", "torch", prepare))
    assert perf("--only gqa") == 0
    report = reports.read(tmp_path / "survey-card.json", "survey")
    assert [len(case["results"]) for case in report["cases"].values()] == [4, 3]
    assert [reason in failures["XQA"] for failures in report["left_out"].values()] == [True] * 2


def test_a_job_that_crashes_loses_only_itself(perf):
    found = list(
        isolation.outcomes([lambda _: {"a": 1}, lambda _: os._exit(9), lambda _: {"c": 3}])
    )
    assert [outcome.record for outcome in found] == [{"a": 1}, None, {"c": 3}]
    assert [list(outcome.failures) for outcome in found] == [[], [isolation.WHOLE], []]


def test_a_child_that_cannot_start_ends_the_run(perf, tmp_path):
    found = list(isolation.outcomes([partial(dict)] * 2, kernels=tmp_path / "nowhere"))
    assert [outcome.record for outcome in found] == [None, None]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--only nothing", "matches no case"),
        ("--only (", "not a regular expression"),
        ("--only mla --update-baseline", "a whole run"),
        ("--seed 1 --update-baseline", "a whole run"),
        ("--baseline LICENSE", "not a stored survey report"),
    ],
)
def test_mistakes_get_a_message(line, message, perf, capsys):
    assert perf(line) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_reports_become_the_pages(perf, baseline, tmp_path):
    assert perf("model --contexts 128 1024 --batches 1 2") == 0
    assert perf(f"studies --only {' '.join(studies.STUDIES.keys() - {'table_width'})}") == 0
    step = reports.read(tmp_path / "model-card-tuned.json", "model")["cases"][
        "batch 2, context 128"
    ]
    assert step["total"]["partial"] and list(step["breakdown"]["expert routing"]) == ["reason"]
    assert sum(part.get("us", 0) for part in step["breakdown"].values()) == round(
        step["total"]["us"]
    )
    baseline["cases"]["qwen3-b1-4k"]["results"]["xsplit"]["us"] = 220
    reports.write(tmp_path / "survey-card.json", "survey", baseline)

    times = {"sm90": 10, "sm80twin": 12.5, "sm100twin": 10, "sm120twin": 10}
    setup = {key: baseline[key] for key in baseline.keys() - {"format", "version"}}
    reports.write(tmp_path / "twins-card.json", "twins", setup | {"cases": {"b1": times}})

    root = tmp_path / "root"
    shutil.copytree(ROOT / "docs", root / "docs", ignore=shutil.ignore_patterns("plots"))
    shutil.copy(ROOT / "README.md", root)
    assert main(["page", "--results", str(tmp_path), "--root", str(root)]) == 0
    text = (root / "docs" / "performance.md").read_text("utf-8")
    assert "slower than the best rival in: qwen3-b1-4k (0.50x)." in text
    assert "No report" not in text and "| sm80twin | 1.25x |" in text
    assert text.count("does not have this study") == 1 and "| 5, pin | " in text
    assert "Only one GPU has been timed." in text
    assert "slower in 1 of the 6 cases" in (root / "README.md").read_text("utf-8")
    pictures = list(root.glob("docs/plots/*.png"))
    assert len(pictures) == 4 and all(f"(plots/{path.name})" in text for path in pictures)


def test_the_pages_show_the_stored_reports():
    for path, text in page.current_pages(ROOT, page.stored_reports(reports.RESULTS)).items():
        assert path.read_text("utf-8") == text, "run `python -m perf page`"
