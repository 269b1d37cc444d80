"""Attention in plain torch, for the calls of a model that are not decode steps."""

import torch
from torch import Tensor
from torch.nn import functional

_SCORES_AT_ONCE = 2**26


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as scores to add. Hidden keys stay finite, so that a padding row is not NaN."""
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, mask.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _explicit(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    """For what SDPA lacks. It takes a slice of the queries at a time, to bound its memory."""
    (batch, heads, q_len, _), keys = query.shape, key.size(2)
    if sinks is not None:
        sinks = (sinks[:, None, None] if sinks.dim() == 1 else sinks).expand(batch, heads, q_len, 1)
    step = max(1, _SCORES_AT_ONCE // max(1, batch * heads * keys))
    wide = torch.promote_types(query.dtype, torch.float32)
    outs = []
    for first in range(0, q_len, step):
        rows = slice(first, first + step)
        scores = (query[:, :, rows] @ key.mT).to(wide) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if bias is not None:
            scores = scores + bias.expand(-1, -1, q_len, -1)[:, :, rows]
        if causal:
            later = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(first + 1)
            scores = scores.masked_fill(later, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, :, rows].to(wide)], -1)
        weights = functional.dropout(scores.softmax(-1)[..., :keys], dropout)
        outs.append(weights.to(value.dtype) @ value)
    return torch.cat(outs, 2)


def attend_in_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    """`[B, H, Q, D]` in, `[B, Q, H, D]` out. `causal` applies where there is no mask."""
    q_len = query.size(2)
    causal = bool(causal and mask is None and q_len > 1)
    if causal:
        # Aligned top-left: any further keys are the unused end of a static cache.
        key, value = key[:, :, :q_len], value[:, :, :q_len]
    keys = key.size(2)
    bias = None if bias is None else bias[..., :keys]
    if mask is not None:
        mask = additive(mask[..., :keys], query.dtype)
        bias = mask if bias is None else bias + mask
    # SDPA's own grouping falls to its slowest kernel when there is a mask.
    if (group := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if softcap or sinks is not None or (causal and bias is not None):
        scale = query.size(-1) ** -0.5 if scale is None else scale
        out = _explicit(query, key, value, bias, sinks, causal, scale, softcap, dropout)
    else:
        if bias is not None and bias.dtype != query.dtype:
            bias = bias.to(query.dtype).clamp(min=torch.finfo(query.dtype).min)
        out = functional.scaled_dot_product_attention(
            query, key, value, bias, dropout, causal, scale=scale
        )
    return out.transpose(1, 2).contiguous()
