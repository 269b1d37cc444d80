"""The `mma.sync` kernels of `decode`."""

from collections.abc import Iterator

from ...targets import KIB, Target
from ..features import USUAL_FEATURES
from ..native_keys import FP8, HALVES
from ..variant import KernelKey, Variant
from .occupancy import blocks_per_sm

_MOST_OUTPUTS = 4096  # rows times dims that one warp's registers hold
_WARP_KEYS = 16
_OTHER_BYTES = 7 * KIB  # a bound on the rest of a block's shared memory; the build checks the fit


def _decode_stages(target: Target, row_bytes: int) -> int:
    if row_bytes <= 64:
        return 4
    # The widest rows leave a block two warps, which then need a longer ring.
    return 3 if row_bytes == 512 and blocks_per_sm(target) == 2 else 2


def most_rows(dims: int) -> int:
    """Up to which these kernels are faster than the `wgmma` ones."""
    return 16 if dims <= 128 else 8


def _blocks(target: Target, ring_bytes: int, rows: int, dims: int, warps: int) -> int:
    """Two wherever they fit: small keys need more warps and copies in flight than one has."""
    results, queries = 4 * warps * rows * dims, 2 * rows * dims  # results take the rings' place
    fits = 2 * (max(ring_bytes, results) + queries + _OTHER_BYTES) <= target.sm_shared_bytes
    return 2 if fits else 1


def variants(target: Target) -> Iterator[Variant]:
    for cache, element in (HALVES | FP8).items():
        # With an fp8 cache, q's dtype only matters outside the main loop.
        dtypes = tuple(HALVES) if cache in FP8 else (cache,)
        for dims in (64, 128, 256):
            row_bytes = dims * (1 if cache in FP8 else 2)
            warps = 2 if row_bytes == 512 else 4
            stages = _decode_stages(target, row_bytes)
            ring_bytes = warps * stages * 2 * _WARP_KEYS * row_bytes
            family = f"decode_{cache.removeprefix('float8_')}_d{dims}"
            most = most_rows(dims) if target.has_wgmma else _MOST_OUTPUTS // dims
            for rows in (8, 16, 32):
                if rows <= most:
                    blocks = _blocks(target, ring_bytes, rows, dims, warps)
                    yield Variant(
                        f"{family}_r{rows}",
                        "cuda",
                        "decode/kernel.cu",
                        threads=32 * warps,
                        blocks_per_sm=blocks,
                        defines={
                            "CACHE": element,
                            "DIMS": dims,
                            "STAGES": stages,
                            # The hardware takes 1 KiB of each block's share.
                            "SHARED_BUDGET": target.sm_shared_bytes // blocks - KIB,
                        },
                        serves=tuple(KernelKey("decode", d, cache, dims, dims) for d in dtypes),
                        features=USUAL_FEATURES["decode"],
                        rows=rows,
                        tile=_WARP_KEYS * warps,
                        gap=2,
                        takes_groups=not target.has_wgmma and rows == min(32, most),
                        family=family,
                    )
