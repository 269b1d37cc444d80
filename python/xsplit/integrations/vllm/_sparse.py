"""vLLM's backend for DeepSeek-V3.2's sparse latent attention. vLLM's indexer picks the keys."""

from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import sparse_mla_attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

import xsplit

from .._serving import refuse_present
from ._common import DecodeGraphs, Traits, plan_layer, prefill_on_xsplit
from ._mla import LATENT, ROPE, joined, refuse_latent_options

_PACKED = "fp8_ds_mla"
_PACKED_BYTES = 656


class SparseBuilder(DecodeGraphs, sparse_mla_attention.SparseMLACommonMetadataBuilder):
    # vLLM 0.26 leaves the class to each backend, and fills it by keyword.
    metadata_cls = getattr(sparse_mla_attention, "SparseMLACommonMetadata", SimpleNamespace)

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        longest = vllm_config.scheduler_config.max_num_batched_tokens if prefill_on_xsplit() else 1
        self._init_reorder_batch_threshold(longest, supports_spec_as_decode=True)


class SparseImpl(sparse_mla_attention.SparseMLACommonImpl):
    supports_dcp = False
    supports_pcp = False

    def __init__(self, **options: Any) -> None:
        refuse_latent_options(options)
        refuse_present(
            {
                "sparse MLA with context parallelism": self.dcp_world_size > 1,
                "sparse MLA on ROCm": current_platform.is_rocm(),
            }
        )
        super().__init__(**options)
        self.supports_quant_query_input = False
        self.format = "v32" if self.kv_cache_dtype == _PACKED else "plain"
        shape = xsplit.SparseShape(self.num_heads, self.format, LATENT + ROPE)
        self.plan = plan_layer(shape, "vLLM's MLA prefill while dense, then on xsplit")

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        q = joined(q)
        positions = self.topk_indices_buffer[: len(q)]
        slots = triton_convert_req_index_to_global_index(
            attn_metadata.req_id_per_token[: len(q)],
            attn_metadata.block_table,
            positions,
            BLOCK_SIZE=kv_c_and_k_pe_cache.shape[1],
            NUM_TOPK_TOKENS=positions.shape[1],
        )
        keys = xsplit.SparseKV(kv_c_and_k_pe_cache, slots, format=self.format)
        return xsplit.sparse_decode(q, keys, scale=self.scale, policy=self.plan.policy), None


class SparseBackend(Traits, AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", _PACKED]

    @staticmethod
    def get_impl_cls() -> type:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return SparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [64]  # the indexer's

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [LATENT + ROPE]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, block_size, _PACKED_BYTES if cache_dtype_str == _PACKED else head_size
