"""The meaning of a call, in plain torch: each request's keys, values and logits.

The reference and the torch backend share it, and differ in how they take the softmax.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._planning.schedule import Extent, dense_extent
from .._problem.problem import Operands, Problem
from .._problem.shapes import SparseShape
from . import nvfp4
from .latents import read_latents


@dataclass(frozen=True)
class Request:
    index: int
    tokens: range  # its query tokens
    extent: Extent


def _clamp(value: int, most: int) -> int:
    return min(max(value, 0), most)


class Batch:
    """Reads the lengths on the host. Values out of range are clamped as the kernels clamp them."""

    def __init__(self, problem: Problem, given: Operands, dtype: torch.dtype) -> None:
        self.problem, self.given, self.dtype = problem, given, dtype
        self.q = given.q.flatten(0, -3)
        self.rel_bias = None if given.rel_bias is None else given.rel_bias.flatten(0, -3)
        sparse = isinstance(problem.shape, SparseShape)
        self.requests = list(self._sparse_requests() if sparse else self._dense_requests())

    def _dense_requests(self) -> Iterator[Request]:
        problem, given = self.problem, self.given
        assert given.seq_lens is not None
        starts = [0] * problem.batch if given.seq_starts is None else given.seq_starts.tolist()
        bounds = [b * problem.max_q_len for b in range(problem.batch + 1)]
        if given.cu_seqlens_q is not None:
            bounds = [_clamp(bound, problem.tokens) for bound in given.cu_seqlens_q.tolist()]
        for b, length in enumerate(given.seq_lens.tolist()):
            q_len = _clamp(bounds[b + 1] - bounds[b], problem.max_q_len)
            extent = dense_extent(
                _clamp(length, problem.max_keys), q_len, starts[b], problem.window
            )
            yield Request(b, range(bounds[b], bounds[b] + q_len), extent)

    def _lists(self, indices: Tensor | None, lengths: Tensor | None, indptr: Tensor | None) -> list:
        if indices is None:
            return [self.q.new_empty(0, dtype=torch.long)] * self.problem.batch
        if indptr is not None:
            bounds = indptr.clamp(0, len(indices)).tolist()
            return [indices[bounds[b] : bounds[b + 1]] for b in range(self.problem.batch)]
        if lengths is None:
            return list(indices)
        return [row[: max(n, 0)] for row, n in zip(indices, lengths.tolist(), strict=True)]

    def _sparse_requests(self) -> Iterator[Request]:
        given = self.given
        self._main = self._lists(given.main_indices, given.main_lengths, given.main_indptr)
        self._extra = self._lists(given.extra_indices, given.extra_lengths, given.extra_indptr)
        for b, (main, extra) in enumerate(zip(self._main, self._extra, strict=True)):
            yield Request(b, range(b, b + 1), Extent(0, len(main), len(extra)))

    def _latents(self, cache: Tensor, slots: Tensor, fp8: str, format: str | None = None) -> Tensor:
        assert isinstance(self.problem.shape, SparseShape)
        slots = slots[(slots >= 0) & (slots < cache.shape[:2].numel())].long()
        return read_latents(cache, slots, format or self.problem.shape.format, fp8, self.dtype)

    def _sparse_keys(self, row: int, main: range, extra: range) -> Tensor:
        problem, given = self.problem, self.given
        parts = [self._latents(given.k, self._main[row][main.start : main.stop], problem.main_fp8)]
        if given.extra is not None:
            slots = self._extra[row][extra.start : extra.stop]
            parts.append(self._latents(given.extra, slots, problem.extra_fp8, problem.extra_format))
        return torch.cat(parts)[:, None]

    def _pages(self, request: int, positions: Tensor) -> Tensor:
        """The page of each position, or -1 where a bad value leads outside the table or cache."""
        given = self.given
        entries = positions // max(1, given.k.size(1))
        if given.block_table is None:
            return entries + request
        if given.page_indptr is None:
            pages = given.block_table[request, entries]
        else:
            entries = entries + given.page_indptr[request]
            pages = given.block_table[entries.clamp(0, len(given.block_table) - 1)]
            pages = pages.where((entries >= 0) & (entries < len(given.block_table)), -1)
        return pages.where(pages < len(given.k), -1)

    def _cached(
        self, cache: Tensor, block_scales: Tensor | None, pages: Tensor, positions: Tensor
    ) -> Tensor:
        """`[keys, Hkv, width]`."""
        # As bytes, because torch cannot index every fp8 dtype on every device.
        raw = cache.view(torch.uint8) if cache.itemsize == 1 else cache
        where = pages, positions % max(1, cache.size(1))
        if block_scales is not None:
            return nvfp4.widened(raw[where], block_scales.view(torch.uint8)[where], self.dtype)
        rows = raw[where].view(cache.dtype)
        return (rows if cache.dim() == 4 else rows[:, None]).to(self.dtype)

    def _keys_and_values(self, pages: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        given = self.given
        keys = self._cached(given.k, given.k_block_scales, pages, positions)
        if given.v is None:
            return keys, keys[..., : self.problem.shape.value_dim]
        return keys, self._cached(given.v, given.v_block_scales, pages, positions)

    def _distances(self, request: Request, tokens: range, positions: Tensor) -> Tensor:
        last = request.extent.end - request.tokens.stop
        own = torch.arange(last + tokens.start, last + tokens.stop, device=positions.device)
        return own[:, None] - positions

    def _visible(self, request: Request, tokens: range, positions: Tensor) -> Tensor:
        problem, distances = self.problem, self._distances(request, tokens, positions)
        if self.given.draft_mask is not None:
            first = request.tokens.start
            mask = self.given.draft_mask[request.index, tokens.start - first : tokens.stop - first]
            columns = positions - (request.extent.end - len(request.tokens))
            return (columns < 0) | mask[:, columns.clamp(min=0)]
        visible = distances >= 0 if problem.causal else torch.ones_like(distances, dtype=torch.bool)
        return visible & (distances < problem.window) if problem.window else visible

    def _biased(self, logits: Tensor, tokens: range, distances: Tensor) -> Tensor:
        distances = distances[:, None].expand_as(logits)
        if self.rel_bias is not None and (extent := self.rel_bias.size(-1)):
            bias = self.rel_bias[tokens.start : tokens.stop].to(self.dtype)
            near = (distances >= 0) & (distances < extent)
            logits = logits + bias.gather(2, distances.clamp(0, extent - 1)).where(near, 0)
        if self.given.alibi_slopes is not None:
            logits = logits - self.given.alibi_slopes.to(self.dtype)[:, None] * distances.abs()
        return logits

    def _scores(self, tokens: Sequence[int], keys: Tensor) -> Tensor:
        problem = self.problem
        q = self.q[[*tokens]].to(self.dtype).contiguous()
        scores = torch.einsum("thgd,nhd->thgn", q.unflatten(1, (keys.size(1), -1)), keys)
        scores = scores * problem.scale
        if self.given.k_scales is not None:
            scores = scores * self.given.k_scales.to(self.dtype).reshape(-1, 1, 1)
        if problem.softcap:
            scores = problem.softcap * torch.tanh(scores / problem.softcap)
        return scores.flatten(1, 2)

    def logits_and_values(
        self, request: Request, tokens: range, main: range, extra: range
    ) -> tuple[Tensor, Tensor]:
        """`[tokens, Hq, keys]` and `[keys, Hkv, Dv]`, of the ranges' keys that a token sees."""
        value_dim = self.problem.shape.value_dim
        if isinstance(self.problem.shape, SparseShape):
            keys = self._sparse_keys(request.index, main, extra)
            return self._scores(tokens, keys), keys[..., :value_dim]
        begin = max(main.start, request.extent.begin)
        end = max(begin, min(main.stop, request.extent.end))
        positions = torch.arange(begin, end, device=self.q.device)
        visible = self._visible(request, tokens, positions)
        pages = self._pages(request.index, positions)
        seen = visible.any(0) & (pages >= 0)
        pages, positions, visible = pages[seen], positions[seen], visible[:, seen]
        keys, values = self._keys_and_values(pages, positions)
        distances = self._distances(request, tokens, positions)
        logits = self._biased(self._scores(tokens, keys), tokens, distances)
        return logits.masked_fill(~visible[:, None], -math.inf), values

    def shared_logits_and_values(
        self, owner: int, tokens: Sequence[int], keys: range
    ) -> tuple[Tensor, Tensor]:
        """The same for tokens of several requests, which all see these keys of `owner`."""
        end = min(keys.stop, self.problem.max_keys)
        positions = torch.arange(min(keys.start, end), end, device=self.q.device)
        pages = self._pages(owner, positions)
        found, values = self._keys_and_values(pages[pages >= 0], positions[pages >= 0])
        return self._scores(tokens, found), values

    def empty_state(self) -> tuple[Tensor, Tensor]:
        """The out and lse of all tokens before any key."""
        shape = self.problem.shape
        out = self.q.new_zeros(len(self.q), shape.q_heads, shape.value_dim, dtype=self.dtype)
        return out, out.new_full(out.shape[:-1], -math.inf)

    def finish(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the sinks and applies v_scale, once, to `[tokens, Hq, ...]`."""
        if self.given.sinks is not None:
            total = torch.logaddexp(lse, self.given.sinks.to(self.dtype))
            out = out * torch.exp(lse - total).where(lse != -math.inf, 0)[..., None]
            lse = total
        if self.given.v_scales is not None:
            scales = self.given.v_scales.to(self.dtype).flatten()
            out = out * scales.repeat_interleave(out.size(1) // len(scales))[:, None]
        return out * self.problem.v_scale, lse


def attend(logits: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """One softmax over the keys: out `[tokens, Hq, Dv]` and lse `[tokens, Hq]`."""
    lse = logits.logsumexp(-1)
    weights = logits.softmax(-1).where(lse[..., None] != -math.inf, 0)
    out = torch.einsum("thgn,nhd->thgd", weights.unflatten(1, (values.size(1), -1)), values)
    return out.flatten(1, 2), lse
