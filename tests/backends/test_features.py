"""A kernel is never given a call that sets a feature it does not declare."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fake_gpus import Machine

import xsplit
from xsplit._eager import attention
from xsplit._gate import Dense, Sparse
from xsplit._planning import kernels
from xsplit._spec.operators import FEATURES
from xsplit._spec.variants.variant import KernelKey, Variant

pytestmark = pytest.mark.filterwarnings("error::xsplit.FallbackWarning")
CPU = torch.device("cpu")
SETS = {
    "softcap": Dense((3000,), softcap=5.0),
    "window": Dense((3000,), window=100),
    "sinks": Dense((3000,), sinks=True),
    "cu_seqlens_q": Dense((3000,), q_len=(1,)),
}


@pytest.fixture
def withdraw(monkeypatch, tmp_path, fresh_dispatch):
    """On a fake H100, takes a feature from some of the native kernels."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    machine, whole = Machine(monkeypatch, tmp_path), kernels.native_variants
    gpu = machine.plug("sm_90")
    machine.install("sm90")

    def withdraw(feature, names=lambda name: True):
        def table(target):
            return {
                name: replace(v, features=tuple(f for f in v.features if f != feature))
                if names(name)
                else v
                for name, v in whole(target).items()
            }

        monkeypatch.setattr(kernels, "native_variants", table)
        fresh_dispatch()
        return gpu

    return withdraw


def served(spec, **options):
    call = spec.build(CPU)
    with xsplit.trace() as records:
        getattr(xsplit, call.operator)(**call.arguments, **options)
    return records[0]


def plan_for(spec, **options):
    return xsplit.plan(spec.build(CPU).checked()[0].shape, max_rows=4, device=CPU, **options)


@pytest.mark.parametrize("feature", SETS)
@pytest.mark.parametrize("planned", [False, True])
def test_another_kernel_takes_the_call(withdraw, feature, planned):
    spec = SETS[feature]
    usual = served(spec).kernel
    withdraw(feature, lambda name: name == usual)
    options = {"plan": plan_for(spec)} if planned else {}
    record = served(spec, **options)
    assert record.backend == "cuda" and record.kernel != usual
    assert served(Dense((3000,)), **options).kernel == usual


@pytest.mark.parametrize("feature", SETS)
def test_another_backend_takes_the_call(withdraw, feature):
    withdraw(feature)
    with pytest.warns(xsplit.FallbackWarning, match=f"do not honour {feature}"):
        assert served(SETS[feature]).backend == "triton"
    assert served(Dense((3000,))).backend == "cuda"


@pytest.mark.parametrize(
    ("feature", "spec", "named"),
    [("softcap", SETS["softcap"], "softcap"), ("extra", Sparse((9,), (2,)), "extra.cache")],
)
def test_a_plan_or_a_named_backend_refuses_by_name(withdraw, feature, spec, named):
    gpu = withdraw(feature)
    for options in ({"backend": "cuda"}, {"plan": plan_for(spec)}):
        with pytest.raises(xsplit.BackendError, match=f"do not honour {named}"):
            served(spec, **options)
    assert not gpu.launched


def test_an_invariant_plan_does_not_change_family(withdraw):
    spec = Sparse((9,), (2,))
    plan = plan_for(spec, policy="pin")
    family = next(kernel.family for kernel in plan.kernels if kernel.name == plan.kernel)
    own = {kernel.name for kernel in plan.kernels if kernel.family == family}
    assert len(own) < len(plan.kernels)
    withdraw("extra", own.__contains__)
    with pytest.raises(xsplit.BackendError, match="do not honour extra"):
        served(spec, plan=plan)


@pytest.mark.parametrize("features", [(), ("soft_cap",)])
def test_a_split_kernel_must_declare_features_that_exist(features):
    key = KernelKey("decode", "float16", "float16", 64, 64)
    with pytest.raises(ValueError, match="declare"):
        Variant("new", "cuda", "new.cu", 128, 1, serves=(key,), features=features)


def test_the_reference_reads_every_feature():
    source = Path(attention.__file__).read_text()
    read = {f for f in FEATURES if f"given.{f}" in source or f"problem.{f}" in source}
    assert read == FEATURES - {"prefixes"}  # a hint, which changes no meaning
