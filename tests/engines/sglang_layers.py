"""SGLang's real pools, layers and batches, with steps that its CPU runner cannot produce.

test_layers.py runs this in a process of its own.
"""

from contextlib import ExitStack
from types import SimpleNamespace

import expected
import pytest
import sglang
import torch
from sglang.srt.arg_groups.overrides import collect_model_override_declarations
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.ngram_info import NgramVerifyInput

import xsplit

SCALE, DRAFTS, SLOTS = 0.1, 4, 1024
NGRAM = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": DRAFTS}
EAGLE = NGRAM | {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1}


@pytest.fixture
def serve():
    """Builds the backend for one layer, as a model runner does."""
    load_plugins()
    torch.manual_seed(0)

    def build(settings=(), *, page_size=1, cache=torch.bfloat16, runner=(), **layer_options):
        settings = {"attention_backend": "xsplit", **dict(settings)}
        stack.enter_context(get_context().override_server_args(**settings))
        stack.enter_context(get_parallel().override(attn_dcp_size=1, attn_cp_size=1))
        layer = RadixAttention(4, 64, SCALE, 2, 0, **layer_options)
        parts = {
            "model": torch.nn.Sequential(layer), "device": "cpu", "dtype": torch.bfloat16,
            "kv_cache_dtype": cache, "page_size": page_size, "is_draft_worker": False,
            "use_mla_backend": False, "req_to_token_pool": ReqToTokenPool(8, 128, "cpu", False),
            "token_to_kv_pool": MHATokenToKVPool(
                SLOTS, page_size, cache, 2, 64, 1, "cpu", False, enable_alt_stream=False
            ),
        }  # fmt: skip
        return ATTENTION_BACKENDS["xsplit"](SimpleNamespace(**parts | dict(runner))), layer

    with ExitStack() as stack:
        yield build


class Step:
    """Requests on shuffled pages, whose older tokens are in the cache already."""

    def __init__(self, backend, layer, mode, old_lens, q_len, tree=None):
        self.backend, self.layer, self.q_len, self.tree = backend, layer, q_len, tree
        count, size = len(old_lens), backend.cache.page_size
        indices = torch.randperm(7)[:count] + 1
        pages = torch.randperm(SLOTS // size)[: count * 128 // size] + 1
        slots = (pages[:, None] * size + torch.arange(size)).view(count, 128)
        backend.req_to_token_pool.req_to_token[indices] = slots.int()
        self.tokens = [torch.randint(-7, 8, (2, n + q_len, 2, 64)).bfloat16() / 4 for n in old_lens]
        for old, row, (k, v) in zip(old_lens, slots, self.tokens, strict=True):
            where = SimpleNamespace(out_cache_loc=row[:old], out_cache_loc_is_physical=False)
            backend.cache.write(layer, where, None, k[:old].clone(), v[:old].clone())

        lens = torch.tensor(old_lens) + (0 if mode.is_target_verify() else q_len)
        new_slots = torch.cat([row[n : n + q_len] for n, row in zip(old_lens, slots, strict=True)])
        self.batch = ForwardBatch(
            forward_mode=mode, batch_size=count, input_ids=new_slots, req_pool_indices=indices,
            seq_lens=lens, seq_lens_cpu=lens, seq_lens_sum=int(lens.sum()), out_cache_loc=new_slots,
        )  # fmt: skip
        self.q = 3 * torch.randn(count * q_len, 4, 64).bfloat16()

    def check(self, forward=None, **options):
        k, v = torch.cat([tokens[:, -self.q_len :] for tokens in self.tokens], dim=1)
        forward = forward or self.backend.forward
        out = forward(self.q.flatten(1), k, v, self.layer, self.batch).view_as(self.q)
        for index, tokens in enumerate(self.tokens):
            rows = slice(index * self.q_len, (index + 1) * self.q_len)
            if self.tree is not None:
                options["visible"] = with_context(self.tree[index], tokens.shape[1] - DRAFTS)
            wanted, _ = expected.attention(self.q[rows], *tokens, SCALE, **options)
            expected.assert_close(out[rows], wanted)


def with_context(tree, length):
    return torch.cat([tree.new_ones(DRAFTS, length), tree], dim=1)


@pytest.mark.parametrize("page_size", [1, 16])
def test_decode_with_a_window_a_softcap_and_scales(serve, page_size):
    backend, layer = serve(
        page_size=page_size, cache=torch.float8_e4m3fn, sliding_window_size=16, logit_cap=2.0
    )
    layer.k_scale, layer.v_scale = torch.tensor(0.5), torch.tensor(4.0)
    step = Step(backend, layer, ForwardMode.DECODE, [70, 3, 100], 1)
    backend.init_forward_metadata(step.batch)
    step.check(window=17, softcap=2.0)


@pytest.mark.parametrize("gpu_mask", [False, True])
def test_trees_of_ngram_drafts(serve, gpu_mask):
    backend, layer = serve(NGRAM)
    backend.mask_has_context = gpu_mask
    lens, tree = [70, 3, 100], (torch.rand(3, DRAFTS, DRAFTS) < 0.5).tril() | torch.eye(4).bool()
    step = Step(backend, layer, ForwardMode.TARGET_VERIFY, lens, DRAFTS, tree)
    rows = [with_context(mask, n * gpu_mask).flatten() for mask, n in zip(tree, lens, strict=True)]
    step.batch.spec_info = NgramVerifyInput(custom_mask=torch.cat(rows), draft_token_num=DRAFTS)
    backend.init_forward_metadata(step.batch)
    step.check()


@pytest.mark.parametrize(
    ("settings", "mode", "q_len"),
    [({}, ForwardMode.DECODE, 1), (EAGLE, ForwardMode.TARGET_VERIFY, DRAFTS)],
)
def test_a_captured_step_reads_a_snapshot_of_each_later_one(serve, settings, mode, q_len):
    backend, layer = serve(settings)
    backend.init_cuda_graph_state(4, 4 * q_len)
    backend.init_forward_metadata_out_graph(Step(backend, layer, mode, [1] * 3, q_len).batch, True)
    captured = backend.tables, backend.calls
    later = Step(backend, layer, mode, [70, 3, 100], q_len)
    backend.init_forward_metadata_out_graph(later.batch)
    backend.tables, backend.calls = captured
    backend.req_to_token_pool.req_to_token.zero_()  # the scheduler has moved on
    later.check()
    assert backend.requires_eager_metadata


def test_decode_under_torch_compile(serve):
    backend, layer = serve()
    step = Step(backend, layer, ForwardMode.DECODE, [70, 3], 1)
    backend.init_forward_metadata(step.batch)
    step.check(torch.compile(backend.forward_decode, backend="aot_eager"))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def announce(log, shape, policy, *facts):
        return xsplit.plan(shape, max_rows=1, policy=policy)

    monkeypatch.setattr("xsplit.integrations.sglang._setup.announce", announce)
    monkeypatch.setitem(
        ATTENTION_BACKENDS, "triton", lambda runner: SimpleNamespace(needs_cpu_seq_lens=True)
    )
    arguments = SimpleNamespace(speculative_attention_mode="decode")
    model = SimpleNamespace(context_len=128)
    return {"device": "cuda", "runner_ids": None, "server_args": arguments, "model_config": model}


def test_on_a_gpu_prefill_stays_with_sglang(serve, as_on_a_gpu):
    backend, _ = serve(NGRAM | {"speculative_attention_mode": "decode"}, runner=as_on_a_gpu)
    assert isinstance(backend, HybridAttnBackend)
    modes = ForwardMode.DECODE, ForwardMode.TARGET_VERIFY, ForwardMode.EXTEND
    chosen = [type(backend._select_backend(mode)).__name__ for mode in modes]
    assert chosen == ["XsplitBackend", "XsplitBackend", "SimpleNamespace"]


def test_deterministic_mode_keeps_prefill_on_per_token(serve, as_on_a_gpu):
    backend, layer = serve({"enable_deterministic_inference": True}, runner=as_on_a_gpu)
    backend.device = "cpu"
    step = Step(backend, layer, ForwardMode.EXTEND, [0, 20, 7], 100)
    step.batch.extend_seq_lens_cpu = [100] * 3
    step.batch.extend_seq_lens = torch.tensor([100] * 3)
    backend.init_forward_metadata(step.batch)
    with xsplit.trace() as calls:
        step.check()
    assert [call.policy for call in calls] == ["per_token"] * 2


def test_drafts_verified_by_the_prefill_backend_are_refused(serve, as_on_a_gpu):
    with pytest.raises(xsplit.BackendError, match="--speculative-attention-mode decode"):
        serve(NGRAM, runner=as_on_a_gpu)


REFUSED = {
    "cross attention": {"is_cross_attention": True},
    "not causal": {"attn_type": AttentionType.ENCODER_ONLY},
    "chunked local": {"use_irope": True},
    "draft models": {"runner": {"is_draft_worker": True}},
    "SGLang's object": {"runner": {"token_to_kv_pool": object()}},
    "prefill alone": {"settings": {"decode_attention_backend": "triton"}},
    "sliding windows": {"settings": NGRAM, "sliding_window_size": 16},
    "trees of EAGLE": {"settings": EAGLE | {"speculative_eagle_topk": 2}},
    "DFLASH": {"settings": {"speculative_algorithm": "DFLASH"}},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusals_give_the_reason(serve, reason):
    with pytest.raises(xsplit.BackendError, match=reason):
        serve(**REFUSED[reason])


def test_an_unknown_layer_option_is_refused(serve):
    backend, layer = serve()
    with pytest.raises(xsplit.BackendError, match="score_mod"):
        backend.forward_decode(None, None, None, layer, None, score_mod=abs)


def overrides(architecture, backend="xsplit", **config):
    load_plugins()
    arguments = ServerArgs(model_path="dummy", attention_backend=backend, device="cpu")
    hf_config = SimpleNamespace(architectures=[architecture], **config)
    return [fields for _, fields in collect_model_override_declarations("", arguments, hf_config)]


def test_the_choice_is_kept_or_refused_but_never_replaced(monkeypatch):
    assert overrides("LlamaForCausalLM")[-1] == {"attention_backend": "xsplit"}
    assert overrides("DeepseekV4ForCausalLM", "triton") == []
    with pytest.raises(xsplit.BackendError, match="DeepseekV4ForCausalLM"):
        overrides("DeepseekV4ForCausalLM")
    with pytest.raises(xsplit.BackendError, match="sparse attention"):
        overrides("DeepseekV32ForCausalLM", index_topk=2048)
    monkeypatch.setattr(sglang, "__version__", "0.5.16")
    with pytest.raises(xsplit.BackendError, match=r"SGLang 0\.5\.16"):
        overrides("LlamaForCausalLM")
