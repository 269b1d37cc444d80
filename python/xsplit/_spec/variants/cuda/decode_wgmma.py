"""The `wgmma` kernels of `decode`, for many rows a KV head."""

from collections.abc import Iterator

from ...targets import Target
from ..features import USUAL_FEATURES
from ..native_keys import FP8, HALVES
from ..variant import KernelKey, Variant

_WIDTHS = ((64, 64), (128, 128), (256, 256))  # of keys and of values
_GROUP_ROWS, _GROUP_THREADS = 64, 128  # of a warpgroup
_RING_BYTES, _FP8_RING_BYTES = 128 << 10, 64 << 10  # of tiles as the cache holds them


def _kernels(cache: str, key_dims: int, value_dims: int) -> Iterator[Variant]:
    fp8 = cache in FP8
    # With an fp8 cache, q's dtype only matters outside the main loop.
    dtypes = tuple(HALVES) if fp8 else (cache,)
    tile = 64 if value_dims <= 128 else 32
    tile_bytes = tile * (key_dims + value_dims) * (1 if fp8 else 2)
    family = f"decode_wgmma_{cache.removeprefix('float8_')}_d{key_dims}"
    # A fourth warpgroup would leave each thread too few registers for the widest product.
    for rows in (64,) if fp8 and value_dims > 128 else (64, 128):
        yield Variant(
            f"{family}_r{rows}",
            "cuda",
            "decode_wgmma/kernel.cu",
            threads=_GROUP_THREADS * (1 + fp8 + rows // _GROUP_ROWS),
            blocks_per_sm=1,
            defines={
                "CACHE": (HALVES | FP8)[cache],
                "KEY_DIMS": key_dims,
                "VALUE_DIMS": value_dims,
                "STAGES": (_FP8_RING_BYTES if fp8 else _RING_BYTES) // tile_bytes,
            },
            serves=tuple(KernelKey("decode", d, cache, key_dims, value_dims) for d in dtypes),
            features=USUAL_FEATURES["decode"],
            rows=rows,
            tile=tile,
            gap=1,
            family=family,
        )


def variants(target: Target) -> Iterator[Variant]:
    if target.has_wgmma:
        for cache in HALVES | FP8:
            for widths in _WIDTHS:
                yield from _kernels(cache, *widths)
