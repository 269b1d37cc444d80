"""Both engines generate under CUDA graphs, on small models with random weights."""

import checkpoints
import pytest
import runs

pytestmark = pytest.mark.gpu

DRAFTS, NEW_TOKENS = 3, 24
GRAPHS = {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32]}
OPTIONS = {
    "vllm": {
        "max_model_len": 2048, "max_num_seqs": 8, "max_num_batched_tokens": 512,
        "gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 256 << 20,
        "kernel_config": {"enable_flashinfer_autotune": False},
        "compilation_config": GRAPHS | {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    },
    "sglang": {
        "context_length": 2048, "max_running_requests": 8, "chunked_prefill_size": 512,
        "mem_fraction_static": 0.9, "max_total_tokens": 16384, "enable_mixed_chunk": True,
        "cuda_graph_bs_decode": [2, 8], "disable_prefill_cuda_graph": True,
    },
}  # fmt: skip
# SGLang's FlashAttention is a large package of its own. MLA takes Triton unasked.
TRITON = {"prefill_attention_backend": "triton"}
VLLM_NGRAM = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_min": 1}
SGLANG_NGRAM = {
    "speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": DRAFTS + 1,
    "speculative_attention_mode": "decode", "enable_mixed_chunk": False,
}  # fmt: skip

# The model, the engine's options, and what some call in a replayed graph must have had.
CASES = {
    "vllm-fp8": ("gqa", {"kv_cache_dtype": "fp8"}, "torch.float8_e4m3fn"),
    "vllm-sinks": ("sinks", {}, "sinks"),
    "vllm-mla": ("mla", {}, "mla_decode"),
    "vllm-mla-fp8": ("mla", {"kv_cache_dtype": "fp8"}, "torch.float8_e4m3fn"),
    "vllm-sparse": ("sparse", {"kv_cache_dtype": "fp8_ds_mla"}, "sparse_decode"),
    "vllm-ngram": (
        "gqa",
        {"speculative_config": VLLM_NGRAM | {"prompt_lookup_max": 3}},
        DRAFTS + 1,
    ),
    "vllm-compiled": ("gqa", {"compilation_config": GRAPHS}, "decode"),
    "sglang-fp8": ("gqa", TRITON | {"kv_cache_dtype": "fp8_e4m3"}, "torch.float8_e4m3fn"),
    "sglang-sinks": ("sinks", TRITON, "sinks"),
    "sglang-mla": ("mla", {}, "mla_decode"),
    "sglang-mla-fp8": ("mla", {"kv_cache_dtype": "fp8_e4m3"}, "torch.float8_e4m3fn"),
    "sglang-ngram": ("gqa", TRITON | SGLANG_NGRAM, "draft_mask"),
}


def replayed(result):
    return [call for call in result.calls if call["replayed"]]


@pytest.mark.parametrize("case", CASES)
def test_generation_in_graphs(case, tmp_path):
    engine, (kind, options, sign) = case.split("-")[0], CASES[case]
    model = checkpoints.make(kind, tmp_path / "model", engine)
    prompts = checkpoints.random_prompts(1500)
    # The second time the prompts are cached, and SGLang's drafts come from the first outputs.
    # Only long prompts are left then: vLLM replays a graph only if it finds drafts for all.
    batches = prompts, prompts[2:]
    rounds = [runs.batch(some, new_tokens=NEW_TOKENS) for some in batches]
    _, results = runs.generate(
        engine, "cuda", model.folder, tmp_path, OPTIONS[engine] | options, rounds
    )
    gap = max(model.gap(some, result.tokens) for some, result in zip(batches, results, strict=True))
    calls = [call for result in results for call in replayed(result)]
    print(f"{case}: gap {gap:.3f}, {len(calls)} replayed calls")
    assert gap <= (checkpoints.MAX_FP8_GAP if "kv_cache_dtype" in options else checkpoints.MAX_GAP)
    assert {call["backend"] for call in calls} == {"cuda"}
    assert any(sign in (c["operator"], c["cache"], c["q_len"], *c["options"]) for c in calls)
    assert any(results[1].cached)


@pytest.mark.parametrize("engine", OPTIONS)
def test_graphs_read_a_shared_prompt_once(engine, tmp_path):
    """The prompt is long enough that sharing it pays on a GPU."""
    model = checkpoints.make("gqa", tmp_path / "model", engine)
    prompts = checkpoints.prompts_with_one_start(8, 4096)
    own = {"vllm": {"max_model_len": 8192}, "sglang": TRITON | {"context_length": 8192}}[engine]
    rounds = [runs.batch(prompts[:1], new_tokens=1), runs.batch(prompts, new_tokens=NEW_TOKENS)]
    _, (_, result) = runs.generate(
        engine, "cuda", model.folder, tmp_path, OPTIONS[engine] | own, rounds
    )
    gap = model.gap(prompts, result.tokens)
    print(f"{engine}-shared: gap {gap:.3f}")
    assert gap <= checkpoints.MAX_GAP
    assert max(call["shared_keys"] for call in replayed(result)) == 4096


def test_vllm_gives_the_same_bits_alone_and_in_a_batch(tmp_path):
    model = checkpoints.make("gqa", tmp_path / "model", "vllm")
    prompts = checkpoints.random_prompts(1500)
    rounds = [runs.batch(some, logprobs=True) for some in (prompts, *([p] for p in prompts))]
    options = OPTIONS["vllm"] | {"enable_prefix_caching": False}
    _, (together, *alone) = runs.generate(
        "vllm", "cuda", model.folder, tmp_path, options, rounds, {"VLLM_BATCH_INVARIANT": "1"}
    )
    splits = max(call["splits"] for call in replayed(together))
    print(f"vllm-invariant: up to {splits} splits in a replayed call")
    assert together.logprobs == [result.logprobs[0] for result in alone]
    assert {len(steps) for steps in together.logprobs} == {rounds[0]["new_tokens"]}
    assert model.gap(prompts, together.tokens) <= checkpoints.MAX_GAP
    assert {(call["backend"], call["policy"]) for call in together.calls} == {("cuda", "per_token")}
    assert splits > 1
