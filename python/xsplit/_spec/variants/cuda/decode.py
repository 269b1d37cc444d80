"""The `mma.sync` kernels of `decode`."""

from collections.abc import Iterator
from itertools import product

from ...cache_formats import E4M3FNUZ, FORMATS, NVFP4
from ...targets import KIB, Target
from ..features import features_for
from ..native_keys import FP8, HALVES
from ..variant import KernelKey, Variant
from .occupancy import blocks_per_sm

COMMON_WIDTHS = ((64, 64), (128, 128), (256, 256))  # of keys and of values
_CACHES_AND_WIDTHS = (
    *product(HALVES | FP8, COMMON_WIDTHS),
    # No NVIDIA engine stores e4m3fnuz.
    *product((c for c in HALVES | FP8 if c != E4M3FNUZ.name), ((192, 128), (512, 512))),
    *product([NVFP4.name], COMMON_WIDTHS[1:]),
)
_MOST_OUTPUTS = 4096  # rows times dims that one warp's registers hold
_SWIZZLE_BYTES = 128  # a longer row of keys is padded to a multiple
_OTHER_BYTES = 7 * KIB  # a bound on the rest of a block's shared memory; the build checks the fit


def most_rows(dims: int) -> int:
    """Up to which these kernels are faster than the `wgmma` ones."""
    return 16 if dims <= 128 else 8


def _stages(target: Target, key_bytes: int) -> int:
    if key_bytes <= 128:
        return 4
    # The widest keys leave a block two warps, which then need a longer ring.
    return 3 if key_bytes >= KIB and blocks_per_sm(target) == 2 else 2


def _kernels(target: Target, cache: str, key_dims: int, value_dims: int) -> Iterator[Variant]:
    nvfp4, stored = cache == NVFP4.name, FORMATS[cache]
    key_bytes = stored.record(key_dims + value_dims).token_bytes
    warps, warp_keys = 2 if key_bytes >= KIB else 4, 32 if nvfp4 else 16
    stages = _stages(target, key_bytes)
    row_bytes = stored.record(key_dims).code_bytes
    padding = -row_bytes % _SWIZZLE_BYTES if row_bytes > _SWIZZLE_BYTES else 0
    ring_bytes = warps * stages * warp_keys * (key_bytes + padding)
    # With a narrow cache, q's dtype only matters outside the main loop.
    dtypes = (cache,) if cache in HALVES else HALVES
    keys = tuple(KernelKey("decode", dtype, cache, key_dims, value_dims) for dtype in dtypes)
    common = not nvfp4 and (key_dims, value_dims) in COMMON_WIDTHS
    has_taller = common and target.has_wgmma
    most = (
        min(32, _MOST_OUTPUTS // value_dims) if common and not has_taller else most_rows(value_dims)
    )
    family = f"decode_{cache.removeprefix('float8_')}_d{key_dims}"
    for rows in (rows for rows in (8, 16, 32) if rows <= most):
        results = 4 * warps * rows * value_dims  # they take the rings' place
        block_bytes = max(ring_bytes, results) + 2 * rows * key_dims + _OTHER_BYTES
        # Small keys need more warps and copies in flight than one block has, and NVFP4's the most.
        blocks = min(
            3 if nvfp4 and rows * key_dims <= 1024 else 2, target.sm_shared_bytes // block_bytes
        )
        if blocks:
            yield Variant(
                f"{family}_r{rows}",
                "cuda",
                "decode/kernel.cu",
                threads=32 * warps,
                blocks_per_sm=blocks,
                defines={
                    "CACHE": stored.element.symbol,
                    "KEY_DIMS": key_dims,
                    "VALUE_DIMS": value_dims,
                    "STAGES": stages,
                    # The hardware takes 1 KiB of each block's share.
                    "SHARED_BUDGET": target.sm_shared_bytes // blocks - KIB,
                },
                serves=keys,
                features=features_for(keys[0]),
                rows=rows,
                tile=warp_keys * warps,
                gap=2,
                takes_groups=rows == most and not has_taller,
                family=family,
            )


def variants(target: Target) -> Iterator[Variant]:
    for cache, widths in _CACHES_AND_WIDTHS:
        yield from _kernels(target, cache, *widths)
