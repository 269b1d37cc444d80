"""Other libraries on the same workload. Their planning and any padding are left out of the time."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import xsplit

from .workload import Contender, Workload

_WORKSPACE_BYTES = 256 << 20
_FLASHMLA_MULTIPLE = 64  # of heads, and of a list's width


def workspace() -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _is_ragged(w: Workload) -> bool:
    return len(set(w.case.lens)) > 1


def _paged(w: Workload, layer: int) -> tuple[Tensor, Tensor]:
    return w.calls[layer]["k_cache"], w.calls[layer]["v_cache"]


def _unpaged(w: Workload) -> list[list[Tensor]]:
    """For each layer, K and V as `[all tokens, Hkv, D]`. Reading these is an easier job."""
    table = w.calls[0]["block_table"].long()
    slots = (table[:, :, None] * w.page + torch.arange(w.page, device=w.device)).flatten(1)
    live = slots[torch.arange(slots.size(1), device=w.device) < w.calls[0]["seq_lens"][:, None]]
    return [
        [
            cache.view(torch.uint8).flatten(0, 1)[live].view(cache.dtype)
            for cache in _paged(w, layer)
        ]
        for layer in range(w.layers)
    ]


def flashinfer(w: Workload, **options: Any) -> Contender:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper as Wrapper

    shape, q = w.case.shape, w.q.flatten(0, 1)
    wrapper = Wrapper(workspace(), "NHD", use_tensor_cores=True, backend="fa2")
    wrapper.plan(
        *(w.page_indptr, w.page_ids, (w.calls[0]["seq_lens"] - 1) % w.page + 1),
        *(shape.q_heads, shape.kv_heads, shape.head_dim, w.page),
        q_data_type=q.dtype,
        kv_data_type=_paged(w, 0)[0].dtype,
        q_len_per_req=w.case.q_len,
        **options,
    )
    caches = [_paged(w, layer) for layer in range(w.layers)]
    return lambda layer: wrapper.run(q, caches[layer])


def _flashinfer_fixed_splits(w: Workload) -> Contender | None:
    """Its own plan does not split a large ragged batch."""
    return flashinfer(w, fixed_split_size=2048 // w.page) if _is_ragged(w) else None


def xqa(w: Workload) -> Contender:
    from flashinfer import decode

    case, call = w.case, w.calls[0]
    drafts = case.q_len > 1
    mask = (
        decode._make_xqa_mtp_causal_mask(len(case.lens), case.q_len, w.device) if drafts else None
    )
    rest = (
        workspace(),
        call["block_table"],
        call["seq_lens"],
        max(case.lens),
        w.q.size(-1) ** -0.5,
    )
    return lambda layer: decode.xqa_batch_decode_with_kv_cache(
        w.q.flatten(0, 1), _paged(w, layer), *rest, q_len_per_req=case.q_len, mask=mask
    )


def flash_attention_3(w: Workload) -> Contender:
    import fa3_fwd_interface as fa3

    case, caches = w.case, _unpaged(w)
    q, causal, batch = w.q.to(caches[0][0].dtype), case.q_len > 1, len(case.lens)
    if not _is_ragged(w):
        batched = [[cache.unflatten(0, (batch, -1)) for cache in pair] for pair in caches]
        return lambda layer: fa3.flash_attn_with_kvcache(q, *batched[layer], causal=causal)
    query_bounds = w.indices(range(0, (batch + 1) * case.q_len, case.q_len))
    key_bounds = w.indices(pad(w.calls[0]["seq_lens"].cumsum(0), (1, 0)))
    sizes = (query_bounds, key_bounds, case.q_len, max(case.lens))
    return lambda layer: fa3.flash_attn_varlen_func(
        q.flatten(0, 1), *caches[layer], *sizes, causal=causal, num_splits=0, pack_gqa=True
    )


def sdpa(backend: SDPBackend, w: Workload) -> Contender | None:
    if _is_ragged(w) or w.case.q_len > 1 or _paged(w, 0)[0].dtype != w.q.dtype:
        return None
    split = (len(w.case.lens), -1)
    caches = [[t.unflatten(0, split).transpose(1, 2) for t in pair] for pair in _unpaged(w)]

    def run(layer: int) -> Tensor:
        with sdpa_kernel(backend):
            k, v = caches[layer]
            return scaled_dot_product_attention(w.q.transpose(1, 2), k, v, enable_gqa=True)

    return run


def _flashmla(w: Workload) -> Contender:
    from sgl_kernel import flash_mla

    call, metadata = w.calls[0], flash_mla.get_mla_metadata()[0]
    rest = (call["block_table"], call["seq_lens"], w.case.shape.value_dim, metadata)
    return lambda layer: flash_mla.flash_mla_with_kvcache(
        w.q, w.calls[layer]["kv_cache"][:, :, None], *rest, causal=w.case.q_len > 1
    )[0]


def _flashinfer_mla(w: Workload) -> Contender:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper as Wrapper

    case, shape = w.case, w.case.shape
    dims = (shape.value_dim, shape.head_dim - shape.value_dim)
    wrapper = Wrapper(workspace(), backend="fa3")
    wrapper.plan(
        w.indices(range(0, (len(case.lens) + 1) * case.q_len, case.q_len)),
        *(w.page_indptr, w.page_ids, w.calls[0]["seq_lens"], shape.q_heads, *dims, w.page),
        *(case.q_len > 1, shape.head_dim**-0.5, w.q.dtype, w.q.dtype),
    )
    q = w.q.flatten(0, 1).split(dims, -1)
    return lambda layer: wrapper.run(*q, *w.calls[layer]["kv_cache"].split(dims, -1))


def _flashmla_sparse(w: Workload) -> Contender:
    from sgl_kernel import flash_mla

    heads, metadata = w.case.shape.q_heads, flash_mla.get_mla_metadata()[0]
    spare = -heads % _FLASHMLA_MULTIPLE
    q, sinks = pad(w.q, (0, 0, 0, spare)), w.calls[0].arguments.get("sinks")

    def part(kv: xsplit.SparseKV | None) -> tuple[Tensor | None, Tensor | None]:
        if kv is None:
            return None, None
        indices = pad(kv.indices, (0, -kv.indices.size(1) % _FLASHMLA_MULTIPLE), value=-1)
        return kv.cache[:, :, None].view(torch.float8_e4m3fn), indices[:, None]

    parts = [(*part(call["main"]), *part(call.arguments.get("extra"))) for call in w.calls]
    shared = {
        "is_fp8_kvcache": True,
        "attn_sink": None if sinks is None else pad(sinks, (0, spare)),
    }

    def run(layer: int) -> Tensor:
        cache, indices, extra, extra_indices = parts[layer]
        lists = {
            "indices": indices,
            "extra_k_cache": extra,
            "extra_indices_in_kvcache": extra_indices,
        }
        arguments = (q, cache, None, None, w.case.shape.value_dim, metadata)
        return flash_mla.flash_mla_with_kvcache(*arguments, **lists, **shared)[0][:, :, :heads]

    return run


class Rival(NamedTuple):
    name: str  # with a star if it reads an unpaged copy of the cache
    operator: str
    module: str
    prepare: Callable[[Workload], Contender | None]  # None where it has no such mode


RIVALS = (
    Rival("FlashInfer", "decode", "flashinfer", flashinfer),
    Rival("FlashInfer, 2K splits", "decode", "flashinfer", _flashinfer_fixed_splits),
    Rival("XQA", "decode", "flashinfer", xqa),
    Rival("FlashAttention-3*", "decode", "fa3_fwd_interface", flash_attention_3),
    Rival("cuDNN*", "decode", "torch", partial(sdpa, SDPBackend.CUDNN_ATTENTION)),
    Rival("SDPA*", "decode", "torch", partial(sdpa, SDPBackend.FLASH_ATTENTION)),
    Rival("FlashMLA", "mla_decode", "sgl_kernel", _flashmla),
    Rival("FlashInfer", "mla_decode", "flashinfer", _flashinfer_mla),
    Rival("FlashMLA", "sparse_decode", "sgl_kernel", _flashmla_sparse),
)


def installed(operator: str) -> list[Rival]:
    return [rival for rival in RIVALS if rival.operator == operator and find_spec(rival.module)]
