"""The native kernels for AMD GPUs."""

from collections.abc import Iterator
from itertools import product

from ..targets import KIB, Target
from .features import USUAL_FEATURES
from .native_keys import FORMATS, FP8, HALVES, LATENT_KEYS
from .variant import MERGE, KernelKey, Variant

_THREADS = 256  # a wave on each of a CU's four SIMDs
_MOST_OUTPUTS = 4096  # rows times dims of decode that leave registers for a second block


def _tile(target: Target, wave_dims: int) -> int:
    """32 keys, the depth of gfx950's MFMA, where the stages of two blocks then fit in LDS."""
    return 32 if wave_dims <= 64 or target.sm_shared_bytes > 64 * KIB else 16


def _decode_blocks(tile: int, dims: int, rows: int, fp8: bool) -> int:
    """As many as keep 32 KiB or more of loads in flight on a CU, with registers to spare."""
    if dims == 256 or (not fp8 and rows * tile * dims > _MOST_OUTPUTS * 16):
        return 1
    return 3 if fp8 and rows == 16 and tile * dims <= 2048 else 2


def _decode(target: Target) -> Iterator[Variant]:
    for (dtype, query), dims in product(HALVES.items(), (64, 128, 256)):
        tile = _tile(target, dims)
        for cache, element in ({dtype: query} | FP8).items():
            types = f"{dtype}_{cache.removeprefix('float8_')}" if cache in FP8 else dtype
            family = f"decode_{types}_d{dims}"
            heights = (16, 32) if 32 * dims <= _MOST_OUTPUTS else (16,)
            for rows in heights:
                yield Variant(
                    f"{family}_r{rows}",
                    "hip",
                    "decode/kernel.hip",
                    threads=_THREADS,
                    blocks_per_sm=_decode_blocks(tile, dims, rows, cache in FP8),
                    defines={"QUERY": query, "CACHE": element, "DIMS": dims},
                    serves=(KernelKey("decode", dtype, cache, dims, dims),),
                    features=USUAL_FEATURES["decode"],
                    rows=rows,
                    tile=tile,
                    takes_groups=rows == heights[-1],
                    family=family,
                )


def _latent(target: Target) -> Iterator[Variant]:
    for key in LATENT_KEYS:
        family = f"{key.operator.removesuffix('_decode')}_{key.cache}_d{key.head_dim}"
        for rows, blocks in ((16, 2), (64, 1)):
            yield Variant(
                f"{family}_r{rows}",
                "hip",
                "latent_mma/kernel.hip",
                threads=_THREADS,
                blocks_per_sm=blocks,
                defines={
                    "QUERY": HALVES[key.dtype],
                    "FORMAT": FORMATS.get(key.cache, "kPlain"),
                    "DIMS": key.head_dim,
                    "SPARSE": int(key.operator == "sparse_decode"),
                },
                serves=(key,),
                features=USUAL_FEATURES[key.operator],
                rows=rows,
                tile=_tile(target, key.value_dim // 4),
                takes_groups=rows == 64 and key.operator == "mla_decode",
                family=family,
            )


def variants(target: Target) -> Iterator[Variant]:
    yield Variant(MERGE, "hip", "merge/kernel.hip", threads=_THREADS, blocks_per_sm=4)
    yield from _decode(target)
    yield from _latent(target)
