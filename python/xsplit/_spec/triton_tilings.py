"""How the Triton split kernel is tiled on each kind of GPU. Nothing is tuned at run time."""

from typing import NamedTuple

from .targets import Target
from .variant import KernelKey

SLAB_DIMS = 64  # kernels hold a head in pieces of this width


class Tiling(NamedTuple):
    rows: int
    tile: int
    warps: int
    stages: int
    blocks_per_sm: int


def tilings(target: Target, key: KernelKey) -> tuple[Tiling, ...]:
    """Fewest rows first."""
    width = max(key.head_dim, key.value_dim)
    if target.has_wgmma:
        if key.operator != "decode":
            return (Tiling(16, 64, 4, 2, 1),)
        return (Tiling(16, 64 if width <= 256 else 32, 4, 3, 2 if width <= 128 else 1),)
    if target.backend == "cuda":
        return (Tiling(16, 64 if width <= 128 else 32, 4, 2, 1),)
    return (Tiling(16, 64 if width <= 128 else 32 if width <= 256 else 16, 4, 2, 1),)
