"""The kernels of `mla_decode` and `sparse_decode`."""

from collections.abc import Iterator
from dataclasses import replace

from ...cache_formats import E4M3FN, FORMATS, MIXABLE, V41
from ...targets import Target
from ..features import features_for
from ..native_keys import HALVES, LATENT_KEYS
from ..variant import Folding, KernelKey, Pace, Variant
from .occupancy import blocks_per_sm

LATENT_MERGE = "latent_merge"
# Queries of either dtype become float16, as the cache does.
_FP8_KEY = KernelKey("mla_decode", "float16", E4M3FN.name, 576, 512)
_V41_KEY = KernelKey("sparse_decode", "bfloat16", V41.name, 512, 512)
_TILE_OUTPUT_BYTES, _TILE_WEIGHTS_BYTES = 2080, 9216  # the kernels assert these sizes
_KEYS_OF_A_SPREAD_ROW = 12  # that take as long as writing one row of a tile's output and reading it
# What finishing a tile's weights takes, in tiles, by whether the cache is packed.
_WEIGHTS_COST = {False: 2.0, True: 0.6}
# By rows, and by whether the cache is packed: `Pace`'s three times, fitted on an H200.
_TIMES = {
    (8, False): (3.2, 0.87, 2.0),
    (16, False): (3.2, 1.06, 2.3),
    (32, False): (3.3, 1.1, 2.6),
    (64, False): (6.5, 1.58, 5.0),
    (8, True): (1.7, 1.14, 1.4),
    (16, True): (2.5, 1.24, 1.4),
    (64, True): (5.5, 2.18, 4.5),
}


def _family(key: KernelKey) -> str:
    operator, cache = key.operator.removesuffix("_decode"), key.cache.removeprefix("float8_")
    return f"{operator}_{cache}_d{key.head_dim}"


def _pace(target: Target, key: KernelKey, rows: int) -> Pace | None:
    return Pace(*_TIMES[rows, key.cache not in HALVES]) if target.has_wgmma else None


def _served_with(key: KernelKey) -> tuple[KernelKey, ...]:
    if key == _FP8_KEY:
        return tuple(key._replace(dtype=dtype) for dtype in HALVES)
    return tuple(key._replace(cache=cache) for cache in MIXABLE) if key == _V41_KEY else (key,)


def _latent_kernels(target: Target, key: KernelKey) -> Iterator[Variant]:
    family, bare_fp8 = _family(key), key.cache == E4M3FN.name
    defines: dict[str, int | str] = {
        "FORMAT": FORMATS[key.cache].symbol,
        "WIDE": HALVES[key.dtype],
        "BARE_FP8": int(bare_fp8),
        "SPARSE": int(key.operator == "sparse_decode"),
        "DIMS": key.head_dim,
    }
    # Widening fp8 needs two blocks' warps. Otherwise one block leaves half as much to merge.
    packed, dense = key.cache not in HALVES, key.operator == "mla_decode"
    tall = target.has_wgmma and key in LATENT_KEYS
    # 32 rows start sooner than the tall kernel, and keep up with memory on 16-bit keys.
    for rows in (8, 16, 32) if tall and dense else (8, 16):
        # A third stage of fp8 repays its later start only on 16 rows.
        stages = 3 if (rows == 16 if packed else blocks_per_sm(target) == 2) else 2
        aside = stages > 2 and (packed or rows == 32)
        entry = "kTwoCopies" if aside and packed else "kHurried"  # the earliest that does not spill
        own: dict[str, int | str] = {"STAGES": stages, "LOADS_ASIDE": int(aside), "ENTRY": entry}
        yield Variant(
            f"{family}_r{rows}",
            "cuda",
            "latent_mma/kernel.cu",
            threads=256,
            blocks_per_sm=blocks_per_sm(target) if packed else 1,
            defines=defines | own | {"STEP": 32},
            serves=_served_with(key),
            features=features_for(key),
            rows=rows,
            tile=32,
            gap=2 if packed else 4,
            takes_groups=dense and rows == 16 and not tall,
            family=family,
            pace=_pace(target, key, rows),
        )
    if tall:
        yield Variant(
            f"{family}_r64",
            "cuda",
            "latent_wgmma/kernel.cu",
            threads=384,
            blocks_per_sm=1,
            defines=defines | {"STEP": 64},
            serves=(key,),
            features=features_for(key),
            rows=64,
            tile=64,
            gap=3 if packed else 4,
            # Two short blocks take twice the time for a key, but start sooner, which suits lists.
            least_rows=17 if dense else 0,
            takes_groups=dense,
            pace=_pace(target, key, 64),
        )


def _folding(
    kernel: Variant, finisher: Variant, spread_bytes: int, spread_cost: float, dims: int
) -> Variant:
    # A tile of several steps needs a second output, which takes the registers of a second block.
    crowded = finisher.tile > kernel.tile and kernel.rows > 8
    return replace(
        kernel,
        name=f"{kernel.name}_folding",
        blocks_per_sm=1 if crowded else kernel.blocks_per_sm,
        tile=finisher.tile,
        takes_groups=False,
        gap=kernel.gap * kernel.tile // finisher.tile,
        family=f"{kernel.family or kernel.name}_folding",
        folding=Folding(spread_bytes, spread_cost, finisher.name, dims),
    )


def _output_finisher(operator: str) -> Variant:
    sparse = operator == "sparse_decode"
    return Variant(
        f"fold_{operator.removesuffix('_decode')}_outputs",
        "cuda",
        "fold/outputs.cu",
        threads=128,
        blocks_per_sm=3 if sparse else 5,
        defines={"SPARSE": int(sparse), "IN_FLIGHT": 20 if sparse else 8},
        rows=1,
        # Lists are short, and a tile of one step needs no second output in registers.
        tile=32 if sparse else 256,
    )


def _folding_outputs(target: Target, key: KernelKey, kernel: Variant, finisher: Variant) -> Variant:
    cost = kernel.rows * _KEYS_OF_A_SPREAD_ROW / finisher.tile
    folding = _folding(kernel, finisher, kernel.rows * _TILE_OUTPUT_BYTES, cost, 512)
    # Two of 16 rows would spill: one with a second copy, and one on sm_100 in half an SM.
    if kernel.rows > 8 and key.cache == "v32":
        return replace(folding, defines=folding.defines | {"ENTRY": "kGeneral"})
    if kernel.rows > 8 and key == _V41_KEY and not target.has_wgmma:
        return replace(folding, blocks_per_sm=1)
    return folding


def _folding_weights(key: KernelKey, kernel: Variant) -> tuple[Variant, Variant]:
    """The finisher, and the kernel."""
    finisher = replace(
        kernel,
        name=f"fold_{key.dtype if key.operator == 'mla_decode' else _family(key)}_weights",
        source="fold/weights.cu",
        threads=640,
        serves=(),
        takes_groups=False,
        pace=None,
    )
    cost = _WEIGHTS_COST[key.cache not in HALVES]
    return finisher, _folding(kernel, finisher, _TILE_WEIGHTS_BYTES, cost, 64)


def variants(target: Target) -> Iterator[Variant]:
    finishers = {key.operator: _output_finisher(key.operator) for key in LATENT_KEYS}
    yield from finishers.values()
    # Its rows are heads. It has the constants of the merge, whose arithmetic it shares.
    yield Variant(LATENT_MERGE, "cuda", "latent_merge/kernel.cu", 128, 5, {"GUESSES": 0}, rows=4)
    for key in (*LATENT_KEYS, _FP8_KEY, _V41_KEY):
        for kernel in _latent_kernels(target, key):
            yield kernel
            if kernel.rows == 64:
                yield from _folding_weights(key, kernel)
            elif kernel.rows <= 16:  # 32 rows leave no registers for a second output
                yield _folding_outputs(target, key, kernel, finishers[key.operator])
