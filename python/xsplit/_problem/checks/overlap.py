"""Whether two strided tensors share a byte. Views may interleave without touching."""

from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .tensors import span_bytes

_ORIGIN = 2**62  # any address will do, since nothing is read
_MOST_WORK = 10**6  # the problem is NP-complete; only contrived strides come near this


class Footprint(NamedTuple):
    """The bytes of a tensor, from its first."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    span: int

    @classmethod
    def of(cls, value: Tensor) -> "Footprint":
        return cls(value.shape, value.stride(), value.itemsize, span_bytes(value))

    def at(self, address: int) -> np.ndarray:
        interface = {
            "version": 3,
            "data": (address, True),
            "shape": tuple(self.shape),
            "strides": tuple(stride * self.itemsize for stride in self.strides),
            "typestr": f"|V{self.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


@lru_cache(maxsize=1024)
def overlap(first: Footprint, second: Footprint, distance: int) -> bool:
    """`second` begins `distance` bytes after `first`. What cannot be decided counts as overlap."""
    try:
        arrays = first.at(_ORIGIN), second.at(_ORIGIN + distance)
        return bool(np.shares_memory(*arrays, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
