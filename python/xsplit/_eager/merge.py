"""Merging partial softmaxes."""

import math

import torch
from torch import Tensor

from .._errors import ArgumentError, ArgumentTypeError


def merge_states(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge attention over N disjoint sets of keys: `[N, ..., D]` and `[N, ...]` to (out, lse).

    `lses` are natural logs. A part whose lse is -inf is ignored, whatever its out holds.
    """
    for name, value in (("outs", outs), ("lses", lses)):
        if not isinstance(value, Tensor) or not value.is_floating_point():
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise ArgumentTypeError(f"{name} must be a floating-point tensor, got {found}")
    if outs.dim() < 2 or lses.shape != outs.shape[:-1]:
        raise ArgumentError(
            "outs must be [N, ..., D] and lses [N, ...], "
            f"got {list(outs.shape)} and {list(lses.shape)}"
        )
    if outs.device != lses.device:
        raise ArgumentError(f"lses is on {lses.device}; it must be on {outs.device} like outs")
    lse_dtype = torch.promote_types(lses.dtype, torch.float32)
    lses = lses.to(torch.promote_types(lse_dtype, outs.dtype))
    live = (lses != -math.inf)[..., None]
    weights = lses.softmax(0)[..., None]
    out = (outs * weights).where(live, 0).sum(0)
    return out.to(outs.dtype), lses.logsumexp(0).to(lse_dtype)
