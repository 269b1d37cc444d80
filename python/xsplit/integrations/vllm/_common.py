"""What the three kinds of vLLM backend share."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf

from .._serving import PrefixFinder, announce, policy_for, refuse
from . import backend_name

log = init_logger("vllm.xsplit")


class Traits:
    """Comes first among the bases of each backend."""

    get_name = staticmethod(backend_name)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]  # what vLLM's prefill kernels need

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # calls are shaped by the host's query lengths


class DecodeGraphs:
    """Comes first among the bases of each builder. Steps with no prefill can be captured."""

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        # Over a context spread across ranks, vLLM treats several queries as a prefill.
        if vllm_config.parallel_config.decode_context_parallel_size > 1:
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return AttentionCGSupport.UNIFORM_BATCH


def fp8_dtype(kv_cache_dtype: str) -> torch.dtype | None:
    """vLLM stores such a cache as bytes."""
    if kv_cache_dtype != "fp8_e5m2":
        return current_platform.fp8_dtype() if kv_cache_dtype.startswith("fp8") else None
    if current_platform.is_rocm():
        refuse("an fp8_e5m2 cache on ROCm", "Use --kv-cache-dtype fp8.")
    return torch.float8_e5m2


def prefill_on_xsplit() -> bool:
    """A CPU has no other kernel. For invariance, a token must get the same bits in any step."""
    return current_platform.is_cpu() or envs.VLLM_BATCH_INVARIANT


def plan_layer(shape: Any, engine_prefill: str) -> Any:
    prefill = "xsplit" if prefill_on_xsplit() else engine_prefill
    policy = policy_for(envs.VLLM_BATCH_INVARIANT)
    return announce(log, shape, policy, current_platform.device_type, prefill)


def prefix_finder(impls: Iterable[Any], kv_cache_spec: Any, vllm_config: Any) -> PrefixFinder:
    """A rank's part of a spread context is read without it."""
    plans = [impl.plan for impl in impls if impl.dcp_world_size == 1]
    caches = vllm_config.cache_config.enable_prefix_caching
    return PrefixFinder(plans, kv_cache_spec.block_size, caches)


def reserve_scratch(plan: Any, device: torch.device) -> None:
    """vLLM sizes the cache by the peak memory of a run that skips attention."""
    torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=device)
