"""Triton's AMD code in the same emulator.

Another compiler chose these instructions and lane layouts, so a misreading of the instruction set
that the emulator shared with the native kernels would fail here.
"""

from dataclasses import replace

import pytest
from emulator.cases import CPU, check_variant, every_target, gate_cases, split_variants

from xsplit._gate import Dense, Subject
from xsplit._spec.targets import TARGETS
from xsplit._spec.variants.triton import merge_variants

pytestmark = pytest.mark.slow
pytest_plugins = ["emulator.fixtures"]

TRITON = Subject("triton", CPU, ({"policy": "tuned"}, {"policy": "per_token"}))
# Cases whose kernels are in neither wheel, or in only one.
NEED_THE_JIT = (
    "float8|fp8|long-sum|width|unaligned|plain-(h|d512)|tree-mask|-distance|rel-bias-float32"
)
NARROW = (
    r"^(?!write).*/narrow/(.*every-(value|key)|v41-every|v41-fnuz|v41_fp4\+v41-h5|nvfp4-packed)"
)
MANY_HEADS = "-h(64|128)"  # only more blocks of the same kernel


@pytest.fixture
def no_jit(monkeypatch):
    """The backend refuses to compile under this variable, so what runs is from the wheel."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@every_target
@pytest.mark.parametrize(
    "case", gate_cases("triton", f"^(?!.*({NEED_THE_JIT}|{MANY_HEADS})).*/(exact|random)/", 5500)
)
def test_gate_case(emulate, no_jit, target, case):
    driver = emulate(target)
    case.run(TRITON)
    assert driver.launched or "capacity" in case.name


@every_target
@pytest.mark.parametrize(
    "case",
    gate_cases("triton", "/extreme/(?!.*(float8|tiny|plain)).*-(g5|h5)$", 5500, needs_gpu=True),
)
def test_extreme_case(emulate, no_jit, unchecked, target, case):
    driver = emulate(target)
    case.run(TRITON)
    assert driver.launched


@every_target
@pytest.mark.parametrize("case", gate_cases("triton", NARROW, 5500))
def test_narrow_case(emulate, no_jit, target, case):
    driver = emulate(target)
    case.run(TRITON)
    assert driver.launched


@every_target
def test_tiny_weights(emulate, no_jit, target):
    (case,) = gate_cases("triton", "/tiny-weights-float16-d64-g5$", 40000)
    emulate(target)
    assert case.values[0].run(TRITON) > 0


@pytest.mark.parametrize(("target", "variant"), split_variants("triton"))
def test_every_variant_splits_and_matches_the_reference(emulate, no_jit, target, variant):
    check_variant(emulate(target), variant)


@every_target
def test_every_merge_kernel(emulate, no_jit, target):
    driver = emulate(target)
    settings = tuple({"policy": "pin", "num_splits": 2**n} for n in range(1, 9))
    replace(TRITON, settings=settings).against_reference(Dense((2000,), 4, 1, 64).build(CPU))
    merges = merge_variants(TARGETS[target])
    assert len(set(driver.launched[1::2])) == len(merges)


@every_target
def test_a_kernel_compiled_on_first_use(emulate, target):
    driver = emulate(target)
    spec = Dense((400, 9), dim=80, q_len=3, window=300, bias_extent=20, alibi=True)
    TRITON.against_reference(spec.build(CPU))
    assert driver.launched
