"""Split-KV decode attention for NVIDIA and AMD GPUs."""

from . import reference
from ._api import decode, mla_decode, sparse_decode
from ._errors import (
    ArgumentError,
    ArgumentTypeError,
    BackendError,
    CapacityError,
    FallbackWarning,
    XsplitError,
)
from ._latents import SparseKV, write_latents
from ._merge import merge_states
from ._plan import Plan, plan
from ._shapes import GqaShape, MlaShape, SparseShape
from ._spec.version import VERSION as __version__
from ._splits import SplitConfig, StepTable
from ._trace import CallRecord, trace

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "BackendError",
    "CallRecord",
    "CapacityError",
    "FallbackWarning",
    "GqaShape",
    "MlaShape",
    "Plan",
    "SparseKV",
    "SparseShape",
    "SplitConfig",
    "StepTable",
    "XsplitError",
    "__version__",
    "decode",
    "merge_states",
    "mla_decode",
    "plan",
    "reference",
    "sparse_decode",
    "trace",
    "write_latents",
]
