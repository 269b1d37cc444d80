"""Both engines generate through the installed plugins, on xsplit's torch backend."""

import sys
import time

import checkpoints
import pytest
import requests
import runs
import transformers

CHUNK = 48
OPTIONS = {
    "vllm": {
        "enforce_eager": True, "max_model_len": 512, "block_size": 16, "max_num_seqs": 8,
        "max_num_batched_tokens": CHUNK, "kv_cache_memory_bytes": 64 << 20,
        "enable_prefix_caching": True, "gpu_memory_utilization": 0.01,
    },
    "sglang": {
        "device": "cpu", "disable_cuda_graph": True, "disable_overlap_schedule": True,
        "max_total_tokens": 4096, "context_length": 512, "chunked_prefill_size": CHUNK,
        "enable_mixed_chunk": True, "max_running_requests": 8,
    },
}  # fmt: skip
ENGINES = pytest.mark.parametrize("engine", OPTIONS)
FP8 = {"kv_cache_dtype": "fp8"}  # of vLLM; SGLang stores fp8 on few CPUs
FACTS = " ".join(f"Shelf {shelf} holds {shelf + 2} books." for shelf in range(8))
QUESTIONS = ("Name a large ocean.", "Which planet is red?", "What do bees make?")


@pytest.fixture(scope="module")
def smollm():
    folder = checkpoints.fetch_smollm()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [
        [{"role": "system", "content": FACTS}, {"role": "user", "content": question}]
        for question in QUESTIONS
    ]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return checkpoints.pretrained(folder), tokenizer(["Water boils at", *texts]).input_ids


def check(engine, model, prompts, folder, options=(), bound=checkpoints.MAX_GAP):
    """Generates rightly, then with a fault. Gives the log and the right round's calls."""
    rounds = [runs.batch(prompts), runs.batch(prompts, fault=True)]
    options = OPTIONS[engine] | dict(options)
    log, (right, wrong) = runs.generate(engine, "cpu", model.folder, folder, options, rounds)
    gaps = model.gap(prompts, right.tokens), model.gap(prompts, wrong.tokens)
    print(f"gap {gaps[0]:.3f}, and {gaps[1]:.3f} with the fault")
    assert gaps[0] <= bound < gaps[1]
    assert max(map(len, prompts)) > CHUNK >= max(call["q_len"] for call in right.calls) > 1
    assert any(right.cached)
    assert {call["backend"] for call in right.calls} == {"torch"}
    return log, right.calls


@ENGINES
def test_a_real_model_passes_and_an_off_by_one_fails(engine, smollm, tmp_path):
    log, _ = check(engine, *smollm, tmp_path)
    assert log.count("on its torch backend") == 1


@pytest.mark.parametrize(
    ("engine", "options", "cache", "bound"),
    [
        ("vllm", FP8, "torch.float8_e4m3fn", checkpoints.MAX_FP8_GAP),
        ("sglang", {"page_size": 4}, "torch.bfloat16", checkpoints.MAX_GAP),
    ],
    ids=OPTIONS,
)
def test_windows_and_sinks(engine, options, cache, bound, tmp_path):
    model = checkpoints.make("sinks", tmp_path / "model", engine)
    _, calls = check(engine, model, checkpoints.random_prompts(200), tmp_path, options, bound)
    assert {call["cache"] for call in calls} == {cache}
    assert any({"window", "sinks"} <= set(call["options"]) for call in calls)


@ENGINES
def test_dense_mla(engine, tmp_path):
    model = checkpoints.make("mla", tmp_path / "model", engine)
    prompts = checkpoints.random_prompts(200)[:3] + checkpoints.prompts_with_one_start(5, 280)
    _, calls = check(engine, model, prompts, tmp_path)
    assert max(call["shared_keys"] for call in calls) == 256
    assert {call["operator"] for call in calls} == {"mla_decode"}


def test_vllms_dense_mla_over_an_fp8_cache(tmp_path):
    model = checkpoints.make("mla", tmp_path / "model", "vllm")
    prompts = checkpoints.random_prompts(200)
    _, calls = check("vllm", model, prompts, tmp_path, FP8, checkpoints.MAX_FP8_GAP)
    assert {(c["operator"], c["cache"]) for c in calls} == {("mla_decode", "torch.float8_e4m3fn")}


def test_vllm_over_an_nvfp4_cache(tmp_path):
    model = checkpoints.make("gqa", tmp_path / "model", "vllm").over_nvfp4()
    prompts, options = checkpoints.random_prompts(200), {"kv_cache_dtype": "nvfp4"}
    _, calls = check("vllm", model, prompts, tmp_path, options, checkpoints.MAX_FP8_GAP)
    assert {call["cache"] for call in calls} == {"torch.uint8"}


def test_vllms_invariant_mode_takes_per_token_and_splits(tmp_path):
    model = checkpoints.make("gqa", tmp_path / "model", "vllm")
    prompts = checkpoints.random_prompts(400)
    _, (result,) = runs.generate(
        "vllm", "cpu", model.folder, tmp_path, OPTIONS["vllm"], [runs.batch(prompts)],
        {"VLLM_BATCH_INVARIANT": "1"},
    )  # fmt: skip
    assert model.gap(prompts, result.tokens) <= checkpoints.MAX_GAP
    assert {call["policy"] for call in result.calls} == {"per_token"}
    assert any(call["q_len"] == 1 and call["splits"] > 1 for call in result.calls)


def test_vllms_http_server(tmp_path):
    """With vLLM's command, and its engine in a spawned process."""
    model = checkpoints.make("gqa", tmp_path / "model", "vllm")
    prompts, port = checkpoints.random_prompts(200), 8123  # the namespace is ours alone
    settings = OPTIONS["vllm"] | {"skip_tokenizer_init": True, "host": "127.0.0.1", "port": port}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model.folder)]
    for name, value in settings.items():
        command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    variables = runs.environment("vllm", "cpu") | {
        "ENGINE_TEST_FOLDER": str(tmp_path),
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    ask = {"prompt": prompts, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    url = f"http://127.0.0.1:{port}/v1/completions"

    with runs.started([*command, "--attention-backend=XSPLIT"], tmp_path, variables) as server:
        deadline = time.monotonic() + runs.LIMIT_S
        while "Application startup complete" not in (log := (tmp_path / "log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, log[-6000:]
            time.sleep(0.5)
        (tmp_path / "calls.jsonl").unlink(missing_ok=True)
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            reply = session.post(url, json=ask, timeout=runs.LIMIT_S)
    assert reply.ok, reply.text
    outputs = [choice["token_ids"] for choice in reply.json()["choices"]]
    assert model.gap(prompts, outputs) <= checkpoints.MAX_GAP
    assert "on its torch backend" in log and (tmp_path / "calls.jsonl").exists()
