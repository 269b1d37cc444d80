"""A checked call: its tensors, and what the host knows about it."""

from collections import namedtuple
from dataclasses import dataclass, make_dataclass
from typing import Any, Self

import torch

from .._spec.operators import KERNEL_SETTINGS, OPERANDS
from .shapes import Shape

_generate: Any = namedtuple  # mypy cannot follow fields that come from a table
# The input tensors of any operator, in the order of the argument struct. An absent one is None.
Operands: Any = _generate("Operands", [o.name for o in OPERANDS], defaults=[None] * len(OPERANDS))

_Settings: Any = make_dataclass(
    "_Settings",
    [(setting.name, setting.type, setting.off) for setting in KERNEL_SETTINGS],
    frozen=True,
    kw_only=True,
)


@dataclass(frozen=True)
class Problem(_Settings):
    """Holds no tensor, so that calls which differ only in their data share one.

    It also has a field for each setting that reaches the kernels, such as `scale` and `window`.
    """

    shape: Shape
    device: torch.device
    batch: int = 0  # requests; each row of sparse_decode is one
    tokens: int = 0  # query tokens
    max_q_len: int = 1
    max_keys: int = 0  # what a request can address
    max_extra_keys: int = 0
    ragged: bool = False
    lengths_known: bool = False  # every request has exactly max_keys and max_extra_keys
    features: frozenset[str] = frozenset()  # those that the call sets

    def having(self, **fields: Any) -> Self:
        """What `dataclasses.replace` gives, in a tenth of the time."""
        made = object.__new__(type(self))
        object.__setattr__(made, "__dict__", self.__dict__ | fields)
        return made
