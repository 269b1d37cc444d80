"""The argument of `sparse_decode` that holds a cache and its index lists."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from .._spec.formats import SPARSE_FORMATS
from .call_checks.sparse import fp8_of
from .checks.scalars import choice


@dataclass(frozen=True, eq=False)
class SparseKV:
    """A latent cache, and the slots of it that each query row attends to.

    `indices` is `[rows, width]`, optionally with `lengths [rows]`, or flat with `indptr [rows+1]`.
    An index is `page * P + offset`; one that is negative or past the cache is skipped.
    """

    cache: Tensor
    indices: Tensor
    _: KW_ONLY
    format: str
    fp8: str = "e4m3fn"
    lengths: Tensor | None = None
    indptr: Tensor | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", choice("format", self.format, SPARSE_FORMATS))
        object.__setattr__(self, "fp8", fp8_of(self.format, self.fp8))
