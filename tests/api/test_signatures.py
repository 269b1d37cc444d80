"""A remembered call must never serve tensors of another layout."""

import inspect

import pytest
import torch

import xsplit
from xsplit import _api
from xsplit._problem.arguments import OPERATORS, SPARSE_FIELDS
from xsplit._problem.prefixes import PREFIX_FIELDS
from xsplit._runtime.call import COMMON
from xsplit._runtime.call_cache import SignatureCache
from xsplit._spec.operators import argument_name

BASE = torch.zeros(64)[:32].view(4, 8)


@pytest.mark.parametrize(
    "other",
    [
        (BASE[:3],),
        (BASE.t().contiguous().t(),),
        (BASE.view(torch.int32),),
        (BASE[None],),
        (BASE.as_strided((4, 8), (8, 1), 1),),
        (BASE.to("meta"),),
        (BASE.clone().requires_grad_(),),
        (BASE, BASE),
    ],
    ids=["shape", "strides", "dtype", "rank", "alignment", "device", "grad", "count"],
)
def test_each_layout_has_its_own_entry(other):
    cache = SignatureCache()
    first = cache.get((), (BASE,), object)[0]
    second = cache.get((), other, object)[0]
    assert second is not first
    for _ in range(2):
        assert cache.get((), (BASE.clone(),), object)[0] is first
    assert cache.get((), other, object)[0] is second


def test_a_tensor_that_is_reshaped_in_place_is_seen_anew():
    cache, tensor = SignatureCache(), BASE.clone()
    first = cache.get((), (tensor,), object)[0]
    assert cache.get((), (tensor.t_(),), object)[0] is not first


@pytest.mark.parametrize(("plain", "slot"), [((), [1.0]), (([],), BASE)], ids=["list", "no hash"])
def test_what_cannot_be_compared_is_not_remembered(plain, slot):
    cache = SignatureCache()
    assert cache.get(plain, (slot,), object)[0] is not cache.get(plain, (slot,), object)[0]


@pytest.mark.parametrize("name", OPERATORS)
def test_every_argument_reaches_its_own_row(name, monkeypatch):
    function, operator = getattr(xsplit, name), OPERATORS[name]
    parameters = inspect.signature(function).parameters
    passed = {parameter: object() for parameter in parameters}
    fields = {field: object() for field in SPARSE_FIELDS if "main" in parameters}
    monkeypatch.setattr(_api, "sparse_fields", lambda main, extra: tuple(fields.values()))
    if "prefixes" in parameters:
        fields = {field: object() for field in PREFIX_FIELDS}
        monkeypatch.setattr(_api, "prefix_fields", lambda words: (words, *fields.values()))
    monkeypatch.setattr(_api, "_run", lambda *arguments: arguments)
    binding, arguments, _, _ = function(**passed)
    assert dict(zip(binding.names, arguments, strict=True)) == passed | fields
    rows = {argument_name(name, row.name) for row in operator.operands + operator.settings}
    assert set(binding.names) - {"main", "extra"} == {*rows, *COMMON, "out", "plan"}
    for row in operator.settings:
        assert row.name not in parameters or parameters[row.name].default == row.default
