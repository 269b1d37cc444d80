"""vLLM's real layers, builders and metadata, with steps that its CPU runner cannot produce.

test_layers.py runs this in a process of its own, where vLLM's Triton kernels are interpreted.
"""

import ast
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from types import SimpleNamespace

import checkpoints
import expected
import pytest
import torch
import vllm
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.utils.torch_utils import nvfp4_split_data_scale, set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn, registry
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.kv_cache_interface import MLAAttentionSpec

import xsplit
from perf.engine_step import skip_slow_start
from xsplit.integrations import vllm as plugin

PAGE, PAGES, SCALE = 64, 32, 0.1
# Each request's cached tokens and queries. Graphs pad with empty requests, and with their rows.
STEPS = {
    "decodes": ([70, 1, 130, 0], [1, 1, 1, 0], 4),
    "equal drafts": ([70, 4, 130, 0], [4, 4, 4, 0], 16),
    "unequal drafts": ([70, 4, 130], [4, 1, 3], 8),
    "with prefills": ([70, 9, 90, 20], [1, 3, 30, 20], 54),
}
LONG_PREFILLS = ([70, 330, 290], [1, 300, 290], 591)


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    """Enters the settings under which vLLM builds a model of some kind."""
    root = tmp_path_factory.mktemp("models")

    @contextmanager
    def enter(kind, dtype=torch.bfloat16, **options):
        if not (root / kind).exists():
            checkpoints.make(kind, root / kind, "vllm")
        config = EngineArgs(
            str(root / kind), attention_backend=plugin.backend_name(), skip_tokenizer_init=True,
            dtype=dtype, block_size=PAGE, max_model_len=1024, max_num_seqs=8, enforce_eager=True,
            max_num_batched_tokens=1024, **options,
        ).create_engine_config()  # fmt: skip
        config.kernel_config.enable_jit_warmup = False
        config.speculative_config = SimpleNamespace(
            num_speculative_tokens=3, max_num_new_slots_for_drafting=0, parallel_drafting=False,
            enable_adaptive_verification=False,
        )  # fmt: skip
        with set_current_vllm_config(config), set_default_torch_dtype(dtype), torch.no_grad():
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(1, 0, f"file://{root}/store", 0, "gloo")
                distributed.initialize_model_parallel()
            torch.manual_seed(0)
            yield config

    skip_slow_start()
    return enter


class Step:
    """A batch on shuffled pages. Its tensors can be refilled, as vLLM does before a replay."""

    def __init__(self, seq_lens, q_lens, rows):
        self.seq_lens, self.rows = seq_lens, rows
        self.starts = [0, *accumulate(q_lens)]
        table = torch.randperm(PAGES - 1)[: len(seq_lens) * 6].view(-1, 6).int() + 1
        starts, lens = torch.tensor(self.starts).int(), torch.tensor(seq_lens).int()
        self.common = CommonAttentionMetadata(
            query_start_loc=starts, query_start_loc_cpu=starts.clone(), seq_lens=lens,
            seq_lens_cpu_upper_bound=lens.clone(), num_reqs=len(lens), num_actual_tokens=rows,
            max_query_len=max(q_lens), max_seq_len=max(seq_lens), block_table_tensor=table,
            slot_mapping=torch.zeros(rows, dtype=torch.int64),
        )  # fmt: skip

    def requests(self):
        """Each live request's rows, and its tokens' slots."""
        for index, (start, stop) in enumerate(pairwise(self.starts)):
            at = torch.arange(self.seq_lens[index])
            if stop > start:
                pages = self.common.block_table_tensor[index, at // PAGE].long()
                yield slice(start, stop), pages * PAGE + at % PAGE


def builder_for(config, layer):
    spec = MLAAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
    builder = layer.get_attn_backend().get_builder_cls()
    return builder(spec, [layer.layer_name], config, torch.device("cpu"))


def build(config, layer, step):
    return builder_for(config, layer).build(0, step.common)


@pytest.fixture
def engine_prefill(monkeypatch):
    """Prefills go where they go on a GPU."""
    for kind in ("_gqa", "_mla"):
        monkeypatch.setattr(f"{plugin.__name__}.{kind}.prefill_on_xsplit", lambda: False)


class Gqa:
    def __init__(self, config, **options):
        self.config, self.options = config, options
        self.layer = Attention(
            4, 64, SCALE, 2, options.get("slopes"), cache_config=config.cache_config,
            logits_soft_cap=options.get("softcap"), per_layer_sliding_window=options.get("window"),
            sinks=options.get("sinks"), prefix="layers.0.attn",
        )  # fmt: skip
        self.layer._k_scale.fill_(0.5)
        self.layer._v_scale.fill_(4)
        self.cache = torch.empty(PAGES, PAGE, 2, 128, dtype=self.layer.kv_cache_torch_dtype)

    def tokens(self, count):
        """Keys and values that the cache holds exactly."""
        return torch.randint(-7, 8, (2, count, 2, 64)).to(torch.get_default_dtype()) / 4

    def fill(self, step):
        """Writes tokens, with NaN around them. Gives q and out."""
        self.cache.view(torch.uint8).fill_(0xFF)
        q, wanted = 3 * torch.randn(step.rows, 4, 64), []
        for rows, slots in step.requests():
            k, v = self.tokens(len(slots))
            self.layer.impl.do_kv_cache_update(self.layer, k, v, self.cache.transpose(1, 2), slots)
            wanted.append(expected.attention(q[rows], k, v, SCALE, **self.options)[0])
        return q, torch.cat(wanted)

    def attend(self, q, metadata):
        out, cache = torch.full_like(q, torch.nan), self.cache.transpose(1, 2)
        return self.layer.impl.forward(self.layer, q, None, None, cache, metadata, out)

    def check(self, step, metadata=None):
        q, wanted = self.fill(step)
        with xsplit.trace() as calls:
            out = self.attend(q, metadata or build(self.config, self.layer, step))
        expected.assert_close(out[: len(wanted)], wanted)
        return calls


GQA_LAYERS = {
    "plain": {},
    "softcap": {"softcap": 2.0},
    "alibi": {"slopes": [0.5, 0.1, 0.02, 0.0]},
    "window and sinks": {"window": 17, "sinks": torch.tensor([3.0, 5.0, -1.0, 7.0]).half()},
}


@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_e5m2"])
@pytest.mark.parametrize("layer", GQA_LAYERS)
def test_gqa_steps(configured, layer, cache):
    with configured("gqa", torch.float16, kv_cache_dtype=cache) as config:
        gqa = Gqa(config, **GQA_LAYERS[layer])
        counts = [len(gqa.check(Step(*step))) for step in (*STEPS.values(), LONG_PREFILLS)]
    assert counts == [1, 1, 1, 2, 4]


class Nvfp4(Gqa):
    def __init__(self, config):
        super().__init__(config)
        self.cache = torch.empty(PAGES, 4, PAGE, 36, dtype=torch.uint8).transpose(1, 2)

    def tokens(self, count):
        """Each group of 16 has a 6, so that its scale is a power of two."""
        values = torch.tensor([0, 0.5, -1, 1.5, -2, 3, -4])[torch.randint(7, (2, count, 2, 64))]
        return values.index_fill(-1, torch.arange(0, 64, 16), 6) / 4


def test_nvfp4_pages_lie_as_in_vllm_and_prefills_stay_on_xsplit(configured, engine_prefill):
    with configured("gqa", torch.float16, kv_cache_dtype="nvfp4") as config:
        nvfp4 = Nvfp4(config)
        assert [len(nvfp4.check(Step(*step))) for step in STEPS.values()] == [1, 1, 1, 2]
        page = nvfp4.cache.transpose(1, 2)[1:2]
        k, v = nvfp4.tokens(PAGE)
        nvfp4.layer.impl.do_kv_cache_update(nvfp4.layer, k, v, page, torch.arange(PAGE))
    for side, scale in zip(page.split(2, dim=1), (0.5, 1 / 16), strict=True):
        codes, scales = nvfp4_split_data_scale(side)
        assert (codes[..., ::8] & 15 == 7).all() and (scales.float() == scale).all()


@pytest.mark.parametrize(
    ("layer", "cache"), [*((layer, "auto") for layer in GQA_LAYERS), ("plain", "fp8")]
)
def test_prefills_go_to_vllms_triton_kernel(configured, engine_prefill, layer, cache):
    with configured("gqa", torch.float16, kv_cache_dtype=cache) as config:
        assert len(Gqa(config, **GQA_LAYERS[layer]).check(Step(*STEPS["with prefills"]))) == 1


@pytest.fixture
def flash_attention(engine_prefill, monkeypatch):
    """Its kernels need a GPU, so a stand-in takes the keywords that its source declares."""
    source = Path(vllm.__file__).parent / "vllm_flash_attn" / "flash_attn_interface.py"
    nodes = ast.parse(source.read_text()).body
    (real,) = (node for node in nodes if getattr(node, "name", "") == "flash_attn_varlen_func")

    def stand_in(**given):
        assert set(given) <= {argument.arg for argument in real.args.args}
        a = SimpleNamespace(**{"out": None} | given)
        if "block_table" in given:
            keys = {"seq_lens": a.seqused_k, "block_table": a.block_table}
        else:
            a.k, a.v, bounds = a.k[:, None], a.v[:, None], a.cu_seqlens_k
            keys = {"seq_lens": bounds.diff(), "block_table": torch.arange(len(a.k))}
            keys["page_indptr"] = bounds
        assert a.cu_seqlens_q.dtype == keys["seq_lens"].dtype == torch.int32
        assert a.fa_version == 3 and a.max_seqlen_k >= keys["seq_lens"].max()
        out, lse = xsplit.decode(
            a.q, a.k, a.v, **keys, cu_seqlens_q=a.cu_seqlens_q, out=a.out, causal=a.causal,
            max_q_len=a.max_seqlen_q, scale=a.softmax_scale, softcap=a.softcap or None,
            window=a.window_size[0] + 1 or None, sinks=a.s_aux, return_lse=True,
        )  # fmt: skip
        return (out, lse.T) if given.get("return_softmax_lse") else out

    module = SimpleNamespace(flash_attn_varlen_func=stand_in)
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", module)
    monkeypatch.setattr(f"{plugin.__name__}._prefill.flash_version", lambda *layer: 3)


@pytest.mark.parametrize("layer", ["softcap", "window and sinks"])
def test_prefills_go_to_flash_attention(configured, flash_attention, layer):
    with configured("gqa", torch.float16) as config:
        assert len(Gqa(config, **GQA_LAYERS[layer]).check(Step(*STEPS["with prefills"]))) == 2


class TwoRanks:
    """A group whose ranks are threads."""

    world_size, device_group = 2, None

    def __init__(self):
        self.own, self.given = threading.local(), {}
        self.barrier = threading.Barrier(2, timeout=300)

    rank_in_group = property(lambda self: self.own.rank)

    def run(self, work):
        def as_rank(rank):
            self.own.rank = rank
            return work(rank)

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(as_rank, range(2)))

    def _exchange(self, tensor):
        self.given[self.own.rank] = tensor.clone()
        self.barrier.wait()
        both = [self.given[0], self.given[1]]
        self.barrier.wait()
        return both

    def all_gather(self, tensor, dim):
        return torch.cat(self._exchange(tensor), dim)

    def reduce_scatter(self, tensor, dim):
        return sum(self._exchange(tensor)).chunk(2, dim)[self.own.rank]


def spread(config, step, rank, monkeypatch, group=None):
    """Makes this rank one of two, which take a request's tokens in turns."""
    group = group or TwoRanks()
    group.own.rank = rank
    monkeypatch.setattr(distributed.parallel_state, "_DCP", group)
    config.parallel_config.decode_context_parallel_size = 2
    config.speculative_config = None
    step.common.dcp_local_seq_lens = get_dcp_local_seq_lens(step.common.seq_lens, 2, rank)


@pytest.mark.parametrize("shape", ["decodes", "with prefills"])
def test_gqa_over_a_spread_context(configured, flash_attention, monkeypatch, shape):
    seq_lens, q_lens, rows = STEPS[shape]
    q = 3 * torch.randn(rows, 8, 64).half()
    tokens = [torch.randn(length, 1, 128).half() for length in seq_lens if length]
    new = torch.cat([each[-n:] for each, n in zip(tokens, q_lens, strict=False)]).split(64, -1)
    group, ranks = TwoRanks(), []
    for rank in range(2):
        with configured("gqa", torch.float16) as config:
            step = Step(*STEPS[shape])
            spread(config, step, rank, monkeypatch, group)
            layer = Attention(4, 64, SCALE, 1, cache_config=config.cache_config)
            cache = torch.full((PAGES, PAGE, 1, 128), torch.nan)
            for each, (_, slots) in zip(tokens, step.requests(), strict=True):
                cache.flatten(0, 1)[slots[: len(each[rank::2])]] = each[rank::2]
            ranks.append((layer, cache.transpose(1, 2), build(config, layer, step)))

    def reweigh(out, lses, rank, *context, **base):
        """For a kernel of vLLM's that the interpreter cannot launch."""
        weights = lses.softmax(0)[rank].nan_to_num()
        return (out * weights[..., None]).to(out.dtype), lses.logsumexp(0)

    monkeypatch.setattr(f"{flash_attn.cp_lse_ag_out_rs.__module__}.correct_attn_out", reweigh)

    def attend(rank):
        (layer, cache, metadata), mine = ranks[rank], q.chunk(2, dim=1)[rank]
        return layer.impl.forward(
            layer, mine, *new, cache, metadata, torch.empty(mine.shape).half()
        )

    out = torch.cat(group.run(attend), dim=1)
    for each, (own, _) in zip(tokens, step.requests(), strict=True):
        expected.assert_close(out[own], expected.attention(q[own], *each.split(64, -1), SCALE)[0])


@pytest.mark.parametrize("q_len", [1, 4])
def test_captured_metadata_follows_vllms_buffers(configured, q_len):
    with configured("gqa") as config:
        gqa = Gqa(config)
        captured = Step([q_len] * 4, [q_len] * 4, 4 * q_len)
        builder = builder_for(config, gqa.layer)
        metadata = builder.build(0, captured.common)
        assert metadata.calls[0].cu_seqlens_q is None
        later = Step([200, 77, 0, 0], [q_len, q_len, 0, 0], 4 * q_len)
        for name in ("query_start_loc", "seq_lens", "block_table_tensor"):
            getattr(captured.common, name).copy_(getattr(later.common, name))
        builder.build(0, captured.common)
        gqa.check(later, metadata)


@pytest.mark.parametrize("switch", ["1", "0"])
def test_a_captured_step_follows_what_later_ones_share(configured, monkeypatch, switch):
    monkeypatch.setenv("XSPLIT_SHARE_PREFIXES", switch)
    with configured("gqa", torch.float16, enable_prefix_caching=True) as config:
        gqa, step = Gqa(config), Step([330, 300, 290, 260], [1] * 4, 4)
        builder = builder_for(config, gqa.layer)
        captured = builder.build(0, step.common)
        q, _ = gqa.fill(step)
        step.common.block_table_tensor[:, :4] = step.common.block_table_tensor[0, :4].clone()
        builder.build(0, step.common)
        with xsplit.trace() as calls:
            out = gqa.attend(q, captured)
    for rows, slots in step.requests():
        k, v = gqa.cache.flatten(0, 1)[slots].split(64, -1)
        expected.assert_close(out[rows], expected.attention(q[rows], k, v, SCALE)[0])
    assert calls[0].shared_keys() == 256 * int(switch)


def mla_layer(config, heads=4, latent=512, **options):
    projection = ColumnParallelLinear(latent, heads * 256, bias=False)
    return MLAAttention(
        heads, SCALE, 128, 64, 128, None, latent, projection, cache_config=config.cache_config,
        prefix="layers.0.attn", **options,
    )  # fmt: skip


def latent_attention(q, latents, **options):
    return expected.attention(q, latents[:, None], latents[:, None, :512], SCALE, **options)


@pytest.mark.parametrize("step", STEPS)
def test_mla_decodes_leave_prefills_to_vllm(configured, engine_prefill, monkeypatch, step):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    with configured("mla") as config:
        layer, step = mla_layer(config), Step(*STEPS[step])
        cache, q = torch.randn(PAGES, PAGE, 576), torch.randn(step.rows, 4, 576)
        metadata = build(config, layer, step)
        q = q[: metadata.num_decode_tokens]
        out, _ = layer.impl.forward_mqa(q.split([512, 64], -1), cache, metadata, layer)
    decodes = [(rows, slots) for rows, slots in step.requests() if rows.stop - rows.start <= 4]
    assert metadata.num_prefills == len(list(step.requests())) - len(decodes)
    for rows, slots in decodes:
        expected.assert_close(out[rows], latent_attention(q[rows], cache.flatten(0, 1)[slots])[0])


def test_mla_scales_an_fp8_cache(configured):
    with configured("mla", kv_cache_dtype="fp8") as config:
        layer, step = mla_layer(config), Step(*STEPS["decodes"])
        layer._k_scale.fill_(0.25)
        cache = (4 * torch.randn(PAGES, PAGE, 576)).to(torch.float8_e4m3fn)
        q = torch.randn(step.rows, 4, 576)
        out, _ = layer.impl.forward_mqa(q, cache, build(config, layer, step), layer)
    latents = cache.float().flatten(0, 1) / 4
    for rows, slots in step.requests():
        expected.assert_close(out[rows], latent_attention(q[rows], latents[slots])[0])


def test_mla_gives_each_ranks_part_of_a_spread_context(configured, monkeypatch):
    seq_lens, ranks = [131, 1, 70], 2  # the second rank holds nothing of one request
    q, latents = torch.randn(3, 4 * ranks, 576).bfloat16(), torch.randn(3, 131, 576).bfloat16()
    parts = []
    for rank in range(ranks):
        with configured("mla") as config:
            step = Step(seq_lens, [1, 1, 1], 3)
            spread(config, step, rank, monkeypatch)
            layer = mla_layer(config)
            cache = torch.full((PAGES, PAGE, 576), torch.nan)
            for index, (_, slots) in enumerate(step.requests()):
                mine = latents[index, rank : seq_lens[index] : ranks]
                cache.flatten(0, 1)[slots[: len(mine)]] = mine
            parts.append(layer.impl.forward_mqa(q, cache, build(config, layer, step), layer))
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    assert layer.impl.lse_base_on_e
    joined = (lses.softmax(0)[..., None] * outs).sum(0).bfloat16()
    for index, length in enumerate(seq_lens):
        wanted, _ = latent_attention(q[index, None], latents[index, :length])
        expected.assert_close(joined[index, None], wanted)


def pack_as_vllm(latents):
    """fp8_ds_mla: 512 fp8 values, a float32 multiplier for each 128, and 64 bfloat16 values."""
    multipliers = torch.tensor([0.5, 1, 2, 4], dtype=torch.float32).expand(*latents.shape[:-1], 4)
    values = latents[..., :512] / multipliers.repeat_interleave(128, -1)
    parts = values.to(torch.float8_e4m3fn), multipliers, latents[..., 512:]
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8_ds_mla"])
@pytest.mark.parametrize("step", ["decodes", "unequal drafts", "with prefills"])
def test_sparse_mla_attends_to_what_the_indexer_lists(configured, step, cache_dtype):
    with configured("sparse", kv_cache_dtype=cache_dtype) as config:
        step = Step(*STEPS[step])
        listed = torch.full((step.rows, 128), -1, dtype=torch.int32)
        layer = mla_layer(config, use_sparse=True, topk_indices_buffer=listed)
        latents = torch.randint(-7, 8, (PAGES, PAGE, 576)).bfloat16() / 4
        q, wanted = torch.randn(step.rows, 4, 576), []
        for rows, slots in step.requests():
            for row in range(rows.start, rows.stop):
                chosen = torch.randperm(len(slots) - (rows.stop - row) + 1)[:40]
                listed[row, : len(chosen)] = chosen
                keys = latents.flatten(0, 1)[slots[chosen]]
                wanted.append(latent_attention(q[row, None], keys)[0])
        cache = latents if cache_dtype == "auto" else pack_as_vllm(latents)
        metadata = build(config, layer, step)
        with xsplit.trace() as calls:
            out, _ = layer.impl.forward_mqa(q.split([512, 64], -1), cache, metadata, layer)
    assert [call.operator for call in calls] == ["sparse_decode"]
    expected.assert_close(out[: len(wanted)], torch.cat(wanted))


def gqa_layer(config, head_size=64, **options):
    return Attention(4, head_size, SCALE, 2, cache_config=config.cache_config, **options)


def built(config, layer, **changes):
    step = Step(*STEPS["decodes"])
    step.common = step.common.replace(**changes)
    build(config, layer, step)


REFUSED = {
    "attention type encoder": ("gqa", {}, lambda c: gqa_layer(c, attn_type="encoder")),
    "head_dim": ("gqa", {}, lambda c: gqa_layer(c, 60)),
    "option layer_idx": ("gqa", {}, lambda c: gqa_layer(c, layer_idx=0)),
    "another width": ("gqa", {}, lambda c: built(c, gqa_layer(c, head_size_v=32))),
    "not causal": ("gqa", {}, lambda c: built(c, gqa_layer(c), causal=False)),
    "kv_cache_dtype": ("gqa", {"kv_cache_dtype": "int8_per_token_head"}, gqa_layer),
    "kv_cache_dtype not": ("mla", {"kv_cache_dtype": "fp8_e5m2"}, mla_layer),
    "head_size not": ("mla", {}, lambda c: mla_layer(c, latent=256)),
    "MLA with sinks": ("mla", {}, lambda c: mla_layer(c, sinks=torch.zeros(4))),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusals_give_the_reason(configured, reason):
    kind, options, make = REFUSED[reason]
    errors = ValueError, xsplit.BackendError
    with configured(kind, **options) as config, pytest.raises(errors, match=reason):
        make(config)


def test_an_unknown_release_is_refused(configured, monkeypatch):
    with configured("gqa") as config:
        monkeypatch.setattr(vllm, "__version__", "0.350.0")
        with pytest.raises(xsplit.BackendError, match=r"vLLM 0\.350\.0"):
            config.attention_config.backend.get_class()
        monkeypatch.setenv("XSPLIT_ANY_ENGINE_RELEASE", "1")
        assert config.attention_config.backend.get_class().__name__ == "GqaBackend"


def test_a_model_that_takes_another_backend_is_reported(configured, monkeypatch):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    warnings, started = [], []
    monkeypatch.setattr(f"{plugin.__name__}._common.log.warning", lambda *a: warnings.append(a))
    with configured("gqa") as config:
        worker = SimpleNamespace(initialize_from_config=started.append)
        wrapper = SimpleNamespace(vllm_config=config, worker=worker, global_rank=0)
        gqa_layer(config, prefix="layers.0.attn", attn_backend=TritonAttentionBackend)
        with pytest.raises(xsplit.BackendError, match="took TritonAttentionBackend"):
            WorkerWrapperBase.initialize_from_config(wrapper, ["refused"])
        gqa_layer(config, prefix="layers.1.attn")
        WorkerWrapperBase.initialize_from_config(wrapper, ["mixed"])
        config.attention_config.backend = None
        WorkerWrapperBase.initialize_from_config(wrapper, ["not chosen"])
    assert started == ["mixed", "not chosen"]
    assert [warning[1] for warning in warnings] == ["TritonAttentionBackend"]


def test_another_plugins_backend_keeps_its_place(monkeypatch):
    custom = registry.AttentionBackendEnum.CUSTOM
    monkeypatch.setitem(registry._ATTN_OVERRIDES, custom, "other.Backend")
    plugin.register()
    assert custom.get_path() == "other.Backend"
