"""FlashAttention's in-place append, with rotary embedding, in torch operations that never sync."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._problem.checks.tensors import INDEX_DTYPES, check_writable, optional, tensor
from .._spec.formats import FP8_DTYPES, QUERY_DTYPES
from .writes import indexable, rotated, rounded, scatter

_ROTARY_DTYPES = (*QUERY_DTYPES, torch.float64, *FP8_DTYPES, torch.float8_e5m2fnuz)


def _rows(table: Tensor, rows: Tensor) -> Tensor:
    picked = indexable(table)[rows, None]
    return (picked.view(table.dtype) if table.itemsize == 1 else picked).float()


class Tokens(NamedTuple):
    """Where the tokens of a padded or ragged batch belong. Each field has one entry a token."""

    request: Tensor
    offset: Tensor  # within its request; -1 for a token that no request owns

    @classmethod
    def of(cls, values: Tensor, bounds: Tensor | None) -> "Tokens":
        index = torch.arange(values.shape[:-2].numel(), device=values.device)
        if bounds is None:
            return cls(index // values.size(1), index % values.size(1))
        request = torch.searchsorted(bounds[1:-1].long(), index, right=True)
        owned = (index >= bounds[0]) & (index < bounds[-1])
        return cls(request, torch.where(owned, index - bounds[request], -1))


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool
    starts: Tensor  # the position of each request's first new token

    def check(self, q: Tensor) -> None:
        tensor("rotary_cos", self.cos, _ROTARY_DTYPES, q.device, ("positions", "rotary_dim / 2"))
        tensor("rotary_sin", self.sin, _ROTARY_DTYPES, q.device, self.cos.shape)
        if not len(self.cos) or not 0 < 2 * self.cos.size(1) <= q.size(-1):
            raise ArgumentError(
                f"rotary_cos needs a row, and 1 to {q.size(-1) // 2} columns for q's width; "
                f"got {list(self.cos.shape)}"
            )

    def apply(self, values: Tensor, tokens: Tokens, advance: bool, checks_values: bool) -> Tensor:
        """Rotates `[..., heads, D]`. Without `advance`, a request's tokens share one position."""
        positions = self.starts[tokens.request] + tokens.offset * advance
        outside = ((positions < 0) | (positions >= len(self.cos))) & (tokens.offset >= 0)
        if checks_values and outside.any():
            raise ArgumentError(
                f"row {int(tokens.request[outside][0])}: position {int(positions[outside][0])} is "
                f"outside rotary_cos, which has {len(self.cos)} rows"
            )
        rows = positions.clamp(0, len(self.cos) - 1)
        cos, sin = _rows(self.cos, rows), _rows(self.sin, rows)
        result = rotated(values.flatten(0, -3), cos, sin, self.interleaved)
        return rounded(result, values.dtype).view(values.shape)


def check_new_tokens(
    k: Any, v: Any, bounds: Tensor | None, k_cache: Tensor, v_cache: Tensor, batch: int
) -> None:
    device = k_cache.device
    optional("cu_seqlens_k_new", bounds, INDEX_DTYPES, device, [batch + 1])
    leading = (batch, "new tokens") if bounds is None else ("new tokens",)
    k = tensor("k", k, [k_cache.dtype], device, (*leading, *k_cache.shape[2:]))
    tensor("v", v, [v_cache.dtype], device, (*k.shape[:-2], *v_cache.shape[2:]))
    check_writable("k_cache", k_cache)
    check_writable("v_cache", v_cache)


def check_append_values(lengths: Tensor, bounds: Tensor | None, new_tokens: int) -> None:
    if (lengths < 0).any():
        row = int(lengths.argmin())
        raise ArgumentError(f"row {row}: cache_seqlens is {int(lengths[row])}, which is negative")
    if bounds is not None and (bounds[0] < 0 or bounds[-1] > new_tokens or any(bounds.diff() < 0)):
        raise ArgumentError(
            f"cu_seqlens_k_new must rise within k's {new_tokens} tokens, got {bounds.tolist()}"
        )


def slots_for(
    tokens: Tokens, lengths: Tensor, table: Tensor | None, cache: Tensor, checks_values: bool
) -> Tensor:
    """Each token's slot. It is negative for one that has no place, which is then not written."""
    pages, page_size = cache.shape[:2]
    positions = lengths[tokens.request] + tokens.offset
    width = 1 if table is None else table.size(1)
    fits = (tokens.offset >= 0) & (positions >= 0) & (positions < width * page_size)
    page = tokens.request
    if table is not None and width:
        page = table[page, (positions // page_size).clamp(0, width - 1)].long()
    fits = fits & (page >= 0) & (page < pages)
    if checks_values and (lost := ~fits & (tokens.offset >= 0)).any():
        raise ArgumentError(
            f"row {int(tokens.request[lost][0])}: cache_seqlens puts a new token at position "
            f"{int(positions[lost][0])}, for which the cache has no page"
        )
    return torch.where(fits, page * page_size + positions % max(1, page_size), -1)


class Write(NamedTuple):
    """New tokens and their slots, held back until the whole call has been checked."""

    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    slots: Tensor

    def run(self) -> None:
        rows = self.k.flatten(0, -3), self.v.flatten(0, -3)
        scatter((self.k_cache, self.v_cache), rows, self.slots)
