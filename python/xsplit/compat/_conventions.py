"""What the drop-in functions have in common."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._errors import ArgumentError


def refuse_unsupported(given: Mapping[str, Any], idle: Mapping[str, tuple[Any, ...]]) -> None:
    """`idle` has the keywords that xsplit lacks, each with the values that ask for nothing."""
    for name, value in given.items():
        if name not in idle or isinstance(value, Tensor) or value not in idle[name]:
            raise ArgumentError(f"xsplit does not support {name}; leave it out")


def with_dense_rows(value: Any) -> Any:
    """FlashAttention copies a small input whose last axis is strided, where xsplit refuses it."""
    strided = isinstance(value, Tensor) and value.dim() and value.stride(-1) != 1
    return value.contiguous() if strided else value


def heads_first(lse: Tensor) -> Tensor:
    """`[..., Q, H]` to `[..., H, Q]`, with +inf for a row that attends to nothing."""
    return lse.mT.nan_to_num(math.nan, math.inf, math.inf).contiguous()
