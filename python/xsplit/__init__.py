"""Split-KV decode attention for NVIDIA and AMD GPUs."""

from . import _pickled_names, compat, distributed, integrations, reference
from ._api import (
    decode,
    find_prefixes,
    merge_states,
    mla_decode,
    sparse_decode,
    write_kv,
    write_latents,
)
from ._errors import (
    ArgumentError,
    ArgumentTypeError,
    BackendError,
    CapacityError,
    FallbackWarning,
    StalePlanWarning,
    XsplitError,
)
from ._planning.plan import Plan
from ._planning.rules import SplitConfig, StepTable
from ._problem.prefixes import Prefixes
from ._problem.shapes import GqaShape, MlaShape, SparseShape
from ._problem.sparse_kv import SparseKV
from ._problem.writes import Rotary
from ._runtime.plans import plan
from ._runtime.trace import CallRecord, trace
from ._spec.version import VERSION as __version__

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
    "Prefixes",
    "Rotary",
    "SparseKV",
    "SparseShape",
    "SplitConfig",
    "StalePlanWarning",
    "StepTable",
    "XsplitError",
    "__version__",
    "compat",
    "decode",
    "distributed",
    "find_prefixes",
    "integrations",
    "merge_states",
    "mla_decode",
    "plan",
    "reference",
    "sparse_decode",
    "trace",
    "write_kv",
    "write_latents",
]

_pickled_names.register()
