import copy
import warnings
from contextlib import contextmanager
from itertools import pairwise, product
from types import SimpleNamespace

import pytest
import torch
import transformers
from real_gpu import NATIVE
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache, StaticCache

import xsplit
from xsplit._gate import assert_close
from xsplit.integrations import _prefill

pytestmark = pytest.mark.slow

LAYERS, PROMPT, STEPS, WINDOW = 2, 6, 7, 8
MODELS = {
    "gemma2": (
        transformers.Gemma2Config,
        {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24, "sliding_window": WINDOW},
    ),
    "mistral": (transformers.MistralConfig, {"sliding_window": WINDOW}),
    "gpt_oss": (
        transformers.GptOssConfig,
        {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "llama": (transformers.LlamaConfig, {}),
    "doge": (transformers.DogeConfig, {}),  # builds a mask of its own on the one that it is given
}
# For each row of the batch, the prompt's hidden positions.
PADDING = {"none": ([], [], []), "left": ([], [0, 1, 2], [0]), "holes": ([4, 5], [0, 3], [2])}


@pytest.fixture(autouse=True)
def registered():
    xsplit.integrations.transformers.register()


def tiny(name, implementation, device="cpu", dtype=torch.float32, head_dim=64, **changes):
    kind, options = MODELS[name]
    config = kind(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=LAYERS,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3, pad_token_id=0,
        bos_token_id=None, eos_token_id=None, head_dim=head_dim, **options, **changes,
    )  # fmt: skip
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation, experts_implementation="eager"
    )
    return model.to(device, dtype).eval()


def batch_with(padding, device="cpu"):
    tokens = torch.randint(1, 64, (3, PROMPT + STEPS), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    for row, hidden in enumerate(PADDING[padding]):
        mask[row, hidden] = 0
    return tokens.to(device), mask.to(device)


@torch.no_grad()
def logits_by_steps(model, cache_kind, padding, step=None):
    """A prefill in two parts, then single steps past the window. Gives the unpadded logits."""
    tokens, mask = batch_with(padding, model.device)
    cache = DynamicCache(config=model.config)
    if cache_kind == "static":
        cache = StaticCache(config=model.config, max_cache_len=20)
    bounds = [0, PROMPT - 2, *range(PROMPT, PROMPT + STEPS + 1)]
    logits = []
    for begin, end in pairwise(bounds):
        forward = model if step is None or begin < PROMPT else step
        seen = mask[:, :end]
        if cache_kind == "static" and forward is step:
            seen = torch.nn.functional.pad(seen, (0, 20 - end))
        positions = torch.arange(begin, end, device=model.device)[None]
        logits.append(forward(tokens[:, begin:end].clone(), seen, positions, cache).logits)
    return torch.cat(logits, 1)[mask.bool()]


def assert_same_logits(got, want):
    """In float32, where only the order of the sums differs."""
    assert (got - want).norm() / want.norm() < 1e-5


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
@pytest.mark.parametrize("name", MODELS)
def test_tiny_models_match_eager_logits(name, cache_kind, padding, monkeypatch):
    monkeypatch.setattr(_prefill, "_SCORES_AT_ONCE", 150)  # so that prefill takes several slices
    with xsplit.trace() as calls:
        got = logits_by_steps(tiny(name, "xsplit"), cache_kind, padding)
    assert [entry.backend for entry in calls] == ["torch"] * LAYERS * STEPS
    assert_same_logits(got, logits_by_steps(tiny(name, "eager"), cache_kind, padding))


@pytest.fixture(scope="module")
def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = ["Gravity is", "The three largest planets of the solar system, in order, are"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="eager", dtype=torch.float32
    )
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, **batch}
    assert not batch.attention_mask[0, 0]
    return model, options, model.generate(**options)


@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
def test_smollm_generates_eager_tokens(smollm, cache_kind):
    model, options, expected = smollm
    model.set_attn_implementation("xsplit")
    with xsplit.trace() as calls:
        tokens = model.generate(**options, cache_implementation=cache_kind)
    assert torch.equal(tokens, expected)
    assert [entry.backend for entry in calls] == ["torch"] * 11 * model.config.num_hidden_layers


def test_a_static_step_compiles_whole():
    torch.compiler.reset()
    model = tiny("llama", "xsplit")
    step = torch.compile(model, fullgraph=True, backend="aot_eager")
    with xsplit.trace() as calls:
        got = logits_by_steps(model, "static", "holes", step)
    assert len(calls) == LAYERS * STEPS
    assert_same_logits(got, logits_by_steps(tiny("llama", "eager"), "static", "holes"))


def test_generate_compiles_with_masks_made_outside_the_graph():
    torch.compiler.reset()
    tokens, mask = batch_with("left")
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False}
    with xsplit.trace() as calls:
        got = tiny("llama", "xsplit").generate(
            tokens, **options, cache_implementation="static", compile_config=config
        )
    assert [type(entry).__name__ for entry in calls] == ["_CompiledRecord"] * LAYERS * 3
    assert torch.equal(got, tiny("llama", "eager").generate(tokens, **options))


@pytest.mark.filterwarnings("ignore:.*training mode")
def test_training_gets_eager_gradients():
    tokens, _ = batch_with("none")
    gradients = []
    for implementation in ("xsplit", "eager"):
        model = tiny("gpt_oss", implementation).train()
        (model(tokens).logits.square().sum() + model(tokens[:, :1]).logits.sum()).backward()
        gradients.append(model.model.layers[0].self_attn.k_proj.weight.grad)
    assert_same_logits(*gradients)


def attention(*inputs, **options):
    return AttentionInterface()["xsplit"](None, *inputs, **options)[0]


def exact(q, k, v, scores=0, sinks=None, scaling=None, softcap=None):
    k, v = (t.double().repeat_interleave(q.size(1) // k.size(1), 1) for t in (k, v))
    logits = q.double() @ k.mT * (scaling or q.size(-1) ** -0.5)
    logits = (softcap * torch.tanh(logits / softcap) if softcap else logits) + scores
    if sinks is not None:
        logits = torch.cat([logits, sinks.double().expand(*q.shape[:3], 1)], -1)
    return (logits.softmax(-1)[..., : k.size(2)] @ v).transpose(1, 2)


def assert_out_close(got, want):
    no_lse = torch.zeros(got.shape[:-1], device=got.device)
    assert_close((got, no_lse), (want, no_lse))


@pytest.mark.parametrize("q_len", [1, 5])
@pytest.mark.parametrize(
    "kind", ["bool", "bool by head", "additive", "position_bias", "token sinks", "window", "cross"]
)
def test_a_callers_masks_and_biases_are_honoured(kind, q_len):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 4, q_len, 16), *torch.randn(2, 2, 2, 90, 16)
    visible = torch.rand(2, 4 if kind == "bool by head" else 1, q_len, 90) > 0.4
    mask, scores, options = visible, visible.float().log(), {}
    if kind == "additive":
        mask = scores = scores + torch.randn(scores.shape)
    elif kind == "position_bias":
        options["position_bias"] = torch.randn(1, 4, q_len, 90)
        scores = scores + options["position_bias"]
    elif kind == "token sinks":
        options["sinks"] = 3 + torch.randn(2, 4, q_len, 1)
    elif kind == "window":
        last = 89 if q_len == 1 else 0  # without a mask, a prefill is aligned top-left
        mask, scores = None, torch.ones(q_len, 90).tril(last).triu(last - 2).log()
        options["sliding_window"] = 3
    elif kind == "cross":
        mask, scores, options["is_causal"] = None, 0, False
    with xsplit.trace() as calls:
        got = attention(q, k, v, mask, **options)
    assert len(calls) == (q_len == 1)
    assert_out_close(got, exact(q, k, v, scores, options.get("sinks")))


def own_mask(device="cpu"):
    return transformers.AttentionMaskInterface()["xsplit"](
        batch_size=1, q_length=1, kv_length=9, q_offset=7, device=device
    )


def one_step(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return [t.to(device, dtype) for t in (torch.randn(1, 2, 1, 16), *torch.randn(2, 1, 2, 9, 16))]


def in_layer(index, *inputs):
    return AttentionInterface()["xsplit"](SimpleNamespace(layer_idx=index), *inputs)[0]


ROUTES = {
    "in place": lambda mask: mask,
    "data": lambda mask: mask.data,
    "dlpack": lambda mask: torch.from_dlpack(mask),
}
EDITS = {"hide": (slice(2, 5), -torch.inf), "reveal": (8, 0.0), "bias": (3, 2.5)}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reads_values", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_an_edited_mask_is_read_again(mode, reads_values, monkeypatch):
    if not reads_values:
        monkeypatch.setattr(torch, "equal", lambda *_: True)
    layers = {"before the step": ([], 0), "between layers": ([0], 1), "between steps": ([0, 1], 0)}
    for route, edit, when in product(ROUTES, EDITS, layers):
        # What torch does not count, the host cannot see within a step.
        unseen = when == "between layers" or (when, edit) == ("before the step", "bias")
        if unseen and route != "in place" and not reads_values:
            continue
        with mode():
            inputs, mask, (earlier, layer) = one_step(), own_mask(), layers[when]
            for index in earlier:
                in_layer(index, *inputs, mask)
            where, value = EDITS[edit]
            ROUTES[route](mask)[..., where] = value
            assert_out_close(in_layer(layer, *inputs, mask), exact(*inputs, mask))


def test_a_copy_of_a_mask_is_read_for_itself():
    with torch.inference_mode():
        inputs, mask = one_step(), copy.deepcopy(own_mask())
        mask[..., 3] = 2.5
        assert_out_close(attention(*inputs, mask), exact(*inputs, mask))


@pytest.mark.parametrize("made", ["outside", "inside"])
def test_a_compiled_step_reads_an_edited_mask(made):
    torch.compiler.reset()
    attend, inputs, outer = AttentionInterface()["xsplit"], one_step(), own_mask()
    make_mask = transformers.AttentionMaskInterface()["xsplit"]

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(mask, change):
        if made == "inside":
            mask = make_mask(batch_size=1, q_length=1, kv_length=9, q_offset=7)
            mask += change
        return attend(None, *inputs, mask)[0]

    change = torch.zeros(9)
    step(outer, change)
    change[1], change[3] = -torch.inf, 2.5
    outer += change
    assert_out_close(step(outer, change), exact(*inputs, outer))


@pytest.mark.gpu
def test_a_captured_step_reads_an_edited_mask():
    inputs, mask, graph = one_step("cuda", torch.float16), own_mask("cuda"), torch.cuda.CUDAGraph()
    attention(*inputs, mask.clone())
    with torch.cuda.graph(graph):
        out = attention(*inputs, mask)
    mask[..., 1], mask[..., 3] = -torch.inf, 2.5
    graph.replay()
    assert_out_close(out, exact(*inputs, mask))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_layers_of_a_step_share_one_list_and_no_bias(mode, monkeypatch):
    calls, decode = [], xsplit.decode

    def spy(*inputs, **options):
        calls.append((inputs[3], options.get("rel_bias")))
        return decode(*inputs, **options)

    monkeypatch.setattr("xsplit._api.decode", spy)
    with mode():
        tiny("llama", "xsplit")(torch.ones(2, 1, dtype=torch.long))
    (first_lengths, first_bias), (lengths, bias) = calls
    assert lengths is first_lengths and first_bias is None and bias is None


class BuildsOnItsMaskConfig(transformers.LlamaConfig):
    model_type = "builds_on_its_mask"


class BuildsOnItsMask(transformers.LlamaModel):
    config_class = BuildsOnItsMaskConfig


def test_only_a_model_known_to_need_no_mask_goes_without():
    transformers.AutoModel.register(BuildsOnItsMaskConfig, BuildsOnItsMask, exist_ok=True)
    make_mask = transformers.AttentionMaskInterface()["xsplit"]
    sizes = {"batch_size": 1, "q_length": 4, "kv_length": 4}
    assert make_mask(**sizes, config=transformers.LlamaConfig()) is None
    for config in (transformers.DogeConfig(), BuildsOnItsMaskConfig(), None):
        assert torch.equal(
            make_mask(**sizes, config=config)[0, 0] == 0, torch.ones(4, 4).tril() > 0
        )


@pytest.mark.parametrize("q_len", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(torch.int64, (1, 1, 1, 9)), (torch.uint8, (1, 1, 1, 9)), (torch.bool, (1, 1, 2, 9)),
     (torch.float32, (1, 1, 1, 8)), (torch.float32, (1, 9))],
)  # fmt: skip
def test_a_mask_with_no_meaning_is_named(dtype, shape, q_len):
    inputs = torch.zeros(1, 2, q_len, 16), *torch.zeros(2, 1, 2, 9, 16)
    with pytest.raises(xsplit.XsplitError, match="attention_mask"):
        attention(*inputs, torch.ones(shape, dtype=dtype))


def test_float32_weights_under_autocast_are_served():
    single = logits_by_steps(tiny("llama", "eager"), "dynamic", "left")
    with torch.autocast("cpu", torch.bfloat16), xsplit.trace() as calls:
        got, eager = (
            logits_by_steps(tiny("llama", kind), "dynamic", "left") for kind in ("xsplit", "eager")
        )
    assert [entry.backend for entry in calls] == ["torch"] * LAYERS * STEPS
    assert (got - single).norm() < 1.5 * (eager - single).norm()


def test_autocast_rounds_the_inputs_and_nothing_else():
    q, k, v = one_step()
    with torch.autocast("cpu", torch.bfloat16):
        got = attention(20 * q, k, v.bfloat16(), None)
    assert got.dtype == torch.bfloat16
    assert_out_close(got, exact(*(t.bfloat16() for t in (20 * q, k, v))))


def with_own_attention(kind):
    config = kind(vocab_size=64, hidden_size=32, num_hidden_layers=LAYERS, num_attention_heads=2)
    return AutoModelForCausalLM.from_config(config, attn_implementation="xsplit").eval()


UNSERVED = {
    "head width, 12": lambda: tiny("llama", "xsplit", head_dim=12),
    "float64": lambda: tiny("llama", "xsplit", dtype=torch.float64),
    "training mode": lambda: tiny("llama", "xsplit", attention_dropout=0.1).train(),
    "BloomModel does not use": lambda: with_own_attention(transformers.BloomConfig),
    "TrOCRForCausalLM does not use": lambda: with_own_attention(transformers.TrOCRConfig),
}


def fallback_warnings(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(entry.message) for entry in caught if entry.category is xsplit.FallbackWarning]


@pytest.mark.parametrize("reason", UNSERVED)
def test_a_model_that_is_not_served_warns_once(reason):
    model, tokens = UNSERVED[reason](), batch_with("none")[0]
    (message,) = fallback_warnings(
        lambda: model.generate(tokens, min_new_tokens=4, max_new_tokens=4)
    )
    assert reason in message


def test_a_compiled_model_that_is_not_served_warns_once():
    torch.compiler.reset()
    model = tiny("llama", "xsplit", head_dim=12)
    step = torch.compile(model, fullgraph=True, backend="aot_eager")
    (message,) = fallback_warnings(lambda: logits_by_steps(model, "static", "none", step))
    assert "head width, 12" in message


def test_a_model_that_is_served_does_not_warn():
    assert not fallback_warnings(
        lambda: logits_by_steps(tiny("llama", "xsplit"), "dynamic", "left")
    )


@pytest.mark.parametrize("name", ["indices", "block_indices", "output_attentions", "cu_seq_lens_q"])
def test_what_cannot_be_honoured_is_named(name):
    with pytest.raises(xsplit.ArgumentError, match=name):
        attention(*torch.zeros(3, 1, 2, 1, 16), None, **{name: torch.ones(1)})


@contextmanager
def no_host_sync(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "torch"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
)
def test_static_steps_in_bfloat16_never_sync(name, device, backend, monkeypatch):
    masks = transformers.AttentionMaskInterface._global_mapping
    attend, make_mask = AttentionInterface()["xsplit"], masks["xsplit"]

    def checked_attention(module, q, k, v, mask, **options):
        if q.size(2) > 1:
            return attend(module, q, k, v, mask, **options)
        with no_host_sync(device):
            out, _ = attend(module, q, k, v, mask, **options)
        sinks = options["s_aux"][:, None, None] if "s_aux" in options else None
        assert_out_close(
            out, exact(q, k, v, mask, sinks, options["scaling"], options.get("softcap"))
        )
        return out, None

    def checked_mask(**arguments):
        with no_host_sync(device if arguments["q_length"] == 1 else None):
            return make_mask(**arguments)

    monkeypatch.setitem(AttentionInterface._global_mapping, "xsplit", checked_attention)
    monkeypatch.setitem(masks, "xsplit", checked_mask)
    with xsplit.trace() as calls:
        logits_by_steps(tiny(name, "xsplit", device, torch.bfloat16), "static", "left")
    assert [entry.backend for entry in calls] == [backend] * LAYERS * STEPS


@pytest.mark.gpu
def test_generate_replays_cuda_graphs_on_a_static_cache():
    torch.compiler.reset()
    tokens, mask = batch_with("left", "cuda")
    model = tiny("llama", "xsplit", "cuda", torch.float16)
    with xsplit.trace() as calls:
        got = model.generate(
            tokens, attention_mask=mask, max_new_tokens=8, do_sample=False,
            cache_implementation="static", output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
    assert {entry.backend for entry in calls} == {NATIVE}
    assert len(calls) < LAYERS * 7, "the later steps should be replays"
    mask = torch.nn.functional.pad(mask, (0, 7), value=1)
    inputs = (got.sequences[:, :-1], mask, (mask.cumsum(1) - 1).clamp(min=0))
    with torch.no_grad():
        half, single = (
            tiny("llama", "eager", "cuda", torch.float16).to(dtype)(*inputs).logits[:, -8:]
            for dtype in (torch.float16, torch.float32)
        )
    # float16 errs throughout the model, so eager attention's own error is the yardstick.
    assert (torch.stack(got.logits, 1) - single).norm() < 2 * (half - single).norm()
