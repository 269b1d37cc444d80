"""vLLM's `Attention` layer on xsplit."""

import ast
import sys
from pathlib import Path
from types import SimpleNamespace

import expected
import pytest
import torch
import vllm
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import nvfp4_split_data_scale
from vllm.v1.attention.backends import flash_attn
from vllm_steps import (
    LONG_PREFILLS,
    PAGE,
    PAGES,
    SCALE,
    STEPS,
    Step,
    TwoRanks,
    build,
    builder_for,
    spread,
)

import xsplit
from xsplit.integrations import vllm as plugin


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
