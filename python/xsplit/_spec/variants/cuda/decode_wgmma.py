"""The `wgmma` kernels of `decode`, for many rows a KV head."""

from collections.abc import Iterator

from ...targets import Target
from ..features import USUAL_FEATURES
from ..native_keys import FP8, HALVES
from ..variant import KernelKey, Variant
from .decode import COMMON_WIDTHS, most_rows

_GROUP_ROWS, _GROUP_THREADS = 64, 128  # of a warpgroup
_NARROW_DIMS = 128  # a wider output takes most of a thread's registers
# Memory brings a smaller tile sooner than one warpgroup can attend to it.
_LEAST_LONE_TILE_BYTES = 32 << 10


def _ring_bytes(fp8: bool, rows: int, narrow: bool) -> int:
    """Of tiles as the cache holds them. Two warpgroups hold a tile for longer than one."""
    if fp8:
        return 64 << 10
    return 160 << 10 if narrow and rows > _GROUP_ROWS else 128 << 10


def _kernels(cache: str, key_dims: int, value_dims: int) -> Iterator[Variant]:
    fp8, narrow = cache in FP8, value_dims <= _NARROW_DIMS
    # With an fp8 cache, q's dtype only matters outside the main loop.
    dtypes = tuple(HALVES) if fp8 else (cache,)
    tile = 64 if narrow else 32
    tile_bytes = tile * (key_dims + value_dims) * (1 if fp8 else 2)
    family = f"decode_wgmma_{cache.removeprefix('float8_')}_d{key_dims}"
    # Beside the warpgroup that widens fp8, two with wide outputs would run out of registers.
    for rows in (64, 128) if narrow or not fp8 else (64,):
        shares = rows == _GROUP_ROWS and narrow
        paired = shares and tile_bytes < _LEAST_LONE_TILE_BYTES
        yield Variant(
            f"{family}_r{rows}",
            "cuda",
            "decode_wgmma/kernel.cu",
            threads=_GROUP_THREADS * (1 + fp8 + shares + rows // _GROUP_ROWS),
            blocks_per_sm=1,
            defines={
                "CACHE": (HALVES | FP8)[cache],
                "KEY_DIMS": key_dims,
                "VALUE_DIMS": value_dims,
                "SHARING": "kPair" if paired else "kRelay" if shares else "kNone",
                "STAGES": _ring_bytes(fp8, rows, narrow) // tile_bytes,
            },
            serves=tuple(KernelKey("decode", d, cache, key_dims, value_dims) for d in dtypes),
            features=USUAL_FEATURES["decode"],
            rows=rows,
            tile=tile,
            gap=2,
            least_rows=most_rows(key_dims) + 1 if rows == _GROUP_ROWS else 0,
            runs_ahead=True,
            takes_groups=True,
            family="" if paired else family,  # a pair sums in another order
        )


def variants(target: Target) -> Iterator[Variant]:
    if target.has_wgmma:
        for cache in HALVES | FP8:
            for widths in COMMON_WIDTHS:
                yield from _kernels(cache, *widths)
