"""SGLang's attention backend: a step's tables, and the calls that read them."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.runtime_context import get_memory, get_spec
from torch import Tensor

import xsplit

from .._serving import PrefixFinder, Requests, Step, refuse, refuse_present
from ._cache import Cache


def window_of(layer: Any) -> int | None:
    """SGLang counts the keys before a query, and xsplit the query's own too."""
    size = layer.sliding_window_size
    return size + 1 if size is not None and size > -1 else None


@dataclass(frozen=True)
class Tables:
    """What a step's layers read. SGLang's scheduler may change its own while the step runs."""

    seq_lens: Tensor
    pages: Tensor
    window_pages: Tensor | None
    window_slots: Tensor | None
    draft_mask: Tensor | None

    def first(self, requests: int, rows: int) -> "Tables":
        def cut(tensor: Tensor | None, count: int) -> Any:
            return None if tensor is None else tensor[:count]

        return Tables(
            self.seq_lens[:requests],
            self.pages[:requests],
            cut(self.window_pages, requests),
            cut(self.window_slots, rows),
            cut(self.draft_mask, requests),
        )


class XsplitBackend(AttentionBackend):
    # How much of the tables a step copies follows the host's lengths, so no graph may hold that.
    requires_eager_metadata = True

    def __init__(
        self, runner: Any, cache: Cache, policy: str | None, plans: dict[int, Any]
    ) -> None:
        """`plans` has, by their ids, the layers that can read a shared prefix once."""
        super().__init__()
        # SGLang's layers reach these through the backend.
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = getattr(runner, "runner_ids", None)
        self.data_type = runner.kv_cache_dtype

        self.cache, self.policy, self.device = cache, policy, runner.device
        self.shapes = {layer_id: plan.shape for layer_id, plan in plans.items()}
        caches = not get_memory().disable_radix_cache
        self.with_prefixes = PrefixFinder(plans.values(), cache.page_size, caches)
        self.latent = runner.use_mla_backend
        self.drafts = get_spec().speculative_num_draft_tokens
        self.tree_drafts = get_spec().speculative_algorithm == "NGRAM"
        # On a GPU each row of SGLang's tree mask starts with a flag for every older token.
        self.mask_has_context = runner.device != "cpu"
        self.max_pages = -(-self.req_to_token_pool.req_to_token.shape[1] // cache.page_size)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self.graph_tables = self._allocate(max_bs, max_num_tokens, self.max_pages)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """Prepares a step that runs eagerly."""
        batch = forward_batch
        if batch.forward_mode.is_idle() or batch.batch_size == 0:
            return
        # Few distinct widths keep xsplit's cache of checked calls small.
        width = min(1 << (self._pages_needed(batch) - 1).bit_length(), self.max_pages)
        self._fill(self._allocate(batch.batch_size, len(batch.out_cache_loc), width), batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Prepares a step that a graph captures or replays."""
        batch = forward_batch
        q_len = self._equal_q_len(batch)
        if q_len is None:
            refuse("prefill in a full CUDA graph", "Add --disable-prefill-cuda-graph.")
        self._fill(self.graph_tables.first(batch.batch_size, batch.batch_size * q_len), batch)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        """A draft model's tokens form a chain, so nothing prepared depends on them."""

    def _equal_q_len(self, batch: Any) -> int | None:
        if batch.forward_mode.is_target_verify():
            return self.drafts
        return 1 if batch.forward_mode.is_decode_or_idle() else None

    def _uncounted(self, batch: Any) -> int:
        """A step's lengths count its new tokens, unless they are drafts."""
        return self.drafts if batch.forward_mode.is_target_verify() else 0

    def _pages_needed(self, batch: Any) -> int:
        if batch.seq_lens_cpu is None:
            return self.max_pages
        longest = int(batch.seq_lens_cpu.max()) + self._uncounted(batch)
        return min(-(-longest // self.cache.page_size), self.max_pages)

    def _allocate(self, requests: int, rows: int, width: int) -> Tables:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self.device)

        windows, drafts = self.cache.has_window_pool, self.drafts
        return Tables(
            zeros(requests),
            zeros(requests, width),
            zeros(requests, width) if windows else None,
            zeros(rows, dtype=torch.int64) if windows else None,
            zeros(requests, drafts, drafts, dtype=torch.bool) if self.tree_drafts else None,
        )

    def _fill(self, tables: Tables, batch: Any) -> None:
        count, width, size = batch.batch_size, self._pages_needed(batch), self.cache.page_size
        seq_lens = batch.seq_lens[:count]
        tables.seq_lens.copy_(seq_lens + self._uncounted(batch))
        page_starts = self.req_to_token_pool.req_to_token[:, : width * size : size]
        slots = page_starts[batch.req_pool_indices[:count]]
        tables.pages[:, :width] = slots // size
        if tables.window_pages is not None and tables.window_slots is not None:
            tables.window_pages[:, :width] = self.cache.window_slots(slots) // size
            # Padded rows write to slot 0, which SGLang keeps for them.
            tables.window_slots.zero_()
            if batch.out_cache_loc is not None:
                new = self.cache.window_slots(batch.out_cache_loc[: len(tables.window_slots)])
                tables.window_slots[: len(new)] = new
        if tables.draft_mask is not None and batch.forward_mode.is_target_verify():
            tables.draft_mask.copy_(self._tree(batch.spec_info.custom_mask, seq_lens))
        else:
            tables = replace(tables, draft_mask=None)

        self.tables = tables
        self.calls = self._calls(batch, tables.seq_lens, tables.pages)
        if self._equal_q_len(batch) and tables.draft_mask is None:
            self.calls = [*map(self.with_prefixes, self.calls)]
        if tables.window_pages is not None:
            self.window_calls = self._calls(batch, tables.seq_lens, tables.window_pages)

    def _calls(self, batch: Any, seq_lens: Tensor, pages: Tensor) -> list[Requests]:
        if q_len := self._equal_q_len(batch):
            return [Requests(slice(0, len(seq_lens) * q_len), seq_lens, pages, q_len)]
        if getattr(batch, "bidir_blocks", None) is not None:
            refuse("prompts with bidirectional blocks")
        starts = [0, *accumulate(batch.extend_seq_lens_cpu)]
        device_starts = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0), (1, 0))
        return Step(starts, device_starts, seq_lens, pages).pieces()

    def _tree(self, flat_mask: Tensor, seq_lens: Tensor) -> Tensor:
        """Each request's `[Q, Q]` corner of a mask whose rows lie end to end."""
        context = (seq_lens.long() * self.mask_has_context)[:, None, None]
        pitch = context + self.drafts
        start = (pitch.cumsum(0) - pitch) * self.drafts
        draft = torch.arange(self.drafts, device=self.device)
        entries = start + draft[:, None] * pitch + context + draft
        # Padded requests lie past the mask's end, and their results are dropped.
        return flat_mask[entries.clamp(max=len(flat_mask) - 1)]

    def forward_decode(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        refuse_present(
            {
                f"the layer option {name}": value is not None and value is not False
                for name, value in others.items()
            }
        )
        if save_kv_cache and k is not None and v is not None:
            self.cache.write(layer, forward_batch, self.tables.window_slots, k, v)
        keys, values = self.cache.read(layer)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        out = q.new_empty(*q.shape[:2], layer.v_head_dim)

        options = {"scale": layer.scaling, "policy": self.policy}
        operands: tuple[Any, ...]
        if self.latent:
            refuse_present({"MLA with sinks": sinks is not None})
            operands = (xsplit.mla_decode, q, keys[:, :, 0])
        else:
            operands = (xsplit.decode, q, keys, values)
            options.update(
                window=window_of(layer),
                softcap=layer.logit_cap or None,
                sinks=sinks,
                draft_mask=self.tables.draft_mask,
            )
            if self.cache.is_scaled(layer):
                options.update(k_scale=layer.k_scale, v_scale=layer.v_scale)
        for requests in self.window_calls if self.cache.in_window_pool(layer) else self.calls:
            prefixes = requests.prefixes.get(self.shapes.get(layer.layer_id))
            requests.attend(*operands, out=out, prefixes=prefixes, **options)
        return out.flatten(1)

    forward_extend = forward_decode
