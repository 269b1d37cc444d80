"""Grouped-query attention over a context that vLLM has dealt out to several ranks.

The ranks share one KV head. Each attends with the queries of all to its own tokens, and vLLM joins
the results by their lse. A prefill's new tokens attend to each other apart, on their own rank.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

import xsplit

from ._prefill import Prefills, flash


@dataclass(frozen=True)
class SpreadContext:
    rank: int
    ranks: int
    parallel_config: Any

    def older_tokens(self, prefills: Prefills) -> Prefills:
        """The same requests, over this rank's share of the tokens that they had before the step."""
        given = prefills.arguments
        older = given["seqused_k"] - given["cu_seqlens_q"].diff()
        turn = self.parallel_config.cp_kv_cache_interleave_size
        here = get_dcp_local_seq_lens(older, self.ranks, self.rank, turn)
        return Prefills(prefills.rows, given | {"seqused_k": here})

    def attend(
        self, impl: Any, metadata: Any, new: tuple[Tensor, ...], k: Tensor, v: Tensor, out: Tensor
    ) -> None:
        """`new` holds the step's own queries, keys and values."""
        group, rows, prefills = get_dcp_group(), metadata.num_actual_tokens, metadata.prefills
        q = group.all_gather(new[0][:rows].contiguous(), dim=1)
        part = torch.zeros_like(q)
        lse = torch.zeros(q.shape[:2], dtype=torch.float32, device=q.device)
        for requests in metadata.calls:
            _, lse[requests.rows] = requests.attend(
                xsplit.decode, q, k, v,
                out=part, return_lse=True, scale=impl.scale, softcap=impl.softcap,
            )  # fmt: skip
        if prefills is not None:
            late = prefills.rows
            _, by_head = flash(
                impl, q[late], k, v,
                out=part[late], causal=False, return_softmax_lse=True, **prefills.arguments,
            )  # fmt: skip
            lse[late] = by_head.T

        all_to_all = self.parallel_config.dcp_comm_backend == "a2a"
        join = flash_attn.dcp_a2a_lse_reduce if all_to_all else flash_attn.cp_lse_ag_out_rs
        out[:rows], lse = join(part, lse, group, return_lse=True)
        if prefills is not None:
            bounds, longest = (prefills.arguments[key] for key in ("cu_seqlens_q", "max_seqlen_q"))
            own, by_head = flash(
                impl, *(tensor[late] for tensor in new),
                causal=True, return_softmax_lse=True,
                cu_seqlens_q=bounds, cu_seqlens_k=bounds,
                max_seqlen_q=longest, max_seqlen_k=longest,
            )  # fmt: skip
            outs, lses = torch.stack([out[late], own]), torch.stack([lse[late], by_head.T])
            out[late], _ = xsplit.merge_states(outs, lses)
