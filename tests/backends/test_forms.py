"""The form that a call takes, and that the gate reaches them all."""

from dataclasses import replace

import pytest
import torch
from fake_gpus import Machine

import xsplit
from xsplit._gate import Dense, Sparse, Subject, forms
from xsplit._gate.forests import search
from xsplit._planning.choices import Options
from xsplit._planning.explain import explain
from xsplit._spec.targets import NAMED_DEVICES, TARGETS
from xsplit._spec.variants import variants

CPU = torch.device("cpu")
DENSE = Dense((3000, 40))


@pytest.fixture
def machine(monkeypatch, tmp_path, fresh_dispatch):
    return Machine(monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("spec", "options", "kernel"),
    [
        (DENSE, {}, "decode_bfloat16_d128_r8_plain"),
        (replace(DENSE, table="flat", window=100, sinks=True), {}, "decode_bfloat16_d128_r8_plain"),
        (DENSE, {"num_splits": 1}, "decode_bfloat16_d128_r8_plain"),
        (DENSE, {"policy": "pin"}, "decode_bfloat16_d128_r8_fixed"),
        (DENSE, {"num_splits": xsplit.StepTable({512: 2}, 8)}, "decode_bfloat16_d128_r8"),
        (replace(DENSE, softcap=9.0), {}, "decode_bfloat16_d128_r8"),
        (replace(DENSE, starts=(5, 0)), {}, "decode_bfloat16_d128_r8"),
        (replace(DENSE, layout="unaligned"), {}, "decode_bfloat16_d128_r8"),
        (replace(DENSE, q_len=(200, 1)), {}, "decode_wgmma_bfloat16_d128_r128_passes"),
        (Sparse((900,), heads=8, format="v41"), {}, "sparse_v41_d512_r8_plain"),
        (Sparse((900,), heads=8, format="v41_fp4"), {}, "sparse_v41_d512_r8_fp4"),
        (Sparse((900,), heads=8, lists="flat"), {}, "sparse_v4_d512_r8"),
    ],
)
def test_a_call_takes_the_form_that_suits_it(spec, options, kernel, machine):
    machine.plug("sm_90", 132), machine.install("sm90")
    _, record = Subject("cuda", CPU).launch(spec.build(CPU), **options)
    assert record.kernels[0] == kernel


def test_a_line_that_could_pass_32_bits_takes_the_general_form():
    shape, tuned = xsplit.GqaShape(8, 2, 128, torch.bfloat16), Options("tuned", None, None)
    kernels = [
        explain(NAMED_DEVICES["H100"], shape, tuned, [9] * batch, max_keys=2**24).launch.steps[0]
        for batch in (2000, 2100)
    ]
    assert [step.variant.form for step in kernels] == ["plain", "general"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sm80", "sm90", "sm100"])
def test_the_gate_reaches_every_form(name, machine):
    target, subject, launched = TARGETS[name], Subject("cuda", CPU), set()
    machine.plug(target.arch, 132), machine.install(name)

    def launch(own, call, **setting):
        launched.update(own.launch(call, plan=own.plan(call, **setting))[1].kernels)

    for case, base in zip(forms.cases(), forms.specs().values(), strict=True):
        if case.skip_reason(subject):
            continue
        for own, spec, policy in forms.trials(base, subject):
            launch(own, spec.build(CPU), policy=policy)
            launch(own, forms.in_general_form(spec).build(CPU), policy=policy)
        for own, forest in forms.forests(base, subject):
            call = forest.build(CPU)
            launch(own, call.changed(prefixes=search(replace(own, backend="torch"), call)))
    assert {v.name for v in variants(target, "cuda") if "merge" not in v.name} - launched == set()
