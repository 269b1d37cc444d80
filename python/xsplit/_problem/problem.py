"""A checked call: its tensors, and what the host knows about it."""

from collections import namedtuple
from dataclasses import dataclass, fields, make_dataclass
from operator import attrgetter
from typing import Any

import torch

from .._spec.operators import KERNEL_SETTINGS, OPERANDS
from .shapes import Shape

_generate: Any = namedtuple  # mypy cannot follow fields that come from a table
# The input tensors of any operator, in the order of the argument struct. An absent one is None.
Operands: Any = _generate("Operands", [o.name for o in OPERANDS], defaults=[None] * len(OPERANDS))


@dataclass(slots=True)
class _Batch:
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


_WithSettings: Any = make_dataclass(
    "_WithSettings",
    [(setting.name, setting.type, setting.off) for setting in KERNEL_SETTINGS],
    bases=(_Batch,),
    slots=True,
)


# Not frozen, since each new batch size makes one and that takes several times as long.
@dataclass(slots=True)
class Problem(_WithSettings, _Batch):
    """Holds no tensor, so that calls which differ only in their data share one.

    It also has a field for each setting that reaches the kernels, such as `scale` and `window`.
    """

    def copy(self) -> "Problem":
        return Problem(*_values(self))

    def having(self, **changes: Any) -> "Problem":
        """What `dataclasses.replace` gives, in a third of the time."""
        made = self.copy()
        for name, value in changes.items():
            setattr(made, name, value)
        return made


_values = attrgetter(*(field.name for field in fields(Problem)))
