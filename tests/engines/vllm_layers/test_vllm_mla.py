"""vLLM's `MLAAttention` layer on xsplit, dense and sparse."""

import expected
import pytest
import torch
from vllm_steps import (
    PAGE,
    PAGES,
    SCALE,
    STEPS,
    Step,
    build,
    mla_layer,
    spread,
)

import xsplit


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
