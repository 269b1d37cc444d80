"""How the Triton split kernel is tiled on each kind of GPU. Nothing is tuned at run time."""

from typing import NamedTuple

from ..cache_formats import NVFP4
from ..targets import Target
from .variant import KernelKey

SLAB_DIMS = 64  # kernels hold a head in pieces of this width


class Tiling(NamedTuple):
    rows: int
    tile: int
    warps: int
    stages: int
    blocks_per_sm: int


class MergeTiling(NamedTuple):
    ways: int  # splits read at once
    dims: int
    warps: int
    blocks_per_sm: int


MERGE_TILINGS = (MergeTiling(8, 128, 1, 16), MergeTiling(32, 32, 1, 16), MergeTiling(128, 32, 4, 4))

# By kind of cache. Those of `decode` go by the most slabs that a key and its value have together.
_Table = dict[str, dict[int, Tiling]]
_ANY = 16

_HOPPER: _Table = {
    "half": {
        2: Tiling(16, 64, 4, 4, 2),
        4: Tiling(16, 64, 4, 3, 2),
        8: Tiling(16, 64, 4, 3, 1),
        _ANY: Tiling(16, 32, 4, 3, 1),
    },
    "fp8": {4: Tiling(16, 64, 4, 4, 2), 8: Tiling(16, 64, 8, 4, 1), _ANY: Tiling(16, 32, 8, 3, 1)},
    "latent": {_ANY: Tiling(16, 64, 4, 2, 1)},
    "packed": {_ANY: Tiling(16, 32, 4, 2, 2)},
}
# For few rows.
_HOPPER_LOW: _Table = {"packed": {_ANY: Tiling(8, 32, 4, 2, 2)}}
# For many rows, where twice as many still fit the registers.
_HOPPER_TALL: _Table = {"latent": {_ANY: Tiling(32, 64, 8, 2, 1)}}
_OTHER_NVIDIA: _Table = {
    "half": {
        2: Tiling(16, 64, 4, 3, 2),
        4: Tiling(16, 64, 4, 3, 1),
        8: Tiling(16, 32, 4, 3, 1),
        _ANY: Tiling(16, 16, 4, 3, 1),
    },
    "fp8": {
        2: Tiling(16, 64, 4, 3, 2),
        4: Tiling(16, 64, 4, 4, 1),
        8: Tiling(16, 32, 4, 4, 1),
        _ANY: Tiling(16, 16, 4, 3, 1),
    },
    "latent": {_ANY: Tiling(16, 16, 4, 2, 1)},
    "packed": {_ANY: Tiling(16, 32, 4, 2, 1)},
}
_AMD_DECODE = {
    2: Tiling(16, 64, 4, 2, 2),
    4: Tiling(16, 32, 2, 2, 3),
    8: Tiling(16, 32, 4, 2, 1),
    _ANY: Tiling(16, 16, 4, 2, 1),
}
_AMD: _Table = {
    "half": _AMD_DECODE,
    "fp8": _AMD_DECODE,
    "latent": {_ANY: Tiling(16, 32, 4, 2, 1)},
    "packed": {_ANY: Tiling(16, 32, 4, 2, 1)},
}


def slabs(width: int) -> int:
    return -(-width // SLAB_DIMS)


def cache_kind(key: KernelKey) -> str:
    """The kinds "fp8" and "packed" stand for all caches whose numbers are widened in registers."""
    if key.operator == "decode":
        return "fp8" if key.cache.startswith("float8") or key.cache == NVFP4.name else "half"
    return "latent" if key.cache == key.dtype else "packed"


def tilings(target: Target, key: KernelKey) -> tuple[Tiling, ...]:
    """Fewest rows first."""
    hopper = (_HOPPER_LOW, _HOPPER, _HOPPER_TALL)
    tables = (
        (_AMD,) if target.backend == "hip" else hopper if target.has_wgmma else (_OTHER_NVIDIA,)
    )
    size = min(_ANY, slabs(key.head_dim) + slabs(key.value_dim))
    fitting = (
        [tiling for most, tiling in table.get(cache_kind(key), {}).items() if size <= most]
        for table in tables
    )
    return tuple(found[0] for found in fitting if found)
