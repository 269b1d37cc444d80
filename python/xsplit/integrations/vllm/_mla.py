"""vLLM's backend for dense latent attention. Prefill and the cache writer are inherited."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)

import xsplit

from .._serving import Requests, Step, refuse_present
from ._common import (
    DecodeGraphs,
    Traits,
    fp8_dtype,
    plan_layer,
    prefill_on_xsplit,
    prefix_finder,
    reserve_scratch,
)

LATENT, ROPE = 512, 64


def refuse_latent_options(options: dict[str, Any]) -> None:
    """`options` are the keywords that vLLM gives an MLA implementation."""
    widths = options["kv_lora_rank"], options["qk_rope_head_dim"]
    refuse_present(
        {
            f"MLA with latent and rotary widths {widths}": widths != (LATENT, ROPE),
            "MLA with a sliding window": options["sliding_window"] is not None,
            "MLA with ALiBi": options["alibi_slopes"] is not None,
            "MLA with a softcap": options["logits_soft_cap"],
            "MLA with sinks": options.get("sinks") is not None,
        }
    )


def joined(q: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    return q if isinstance(q, Tensor) else torch.cat(q, dim=-1)


@dataclass
class MlaDecodes(MLACommonDecodeMetadata):
    calls: list[Requests]


class MlaBuilder(DecodeGraphs, MLACommonMetadataBuilder):
    query_len_support = QueryLenSupport.VARLEN

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        impls = (layers[name].impl for name in layer_names)
        self.with_prefixes = prefix_finder(impls, kv_cache_spec, vllm_config)
        self.longest_decode: int = self.reorder_batch_threshold
        if prefill_on_xsplit() and self.dcp_world_size == 1:
            self.reorder_batch_threshold: int = vllm_config.scheduler_config.max_num_batched_tokens

    def _build_decode(
        self,
        *,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **bounds: int,
    ) -> MlaDecodes:
        starts = query_start_loc_cpu.tolist()
        step = Step(starts, query_start_loc_device, seq_lens_device, block_table_tensor)
        count = len(starts) - 1
        if step.longest_query(0, count) > self.longest_decode:
            calls = step.pieces()
        else:
            calls = [self.with_prefixes(step.leading(count, num_decode_tokens))]
        return MlaDecodes(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            calls=calls,
        )


class MlaImpl(MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, **options: Any) -> None:
        refuse_latent_options(options)
        ranks = self.dcp_world_size  # each attends with the heads of all
        if ranks > 1:
            features = {
                "invariance": envs.VLLM_BATCH_INVARIANT,
                "an fp8 cache": fp8_dtype(options["kv_cache_dtype"]),
            }
            refuse_present(
                {f"{name} with context parallelism": on for name, on in features.items()}
            )
        super().__init__(**options)
        self.supports_quant_query_input = False
        self.fp8 = fp8_dtype(self.kv_cache_dtype)
        shape = xsplit.MlaShape(self.num_heads * ranks, torch.get_default_dtype(), self.fp8)
        self.plan = plan_layer(shape, "vLLM's MLA prefill")

    def reserve_workspace(self) -> None:
        reserve_scratch(self.plan, next(self.kv_b_proj.parameters()).device)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        q = joined(q)
        out = q.new_empty(*q.shape[:2], LATENT)
        lse = None
        for requests in attn_metadata.decode.calls:
            result = requests.attend(
                xsplit.mla_decode, q, kv_c_and_k_pe_cache,
                out=out,
                scale=self.scale,
                kv_scale=layer._k_scale if self.fp8 else None,
                policy=self.plan.policy,
                prefixes=requests.prefixes.get(self.plan.shape),
                return_lse=self.need_to_return_lse_for_decode,
            )  # fmt: skip
            if self.need_to_return_lse_for_decode:
                lse = result[1]  # of the only call: no request then has several queries
        return out, lse


class MlaBackend(Traits, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = [
        *MLACommonBackend.supported_kv_cache_dtypes, "fp8", "fp8_e4m3",
    ]  # fmt: skip

    @staticmethod
    def get_impl_cls() -> type:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return MlaBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [LATENT + ROPE]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
