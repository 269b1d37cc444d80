"""Checks at start-up that xsplit can serve a model, and pairs it with a prefill backend."""

import logging
from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec

import xsplit

from .._serving import announce, policy_for, refuse, refuse_present
from . import NAME
from ._backend import XsplitBackend, window_of
from ._cache import Cache

log = logging.getLogger(__name__)

_CHAIN_DRAFTERS = ("EAGLE", "EAGLE3", "STANDALONE")


def create_backend(runner: Any) -> Any:
    kernel = get_exec().kernel
    prefill = kernel.prefill_attention_backend or kernel.attention_backend
    if (kernel.decode_attention_backend or kernel.attention_backend) != NAME:
        refuse("prefill alone", f"Use --attention-backend {NAME}.")
    if runner.is_draft_worker:
        refuse("draft models", "Add --speculative-draft-attention-backend triton.")
    parallel = get_parallel()
    refuse_present(
        {
            "context parallelism in SGLang": max(parallel.attn_dcp_size, parallel.attn_cp_size) > 1,
            "diffusion language models": get_exec().dllm.dllm_algorithm,
        }
    )

    cache = Cache(runner)
    layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
    if runner.use_mla_backend:
        # Each layer has a twin with all heads unfolded, which only SGLang's own prefill uses.
        layers = [layer for layer in layers if layer.qk_head_dim == cache.width(layer)]
    shapes = [_shape_of(layer, cache, runner) for layer in layers]
    if not shapes:
        refuse("a model without attention layers of SGLang's own")

    invariant = get_exec().deterministic.enable_deterministic_inference
    paired = prefill == NAME and runner.device != "cpu" and not invariant
    if paired:
        prefill = _prefill_backend(runner, layers)
    _check_speculation(runner, layers, prefill)
    policy = policy_for(invariant)
    plans = [announce(log, shape, policy, runner.device, prefill) for shape in shapes]
    pairs = zip(layers, plans, strict=True)
    sharing = {layer.layer_id: plan for layer, plan in pairs if not window_of(layer)}

    backend = XsplitBackend(runner, cache, policy, sharing)
    if prefill == NAME and runner.use_mla_backend:
        _keep_prefill_latent()
    if paired:
        return HybridAttnBackend(runner, ATTENTION_BACKENDS[prefill](runner), backend)
    return backend


def _shape_of(layer: Any, cache: Cache, runner: Any) -> Any:
    refuse_present(
        {
            "cross attention": layer.is_cross_attention,
            "attention that is not causal": layer.attn_type != AttentionType.DECODER,
            "chunked local attention": layer.use_irope,
            f"the position encoding {layer.pos_encoding_mode}": layer.pos_encoding_mode != "NONE",
            "a temperature by position": layer.xai_temperature_len > 0,
            "a softcap other than tanh": layer.logit_cap and layer.logit_capping_method != "tanh",
            "windows anchored at a block": getattr(layer, "window_anchor_at_start", False),
            "outputs of another dtype": getattr(layer, "out_dtype", None),
            "windows that keep the prompt": getattr(runner, "prefill_aware_swa", False),
        }
    )
    keys, _ = cache.read(layer)
    if not runner.use_mla_backend:
        return xsplit.GqaShape(
            layer.tp_q_head_num, layer.tp_k_head_num, layer.qk_head_dim,
            runner.dtype, keys.dtype, layer.v_head_dim,
        )  # fmt: skip
    widths = layer.qk_head_dim, layer.v_head_dim
    refuse_present(
        {
            f"MLA with key and value widths {widths}": widths != (576, 512),
            "MLA with a scaled cache": layer.k_scale is not None and float(layer.k_scale) != 1,
            "MLA with a sliding window": window_of(layer),
            "MLA with a softcap": layer.logit_cap,
        }
    )
    return xsplit.MlaShape(layer.tp_q_head_num, runner.dtype, keys.dtype)


def _prefill_backend(runner: Any, layers: list[Any]) -> str:
    """FlashAttention-3 where SGLang would choose it, else Triton, which takes every layer.

    A latent model shapes its inputs by the backend's name, and for a name of ours as for Triton.
    """
    hopper = torch.version.cuda is not None and torch.cuda.get_device_capability()[0] == 9
    plain = all(layer.qk_head_dim == layer.v_head_dim <= 256 for layer in layers)
    return "fa3" if hopper and plain and runner.kv_cache_dtype != torch.float8_e5m2 else "triton"


def _check_speculation(runner: Any, layers: list[Any], prefill: str) -> None:
    spec = get_spec()
    algorithm = spec.speculative_algorithm
    if algorithm is None:
        return
    if algorithm == "NGRAM":
        refuse_present(
            {
                "n-gram drafts with MLA": runner.use_mla_backend,
                "n-gram drafts with sliding windows": any(map(window_of, layers)),
            }
        )
    elif algorithm not in _CHAIN_DRAFTERS:
        refuse(f"{algorithm} speculation")
    elif spec.speculative_eagle_topk != 1:
        refuse(f"trees of {algorithm} drafts", "Use --speculative-eagle-topk 1.")
    if prefill != NAME and spec.speculative_attention_mode != "decode":
        refuse(
            f"a single step while drafts are verified on {prefill}",
            "Add --speculative-attention-mode decode.",
        )


def _keep_prefill_latent() -> None:
    """Else a prompt with no cached prefix comes unfolded, with keys that are not in the cache."""
    from sglang.srt.models.deepseek_common.attention_backend_handler import (
        AttentionBackendRegistry,
        AttnForwardMethod,
    )

    AttentionBackendRegistry.register(NAME, lambda layer, batch: AttnForwardMethod.MLA)
