"""Merging partial softmaxes."""

import math

import torch
from torch import Tensor


def merge_states(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Checked parts, `[N, ..., D]` and `[N, ...]`, to (out, lse)."""
    lse_dtype = torch.promote_types(lses.dtype, torch.float32)
    lses = lses.to(torch.promote_types(lse_dtype, outs.dtype))
    live = (lses != -math.inf)[..., None]
    weights = lses.softmax(0)[..., None]
    out = (outs * weights).where(live, 0).sum(0)
    return out.to(outs.dtype), lses.logsumexp(0).to(lse_dtype)
