"""What the drop-in functions have in common."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._errors import ArgumentError
from .._problem.checks.overlap import Footprint, overlap
from .._problem.checks.tensors import Axes, check_writable, tensor, why_not_plain


def refuse_unsupported(given: Mapping[str, Any], idle: Mapping[str, tuple[Any, ...]]) -> None:
    """`idle` has the keywords that xsplit lacks, each with the values that ask for nothing."""
    for name, value in given.items():
        if name not in idle or isinstance(value, Tensor) or value not in idle[name]:
            raise ArgumentError(f"xsplit does not support {name}; leave it out")


def with_dense_rows(value: Any) -> Any:
    """FlashAttention copies a small input whose last axis is strided, where xsplit refuses it."""
    dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    if not dense or not value.dim() or value.stride(-1) == 1:
        return value
    # A wrapper stays as it is, for the check that refuses it.
    return value.contiguous() if is_compiling() or not why_not_plain(value) else value


def small_input(
    name: str, value: Any, dtypes: Sequence[torch.dtype], device: torch.device | None, *forms: Axes
) -> Tensor:
    """The operators' check of a tensor, after `with_dense_rows`."""
    return tensor(name, with_dense_rows(value), dtypes, device, *forms)


def check_out(out: Tensor | None, q: Tensor, value_dim: int) -> None:
    if out is not None:
        check_writable("out", tensor("out", out, [q.dtype], q.device, (*q.shape[:-1], value_dim)))


def keep_apart(out: Tensor | None, **caches: Tensor) -> None:
    """For a result that is copied to `out`, which the operator then has no chance to check."""
    if out is None or is_compiling():
        return
    for name, cache in caches.items():
        written, read = Footprint.of(out), Footprint.of(cache)
        distance = cache.data_ptr() - out.data_ptr()
        if -read.span < distance < written.span and overlap(written, read, distance):
            raise ArgumentError(f"out overlaps {name}; pass separate memory")


def heads_first(lse: Tensor) -> Tensor:
    """`[..., Q, H]` to `[..., H, Q]`, with +inf for a row that attends to nothing."""
    return lse.mT.nan_to_num(math.nan, math.inf, math.inf).contiguous()
