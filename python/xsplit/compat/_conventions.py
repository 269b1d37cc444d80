"""What the drop-in functions have in common."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._problem.checks.tensors import Axes, check_writable, tensor


def refuse_unsupported(given: Mapping[str, Any], idle: Mapping[str, tuple[Any, ...]]) -> None:
    """`idle` has the keywords that xsplit lacks, each with the values that ask for nothing."""
    for name, value in given.items():
        if name not in idle or isinstance(value, Tensor) or value not in idle[name]:
            raise ArgumentError(f"xsplit does not support {name}; leave it out")


def with_dense_rows(value: Any) -> Any:
    """FlashAttention copies a small input whose last axis is strided, where xsplit refuses it."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or not value.dim():
        return value
    return value if value.stride(-1) == 1 else value.contiguous()


def small_input(
    name: str, value: Any, dtypes: Sequence[torch.dtype], device: torch.device | None, *forms: Axes
) -> Tensor:
    """The operators' check of a tensor, after `with_dense_rows`."""
    return tensor(name, with_dense_rows(value), dtypes, device, *forms)


def check_out(out: Tensor | None, q: Tensor, value_dim: int) -> None:
    if out is not None:
        check_writable("out", tensor("out", out, [q.dtype], q.device, (*q.shape[:-1], value_dim)))


def heads_first(lse: Tensor) -> Tensor:
    """`[..., Q, H]` to `[..., H, Q]`, with +inf for a row that attends to nothing."""
    return lse.mT.nan_to_num(math.nan, math.inf, math.inf).contiguous()
