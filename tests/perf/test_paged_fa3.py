"""The call of vLLM's FlashAttention-3, against a stand-in that has its operators' schemas."""

import sys

import pytest
import torch

import xsplit
from perf import PerfError, gpu, paged_fa3, workload
from perf.case import Case, engine_case, gqa_shape


def typed(kind, names):
    return ", ".join(f"{kind} {name}" for name in names.split())


SCHEMAS = {
    "get_scheduler_metadata": (
        typed("int", "batch_size max_seqlen_q max_seqlen_k num_heads num_heads_k"),
        "int headdim, int headdim_v, ScalarType qkv_dtype, Tensor seqused_k",
        typed("Tensor?", "cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q leftpad_k"),
        "int? page_size, int max_seqlen_k_new, bool is_causal",
        "int window_size_left, int window_size_right, bool has_softcap, int num_splits",
        "bool? pack_gqa, int sm_margin",
    ),
    "fwd": (
        typed("Tensor", "q k v"),
        typed("Tensor?", "k_new v_new q_v out cu_seqlens_q cu_seqlens_k cu_seqlens_k_new"),
        "Tensor? seqused_q, Tensor? seqused_k, int? max_seqlen_q, int? max_seqlen_k",
        typed("Tensor?", "page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary"),
        typed("Tensor?", "q_descale k_descale v_descale"),
        "float softmax_scale, bool is_causal, int window_size_left, int window_size_right",
        "float softcap, bool is_rotary_interleaved, Tensor? scheduler_metadata, int num_splits",
        "bool? pack_gqa, int sm_margin, Tensor? s_aux, int cp_world_size, int cp_rank",
        "Tensor? cp_tot_seqused_k",
    ),
}


def forward(*values):
    names = [part.split()[1] for part in ", ".join(SCHEMAS["fwd"]).split(", ")]
    given = dict(zip(names, values, strict=True))
    q, k, v = (given[name] for name in "qkv")
    rest = given["seqused_k"], given["page_table"]
    options = {"cu_seqlens_q": given["cu_seqlens_q"], "max_q_len": given["max_seqlen_q"]}
    options |= {"scale": given["softmax_scale"], "causal": given["is_causal"]}
    if given["q_v"] is None:
        return [xsplit.decode(q, k, v, *rest, **options)]
    q, latents = torch.cat([given["q_v"], q], -1), torch.cat([v, k], -1)[:, :, 0]
    return [xsplit.mla_decode(q, latents, *rest, **options)]


@pytest.fixture
def bare_vllm(monkeypatch, tmp_path):
    """A folder on the path that holds the library and nothing else of vLLM."""
    file = tmp_path / "vllm" / "vllm_flash_attn" / "_vllm_fa3_C.abi3.so"
    file.parent.mkdir(parents=True)
    file.touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(gpu, "current", lambda: torch.device("cpu"))
    monkeypatch.setattr(workload, "cold_layers", lambda size: 2)
    library = torch.library.Library("_vllm_fa3_C", "FRAGMENT")

    def load(path):
        assert path == file
        for name, result, function in (
            ("fwd", "Tensor[]", forward),
            ("get_scheduler_metadata", "Tensor", lambda *_: torch.zeros(1)),
        ):
            library.define(f"{name}({', '.join(SCHEMAS[name])}) -> {result}")
            library.impl(name, function, "CPU")

    monkeypatch.setattr(torch.ops, "load_library", load)
    paged_fa3._operators.cache_clear()
    yield file
    paged_fa3._operators.cache_clear()
    library._destroy()


@pytest.mark.parametrize(
    "case",
    [
        Case("drafts", gqa_shape(4, 2, 64), (90, 20), q_len=3),
        Case("mla", xsplit.MlaShape(4, torch.bfloat16), (90, 20), q_len=2),
        engine_case("engine", gqa_shape(4, 2, 64), (2, 50, 1), (1, 70, 30)),
    ],
    ids=lambda case: case.name,
)
def test_it_computes_the_case(case, bare_vllm):
    w = workload.Workload(case)
    assert 0 < w.error(paged_fa3.contender(32, w)) < 5e-3


def test_a_vllm_without_the_library_is_named(bare_vllm):
    bare_vllm.unlink()
    with pytest.raises(PerfError, match="has no vllm_flash_attn"):
        paged_fa3.contender(0, workload.Workload(Case("", gqa_shape(4, 2, 64), (9,))))
