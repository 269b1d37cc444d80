"""Seeded random shapes and options, on the torch backend and on the GPU's own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xsplit
from xsplit._gate import Dense, Mla, Sparse, Subject, assert_close
from xsplit._runtime import dispatch as _dispatch
from xsplit._runtime import drivers as _drivers
from xsplit._spec.formats import FP8_DTYPES, HALF_DTYPES

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
devices = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
lengths = st.one_of(st.integers(0, 70), st.integers(0, 700))
index_dtypes = st.sampled_from([torch.int32, torch.int64])
split_settings = st.one_of(
    st.fixed_dictionaries({"policy": st.sampled_from(["tuned", "pin", "per_token"])}),
    st.fixed_dictionaries(
        {
            "num_splits": st.one_of(
                st.integers(1, 256),
                st.builds(xsplit.SplitConfig, st.integers(1, 300), st.integers(1, 9)),
            )
        }
    ),
)


def per_request(values, batch):
    return st.tuples(*[values] * batch)


@st.composite
def paging(draw):
    batch = draw(st.integers(1, 5))
    ragged = per_request(st.integers(0, 5), batch).filter(any)
    return {
        "lens": draw(per_request(lengths, batch)),
        "dtype": draw(st.sampled_from(HALF_DTYPES)),
        "q_len": draw(st.one_of(st.none(), st.integers(1, 9), ragged)),
        "page": draw(st.sampled_from([1, 3, 16, 64, 544])),
        "table": draw(st.sampled_from(["rows", "flat", "none"])),
        "layout": draw(st.sampled_from(["plain", "head-major", "packed", "unaligned"])),
        "index_dtype": draw(index_dtypes),
        "causal": draw(st.booleans()),
    }


@st.composite
def dense_specs(draw):
    common, kv_heads = draw(paging()), draw(st.integers(1, 3))
    by_distance = {
        "window": draw(st.none() | st.integers(1, 400)),
        "bias_extent": draw(st.sampled_from([0, 0, 1, 90])),
        "alibi": draw(st.booleans()),
    }
    return Dense(
        **common,
        **({"tree": True} if draw(st.integers(0, 3)) == 0 else by_distance),
        q_heads=kv_heads * draw(st.integers(1, 17)),
        kv_heads=kv_heads,
        dim=draw(st.sampled_from([64, 128, 256])),
        kv_dtype=draw(st.none() | st.sampled_from(FP8_DTYPES)),
        starts=draw(st.none() | per_request(lengths, len(common["lens"]))),
        softcap=draw(st.none() | st.floats(0.5, 50)),
        sinks=draw(st.booleans()),
        scales=draw(st.sampled_from(["", "numbers", "tensors", "heads"])),
    )


@st.composite
def sparse_specs(draw):
    rows, format = draw(st.integers(1, 4)), draw(st.sampled_from(["v4", "v32", "plain"]))
    fp8 = st.sampled_from(["e4m3fn"] if format == "plain" else ["e4m3fn", "e4m3fnuz"])
    return Sparse(
        draw(per_request(lengths, rows)),
        draw(st.none() | per_request(lengths, rows)),
        heads=draw(st.integers(1, 128)),
        format=format,
        plain_dim=draw(st.sampled_from([512, 576])),
        lists=draw(st.sampled_from(["lengths", "flat", "padded"])),
        pages=draw(per_request(st.sampled_from([1, 2, 7, 64]), 2)),
        fp8=draw(per_request(fp8, 2)),
        aligned=draw(st.booleans()),
        skipped=draw(st.sampled_from([0.0, 0.3])),
        sinks=draw(st.booleans()),
        index_dtype=draw(index_dtypes),
    )


mla_specs = st.builds(
    lambda common, heads: Mla(**common, q_heads=heads), paging(), st.integers(1, 128)
)


@devices
@pytest.mark.parametrize(
    "specs", [dense_specs(), mla_specs, sparse_specs()], ids=["decode", "mla", "sparse"]
)
@seeded
@given(data=st.data(), setting=split_settings)
def test_any_call_matches_the_reference(where, specs, data, setting):
    device = torch.device(where)
    backend = "torch" if where == "cpu" else _dispatch.native_name(_drivers.facts_for(device))
    call = data.draw(specs).build(device)
    got = Subject(backend, device).run(call, **setting)
    assert_close(got.pair, call.reference(), call.tolerance)
