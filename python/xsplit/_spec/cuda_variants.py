"""The native kernels for NVIDIA GPUs."""

from collections.abc import Iterator

from .native_keys import FORMATS, FP8, HALVES, LATENT_KEYS
from .targets import KIB, Target
from .variant import MERGE, KernelKey, Variant

_MOST_OUTPUTS = 4096  # rows times dims that one warp's registers hold


def _blocks_per_sm(target: Target) -> int:
    """Two where they fit, so that one block's loads cover the other's change of split."""
    return 2 if target.sm_shared_bytes > 200 * KIB else 1


def _decode_stages(target: Target, row_bytes: int) -> int:
    if row_bytes <= 128:
        return 4
    # The widest rows leave a block two warps, which then need a longer ring.
    return 3 if row_bytes == 512 and _blocks_per_sm(target) == 2 else 2


def _decode(target: Target) -> Iterator[Variant]:
    for cache, element in (HALVES | FP8).items():
        # With an fp8 cache, q's dtype only matters outside the main loop.
        dtypes = tuple(HALVES) if cache in FP8 else (cache,)
        for dims in (64, 128, 256):
            row_bytes = dims * (1 if cache in FP8 else 2)
            warps = 2 if row_bytes == 512 else 4
            stages = _decode_stages(target, row_bytes)
            family = f"decode_{cache.removeprefix('float8_')}_d{dims}"
            for rows in (8, 16, 32):
                if rows * dims <= _MOST_OUTPUTS:
                    yield Variant(
                        f"{family}_r{rows}",
                        "cuda",
                        "decode.cu",
                        threads=32 * warps,
                        blocks_per_sm=_blocks_per_sm(target),
                        defines={"CACHE": element, "DIMS": dims, "STAGES": stages},
                        serves=tuple(KernelKey("decode", d, cache, dims, dims) for d in dtypes),
                        rows=rows,
                        tile=16 * warps,
                        gap=2,
                        family=family,
                    )


def _latent(target: Target) -> Iterator[Variant]:
    for key in LATENT_KEYS:
        family = f"{key.operator.removesuffix('_decode')}_{key.cache}_d{key.head_dim}"
        defines: dict[str, int | str] = {
            "FORMAT": FORMATS.get(key.cache, "kPlain"),
            "WIDE": HALVES[key.dtype],
            "SPARSE": int(key.operator == "sparse_decode"),
            "DIMS": key.head_dim,
        }
        # Widening fp8 needs two blocks' warps. Otherwise one block leaves half as much to merge.
        packed = key.cache in FORMATS
        stages = 3 if not packed and _blocks_per_sm(target) == 2 else 2
        for rows in (8, 16):
            yield Variant(
                f"{family}_r{rows}",
                "cuda",
                "latent.cu",
                threads=256,
                blocks_per_sm=_blocks_per_sm(target) if packed else 1,
                defines=defines | {"STAGES": stages},
                serves=(key,),
                rows=rows,
                tile=32,
                gap=2 if packed else 4,
                family=family,
            )
        if target.has_wgmma:
            yield Variant(
                f"{family}_r64",
                "cuda",
                "latent_wide.cu",
                threads=384,
                blocks_per_sm=1,
                defines=defines,
                serves=(key,),
                rows=64,
                tile=64,
                gap=2,
            )


def variants(target: Target) -> Iterator[Variant]:
    # A call takes the small merge if that holds all its blocks at once.
    yield Variant(f"{MERGE}_small", "cuda", "merge.cu", 128, 4, {"GUESSES": 1})
    yield Variant(MERGE, "cuda", "merge.cu", 128, 6, {"GUESSES": 0})
    yield from _decode(target)
    yield from _latent(target)
