"""vLLM's own prefill kernels for grouped-query attention."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.platforms import current_platform
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.kv_cache_interface import get_kv_quant_mode


@dataclass(frozen=True)
class Prefills:
    """A step's requests from its first prefill on. `arguments` are named as both kernels do."""

    rows: slice
    arguments: dict[str, Any]


def flash_version(head_size: int, fp8: bool, alibi: bool, sinks: bool) -> int | None:
    """The FlashAttention that takes such a layer. None leaves it to the Triton kernel."""
    # FlashAttention reads an fp8 cache only with fp8 queries.
    if not current_platform.is_cuda() or fp8 or alibi or head_size > 256:
        return None
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

    version = get_flash_attn_version(head_size=head_size, has_sinks=sinks)
    return None if sinks and version == 2 else version


def flash(impl: Any, q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Any:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(
        **_shared(impl, q, k, v), s_aux=impl.sinks, fa_version=impl.flash_version, **arguments
    )


def attend(
    impl: Any, layer: Any, prefills: Prefills, q: Tensor, k: Tensor, v: Tensor, out: Tensor
) -> None:
    q, arguments = q[prefills.rows], prefills.arguments | {"out": out[prefills.rows]}
    if impl.flash_version:
        flash(impl, q, k, v, causal=True, **arguments)
        return
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    unified_attention(
        **_shared(impl, q, k, v),
        **arguments,
        causal=True,
        sinks=impl.sinks,
        alibi_slopes=impl.alibi_slopes,
        q_descale=None,
        k_descale=layer._k_scale,
        v_descale=layer._v_scale,
        kv_quant_mode=get_kv_quant_mode(impl.kv_cache_dtype),
    )


def _shared(impl: Any, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
    return {
        "q": q,
        "k": canonicalize_singleton_dim_strides(k),
        "v": canonicalize_singleton_dim_strides(v),
        "softmax_scale": impl.scale,
        "window_size": impl.sliding_window,
        "softcap": impl.softcap or 0,
    }
