"""vLLM's NVFP4 cache. A page is the keys' codes, their scales, the values' codes and theirs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._serving import refuse

NAME = "nvfp4"
_GROUP_DIMS = 16


def _token_bytes(dims: int) -> list[int]:
    """Of one head's codes, and of their scales."""
    return [dims // 2, dims // _GROUP_DIMS]


def planes(kv_cache: Tensor, dims: int) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The keys, the values, and their block scales as keywords of a call."""
    if not kv_cache[0].is_contiguous():
        refuse("an NVFP4 cache whose pages are not head-major", "Unset VLLM_KV_CACHE_LAYOUT.")
    _, slots, tokens, _ = kv_cache.shape
    rows = (slots // 2, tokens)
    sizes = [rows[0] * tokens * size for size in 2 * _token_bytes(dims)]
    k, k_scales, v, v_scales = (
        part.unflatten(1, (*rows, -1)).transpose(1, 2)
        for part in kv_cache.flatten(1).split(sizes, 1)
    )
    scales = {"k_block_scales": k_scales, "v_block_scales": v_scales}
    return k, v, {name: each.view(torch.float8_e4m3fn) for name, each in scales.items()}


def page_shape(heads: int, tokens: int, dims: int) -> tuple[int, int, int]:
    """As vLLM allocates it. Only its size means anything."""
    return 2 * heads, tokens, sum(_token_bytes(dims))


class Layout:
    """Comes first among the bases of a backend. Head-major pages keep a head's scales together."""

    # vLLM 0.26 calls this, and later releases the others.
    @classmethod
    def get_required_kv_cache_layout(cls) -> str:
        return "HND"

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        from vllm.v1.kv_cache_interface import KVCacheLayout

        return tuple(layout for layout in KVCacheLayout if layout.is_block_contiguous)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if not spec.kv_quant_mode.is_nvfp4:
            return spec
        slots, _, size = page_shape(spec.num_kv_heads, spec.block_size, spec.head_size)
        return replace(spec, num_head_slots=slots, state_content_bytes=size)
