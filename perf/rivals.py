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

from . import PerfError, paged_fa3, random_shapes
from .workload import Contender, Workload

_WORKSPACE_BYTES = 512 << 20
_VLLM_GRAPH_SPLITS = 32  # the most that vLLM allows FlashAttention-3 in a graph
_FLASHMLA_MULTIPLE = 64  # of heads, and of a list's width
# Rivals that round q to fp8 are off by 4e-2. Far beyond that, the call computes something else.
_MOST_ERROR = 0.1
FLASH_ATTENTION_3 = "FlashAttention-3*"


def _workspace(w: Workload) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=w.device)


def _lengths_vary(w: Workload) -> bool:
    return len(set(w.case.lens)) > 1


def _pages(w: Workload) -> tuple[Tensor, Tensor, Tensor]:
    """FlashInfer's flat table, with the keys in each request's last page."""
    return w.page_indptr, w.page_ids, (w.calls[0]["seq_lens"] - 1) % w.page + 1


def flashinfer(w: Workload, **options: Any) -> Contender:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper as Wrapper

    shape, q, caches = w.case.shape, w.q.flatten(0, 1), w.paged
    wrapper = Wrapper(_workspace(w), "NHD", use_tensor_cores=True, backend="fa2")
    wrapper.plan(
        *_pages(w),
        *(shape.q_heads, shape.kv_heads, shape.head_dim, w.page),
        q_data_type=q.dtype,
        kv_data_type=caches[0][0].dtype,
        q_len_per_req=w.case.max_q_len,
        **options,
    )
    return lambda layer: wrapper.run(q, caches[layer])


def _flashinfer_ragged(w: Workload) -> Contender:
    """Only its prefill wrapper takes queries of several lengths."""
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper

    shape = w.case.shape
    wrapper = Wrapper(_workspace(w), "NHD", backend="fa2")
    wrapper.plan(
        *(w.query_bounds, *_pages(w), shape.q_heads, shape.kv_heads, shape.head_dim, w.page),
        causal=True,
        q_data_type=w.q.dtype,
    )
    return lambda layer: wrapper.run(w.q, w.paged[layer])


def flashinfer_cascade(w: Workload) -> Contender | None:
    """It is handed the tree, and runs on the fa2 kernels, which split long keys."""
    import flashinfer

    if not w.case.shared:
        return None
    shape, space, q = w.case.shape, _workspace(w), w.q.flatten(0, 1)
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(len(w.levels), space)
    wrapper._batch_prefill_wrappers = [
        flashinfer.BatchPrefillWithPagedKVCacheWrapper(space, "NHD", backend="fa2")
        for _ in w.levels
    ]
    in_last_page = [w.page] * len(w.case.shared) + [(w.case.lens[0] - 1) % w.page + 1]
    wrapper.plan(
        [w.indices(range(0, len(q) + 1, len(q) // len(level))) for level in w.levels],
        [w.indices(range(0, level.numel() + 1, level.size(1))) for level in w.levels],
        [level.flatten() for level in w.levels],
        [w.indices([n] * len(level)) for n, level in zip(in_last_page, w.levels, strict=True)],
        *(shape.q_heads, shape.kv_heads, shape.head_dim, w.page),
        q_data_type=q.dtype,
        kv_data_type=w.paged[0][0].dtype,
    )
    return lambda layer: wrapper.run(q, w.paged[layer])


def _flashinfer_any(w: Workload) -> Contender:
    return _flashinfer_ragged(w) if w.case.from_engine else flashinfer(w)


def _flashinfer_fixed_splits(w: Workload) -> Contender | None:
    """Its own plan does not split a large ragged batch."""
    return flashinfer(w, fixed_split_size=2048 // w.page) if _lengths_vary(w) else None


def _xqa(w: Workload) -> Contender | None:
    from flashinfer import decode

    if w.case.group == random_shapes.GROUP:
        return None  # it would compile a module for nearly every case
    case, call, q = w.case, w.calls[0], w.q.flatten(0, 1)
    mask = None
    if case.max_q_len > 1:
        mask = decode._make_xqa_mtp_causal_mask(len(case.lens), case.max_q_len, w.device)
    rest = (_workspace(w), call["block_table"], call["seq_lens"], max(case.lens))
    return lambda layer: decode.xqa_batch_decode_with_kv_cache(
        q, w.paged[layer], *rest, q.size(-1) ** -0.5, q_len_per_req=case.max_q_len, mask=mask
    )


def _flash_attention_3(w: Workload) -> Contender:
    import fa3_fwd_interface as fa3

    case, caches = w.case, w.unpaged
    q, causal = w.q.to(caches[0][0].dtype), case.max_q_len > 1
    if not _lengths_vary(w):
        batched = [[cache.unflatten(0, (len(q), -1)) for cache in pair] for pair in caches]
        return lambda layer: fa3.flash_attn_with_kvcache(q, *batched[layer], causal=causal)
    key_bounds = w.indices(pad(w.calls[0]["seq_lens"].cumsum(0), (1, 0)))
    sizes = (w.query_bounds, key_bounds, case.max_q_len, max(case.lens))
    return lambda layer: fa3.flash_attn_varlen_func(
        q.flatten(0, 1), *caches[layer], *sizes, causal=causal, num_splits=0, pack_gqa=True
    )


def _sdpa(backend: SDPBackend, w: Workload) -> Contender | None:
    if _lengths_vary(w) or w.case.max_q_len > 1 or w.paged[0][0].dtype != w.q.dtype:
        return None
    q = w.q.transpose(1, 2)
    caches = [[t.unflatten(0, (len(q), -1)).transpose(1, 2) for t in pair] for pair in w.unpaged]

    def run(layer: int) -> Tensor:
        k, v = caches[layer]
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return run


def _flashmla(w: Workload) -> Contender:
    from sgl_kernel import flash_mla

    call, metadata = w.calls[0], flash_mla.get_mla_metadata()[0]
    rest = (call["block_table"], call["seq_lens"], w.case.shape.value_dim, metadata)
    return lambda layer: flash_mla.flash_mla_with_kvcache(
        w.q, w.calls[layer]["kv_cache"][:, :, None], *rest, causal=w.case.max_q_len > 1
    )[0]


def _flashinfer_mla(w: Workload) -> Contender:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper as Wrapper

    shape = w.case.shape
    dims = (shape.value_dim, shape.head_dim - shape.value_dim)
    wrapper = Wrapper(_workspace(w), backend="fa3")
    wrapper.plan(
        *(w.query_bounds, w.page_indptr, w.page_ids, w.calls[0]["seq_lens"]),
        *(shape.q_heads, *dims, w.page),
        *(w.case.max_q_len > 1, shape.head_dim**-0.5, w.q.dtype, w.q.dtype),
    )
    q = w.q.flatten(0, 1).split(dims, -1)
    return lambda layer: wrapper.run(*q, *w.calls[layer]["kv_cache"].split(dims, -1))


def _cache_and_list(kv: xsplit.SparseKV | None) -> tuple[Tensor | None, Tensor | None]:
    if kv is None:
        return None, None
    indices = pad(kv.indices, (0, -kv.indices.size(1) % _FLASHMLA_MULTIPLE), value=-1)
    return kv.cache[:, :, None].view(torch.float8_e4m3fn), indices[:, None]


def _flashmla_sparse(w: Workload) -> Contender:
    from sgl_kernel import flash_mla

    heads, metadata = w.case.shape.q_heads, flash_mla.get_mla_metadata()[0]
    spare = -heads % _FLASHMLA_MULTIPLE
    q, sinks = pad(w.q, (0, 0, 0, spare)), w.calls[0].arguments.get("sinks")
    sinks = None if sinks is None else pad(sinks, (0, spare))
    parts = [[_cache_and_list(c.arguments.get(p)) for p in ("main", "extra")] for c in w.calls]

    def run(layer: int) -> Tensor:
        (cache, indices), (extra, extra_indices) = parts[layer]
        out, _ = flash_mla.flash_mla_with_kvcache(
            *(q, cache, None, None, w.case.shape.value_dim, metadata),
            is_fp8_kvcache=True,
            indices=indices,
            attn_sink=sinks,
            extra_k_cache=extra,
            extra_indices_in_kvcache=extra_indices,
        )
        return out[:, :, :heads]

    return run


class Rival(NamedTuple):
    name: str  # with a star if it reads an unpaged copy of the cache
    operator: str
    module: str
    prepare: Callable[[Workload], Contender | None]  # None where it has no such mode
    serves_engines: bool = False  # whether it takes ragged queries on a paged cache

    def checked(self, w: Workload) -> Contender | None:
        serves = w.case.has_rivals and (self.serves_engines or not w.case.from_engine)
        contender = self.prepare(w) if serves else None
        if contender and not (error := w.error(contender)) < _MOST_ERROR:
            raise PerfError(f"its output is off by {error:.1e}")
        return contender


RIVALS = (
    Rival("FlashInfer", "decode", "flashinfer", _flashinfer_any, serves_engines=True),
    Rival("FlashInfer, 2K splits", "decode", "flashinfer", _flashinfer_fixed_splits),
    Rival("FlashInfer's cascade", "decode", "flashinfer", flashinfer_cascade),
    Rival("XQA", "decode", "flashinfer", _xqa),
    Rival(FLASH_ATTENTION_3, "decode", "fa3_fwd_interface", _flash_attention_3),
    Rival("cuDNN*", "decode", "torch", partial(_sdpa, SDPBackend.CUDNN_ATTENTION)),
    Rival("SDPA*", "decode", "torch", partial(_sdpa, SDPBackend.FLASH_ATTENTION)),
    Rival("FlashMLA", "mla_decode", "sgl_kernel", _flashmla),
    Rival("FlashInfer", "mla_decode", "flashinfer", _flashinfer_mla),
    Rival("FlashMLA", "sparse_decode", "sgl_kernel", _flashmla_sparse),
    *(
        Rival(name, operator, "vllm", partial(paged_fa3.contender, splits), serves_engines=True)
        for name, splits in (("vLLM's FA3", _VLLM_GRAPH_SPLITS), ("vLLM's FA3, any splits", 0))
        for operator in ("decode", "mla_decode")
    ),
)
NAMES = frozenset(rival.name for rival in RIVALS)


def installed(operator: str) -> list[Rival]:
    return [rival for rival in RIVALS if rival.operator == operator and find_spec(rival.module)]
