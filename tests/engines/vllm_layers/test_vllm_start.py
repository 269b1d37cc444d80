"""What the vLLM plugin refuses or reports at start-up."""

from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends import registry
from vllm_steps import (
    SCALE,
    STEPS,
    Step,
    build,
    mla_layer,
)

import xsplit
from xsplit.integrations import vllm as plugin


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
