"""vLLM's backend for multi-head, grouped and multi-query attention."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

import xsplit

from .._serving import Requests, Step, refuse, refuse_present
from . import _nvfp4, _prefill
from ._common import (
    DecodeGraphs,
    Traits,
    fp8_dtype,
    plan_layer,
    prefill_on_xsplit,
    prefix_finder,
    reserve_scratch,
)


@dataclass
class GqaMetadata:
    calls: list[Requests]
    prefills: _prefill.Prefills | None
    # Other parts of vLLM look for these two on any backend's metadata.
    num_actual_tokens: int
    slot_mapping: Tensor


class GqaBuilder(DecodeGraphs, AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self.spread = layers[layer_names[0]].impl.spread
        refuse_present(
            {
                "values of another width than the keys": any(
                    layers[name].head_size_v != layers[name].head_size for name in layer_names
                ),
                "reference sliding windows (R-SWA)": vllm_config.model_config.rswa_window,
                "a replicated cache under context parallelism": (
                    self.spread and not getattr(kv_cache_spec, "dcp_sharded", True)
                ),
            }
        )
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        self.prefill_on_xsplit = prefill_on_xsplit() or layers[layer_names[0]].impl.nvfp4
        impls = (layers[name].impl for name in layer_names)
        sharing = (impl for impl in impls if impl.window is None and impl.alibi_slopes is None)
        self.with_prefixes = prefix_finder(sharing, kv_cache_spec, vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> GqaMetadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            refuse("attention that is not causal")
        count = batch.num_reqs
        starts = batch.query_start_loc_cpu[: count + 1].tolist()
        seq_lens = batch.dcp_local_seq_lens if self.spread else batch.seq_lens
        step = Step(starts, batch.query_start_loc, seq_lens, batch.block_table_tensor)
        decodes, _, rows, _ = split_decodes_and_prefills(batch, self.reorder_batch_threshold)

        calls = [self.with_prefixes(step.leading(decodes, rows))] if rows else []
        prefills = None
        if decodes < count and self.prefill_on_xsplit:
            calls += step.pieces(rows)
        elif decodes < count:
            arguments = {
                "cu_seqlens_q": batch.query_start_loc[decodes : count + 1] - rows,
                "max_seqlen_q": batch.max_query_len,
                "seqused_k": batch.seq_lens[decodes:count],
                "max_seqlen_k": batch.max_seq_len,
                "block_table": batch.block_table_tensor[decodes:count],
            }
            prefills = _prefill.Prefills(slice(rows, starts[-1]), arguments)
            if self.spread:
                prefills = self.spread.older_tokens(prefills)
        return GqaMetadata(calls, prefills, batch.num_actual_tokens, batch.slot_mapping)


class GqaImpl(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        refuse_present(
            {
                f"{attn_type} attention": attn_type != AttentionType.DECODER,
                **{f"the layer option {name}": True for name in others},
            }
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = float(scale)
        self.window = sliding_window
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.softcap = logits_soft_cap or None
        self.sinks = sinks
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.as_tensor(
                alibi_slopes, dtype=torch.float32, device=current_platform.device_type
            )
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.fp8, self.nvfp4 = fp8_dtype(kv_cache_dtype), kv_cache_dtype == _nvfp4.NAME

        self.flash_version = _prefill.flash_version(
            head_size, self.fp8 is not None, alibi_slopes is not None, sinks is not None
        )
        self.spread = self._spread_context() if self.dcp_world_size > 1 else None
        dtype = torch.get_default_dtype()  # the model's, while vLLM builds it
        stored = torch.uint8 if self.nvfp4 else self.fp8
        prefill = f"FlashAttention {self.flash_version}" if self.flash_version else "Triton"
        self.plan = plan_layer(
            xsplit.GqaShape(
                num_heads * self.dcp_world_size, num_kv_heads, head_size, dtype, stored
            ),
            "xsplit" if self.nvfp4 else prefill,  # vLLM's own kernels do not read NVFP4
        )

    def _spread_context(self) -> Any:
        from ._context_parallel import SpreadContext

        features = {
            "sliding windows": self.window,
            "sinks": self.sinks is not None,
            "ALiBi": self.alibi_slopes is not None,
            "a quantised cache": self.fp8 or self.nvfp4,
            "batch invariance": envs.VLLM_BATCH_INVARIANT,
            "several KV heads a rank": self.num_kv_heads > 1,
            "a cache shared between layers": self.kv_sharing_target_layer_name,
        }
        refuse_present({f"context parallelism with {name}": on for name, on in features.items()})
        if self.flash_version != 3:
            refuse("context parallelism where FlashAttention-3 cannot prefill")
        parallel_config = get_current_vllm_config().parallel_config
        return SpreadContext(self.dcp_rank, self.dcp_world_size, parallel_config)

    def _planes(self, layer: Any, kv_cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The keys, the values, and their scales as keywords of a call."""
        scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        if self.nvfp4:
            k, v, block_scales = _nvfp4.planes(kv_cache, self.head_size)
            return k, v, scales | block_scales
        kv_cache = kv_cache.view(self.fp8) if self.fp8 else kv_cache
        k, v = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        return k, v, scales if self.fp8 else {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel():
            rows = slice(len(slot_mapping))  # the others pad a graph
            k, v, scales = self._planes(layer, kv_cache)
            xsplit.write_kv(k, v, key[rows], value[rows], slot_mapping, **scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: GqaMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            refuse("attention fused with the quantisation of its output")
        if attn_metadata is None:
            reserve_scratch(self.plan, query.device)
            return output.zero_()
        k, v, scales = self._planes(layer, kv_cache)
        if self.spread:
            self.spread.attend(self, attn_metadata, (query, key, value), k, v, output)
            return output
        for requests in attn_metadata.calls:
            requests.attend(
                xsplit.decode, query, k, v,
                out=output,
                scale=self.scale,
                window=self.window,
                softcap=self.softcap,
                sinks=self.sinks,
                alibi_slopes=self.alibi_slopes,
                policy=self.plan.policy,
                prefixes=requests.prefixes.get(self.plan.shape),
                **scales,
            )  # fmt: skip
        if attn_metadata.prefills is not None:
            _prefill.attend(self, layer, attn_metadata.prefills, query, k, v, output)
        return output


class GqaBackend(Traits, AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = [
        *AttentionBackend.supported_kv_cache_dtypes, "fp8", "fp8_e4m3", "fp8_e5m2",
    ]  # fmt: skip
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type:
        return GqaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return GqaBuilder

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    # vLLM 0.26 asks for the layout, and later releases choose it: any has these axes.
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        if cache_dtype_str == _nvfp4.NAME:
            return num_blocks, *_nvfp4.page_shape(num_kv_heads, block_size, head_size)
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

        return TritonAttentionBackend.get_kv_cache_stride_order(include_num_layers_dimension)


class Nvfp4Backend(_nvfp4.Layout, GqaBackend):
    supported_kv_cache_dtypes: ClassVar = [*GqaBackend.supported_kv_cache_dtypes, _nvfp4.NAME]
