"""FlashAttention's masks that `decode` lacks: chunks, and the right side of a window.

Each becomes a call of other requests, made on the device, whose `seq_starts` and `seq_lens` say
what their queries see. A call is a dict of `decode`'s arguments.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._eager.append import Tokens

Call = dict[str, Any]


class Local(NamedTuple):
    """What limits a query's keys, besides `causal` and `window`. 0 is no limit."""

    chunk: int  # it sees its own chunk; chunks are counted from `seq_starts`
    right: int  # it sees this many later keys

    def regroups(self, call: Call) -> bool:
        """Whether the queries of one request are dealt to several."""
        return bool(self.right or (self.chunk and _most_queries(call) > 1))


class Restated(NamedTuple):
    call: Call  # its q may be flattened
    lse_shift: Tensor | None = None  # `[T, H]`, to be added to its lse


def _most_queries(call: Call) -> int:
    return call["q"].size(1) if call["cu_seqlens_q"] is None else call["max_q_len"]


def _starts(call: Call) -> Tensor:
    starts = call["seq_starts"]
    return torch.zeros_like(call["seq_lens"]) if starts is None else starts.clamp(min=0)


def _query_bounds(call: Call) -> Tensor:
    if call["cu_seqlens_q"] is not None:
        return call["cu_seqlens_q"]
    return torch.arange(len(call["q"]) + 1, device=call["q"].device) * _most_queries(call)


def _chunk_start(positions: Tensor, starts: Tensor, chunk: int) -> Tensor:
    return positions - (positions - starts) % chunk


def _table_rows(call: Call, requests: Tensor) -> Tensor:
    # Without a table, each row of the cache is one long page.
    return requests[:, None] if call["block_table"] is None else call["block_table"][requests]


def _by_chunk(call: Call, chunk: int) -> Call:
    """A request for each chunk that a request's queries may touch, so keys are still read once."""
    most, bounds = _most_queries(call), _query_bounds(call)
    batch, pieces = len(bounds) - 1, (most + chunk - 2) // chunk + 1
    lengths, starts = call["seq_lens"][:, None], _starts(call)[:, None]
    first_query = lengths - bounds.diff()[:, None]
    steps = chunk * torch.arange(pieces, device=bounds.device)
    begins = _chunk_start(first_query, starts, chunk) + steps
    ends = torch.minimum(begins + chunk, lengths)
    query_ends = bounds[1:, None] - (lengths - ends)
    requests = torch.arange(batch * pieces, device=bounds.device) // pieces
    return call | {
        "q": call["q"].flatten(0, -3),
        "cu_seqlens_q": torch.cat([bounds[:1], query_ends.flatten()]),
        "max_q_len": min(most, chunk),
        "seq_starts": torch.maximum(begins, starts).flatten(),
        "seq_lens": ends.clamp(min=0).flatten(),
        "block_table": _table_rows(call, requests),
    }


def _by_query(call: Call, local: Local) -> Restated:
    """A request for each query, which ends at the last key that the query sees."""
    request, offset = Tokens.of(call["q"], call["cu_seqlens_q"])
    lengths, starts = call["seq_lens"][request], _starts(call)[request]
    positions = lengths - _query_bounds(call).diff()[request] + offset
    begins, ends = starts, torch.minimum(positions + local.right + 1, lengths)
    if call["window"] is not None:
        begins = torch.maximum(begins, positions - call["window"] + 1)
    if local.chunk:
        own_chunk = _chunk_start(positions, starts, local.chunk)
        begins, ends = torch.maximum(begins, own_chunk), ends.minimum(own_chunk + local.chunk)
    single = call | {
        "q": call["q"].flatten(0, -3),
        "cu_seqlens_q": None,
        "max_q_len": None,
        "window": None,
        "seq_starts": begins,
        "seq_lens": ends.clamp(min=0) * (offset >= 0),
        "block_table": _table_rows(call, request),
    }
    if call["alibi_slopes"] is None:
        return Restated(single)
    # `decode` now measures a distance d from the last key, which lies `ahead` of the query, and
    # |d - ahead| = d + 2 * max(ahead - d, 0) - ahead. The softmax ignores the last term.
    slopes, ahead = call["alibi_slopes"], (ends - 1 - positions)[:, None]
    later = (ahead - torch.arange(local.right, device=ahead.device)).clamp(min=0)
    single["rel_bias"] = -2 * slopes[:, None] * later[:, None]
    return Restated(single, slopes * ahead)


def restate(call: Call, local: Local) -> Restated:
    """The call of `decode` that also keeps to `local`."""
    if not any(local) or not all(call[name].numel() for name in ("q", "k_cache", "seq_lens")):
        return Restated(call)
    if local.right:
        return _by_query(call, local)
    if local.regroups(call):
        return Restated(_by_chunk(call, local.chunk))
    starts = _starts(call)
    own_chunk = _chunk_start(call["seq_lens"] - 1, starts, local.chunk)
    return Restated(call | {"seq_starts": torch.maximum(own_chunk, starts)})
