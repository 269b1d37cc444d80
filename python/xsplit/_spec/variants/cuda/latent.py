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
WEIGHTS_FINISHER = "fold/weights.cu"
# Queries of either dtype become float16, as the cache does.
_FP8_KEY = KernelKey("mla_decode", "float16", E4M3FN.name, 576, 512)
_V41_KEY = KernelKey("sparse_decode", "bfloat16", V41.name, 512, 512)
_TILE_OUTPUT_BYTES, _TILE_WEIGHTS_BYTES = 2080, 9216  # the kernels assert these sizes
_KEYS_OF_A_SPREAD_ROW = 8  # that take as long as writing one row of a tile's output and reading it
_FINISHED_DIMS = 64  # of each row, in a block of the weights' finisher
# What finishing a tile's weights takes, in tiles, by whether the cache is packed.
_WEIGHTS_COST = {False: 2.4, True: 1.0}
_OUTPUT_WAIT, _WEIGHTS_WAIT = 0.03, 0.17  # `Folding.finish_cost`
# By rows, and by whether the cache is packed: `Pace`'s three times, fitted on an H200 and an H100.
_TIMES = {
    (8, False): (3.2, 0.91, 2.0),
    (16, False): (3.2, 1.06, 2.3),
    (32, False): (3.4, 1.45, 2.1),
    (64, False): (6.5, 1.66, 4.7),
    (8, True): (1.7, 1.22, 1.4),
    (16, True): (2.9, 1.22, 1.4),
    (64, True): (7.5, 2.45, 4.5),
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
        own: dict[str, int | str] = {"STAGES": stages, "LOADS_ASIDE": int(aside)}
        yield Variant(
            f"{family}_r{rows}",
            "cuda",
            "latent_mma/kernel.cu",
            threads=256,
            blocks_per_sm=blocks_per_sm(target) if packed else 1,
            defines=defines | own | {"STEP": 32, "PARKED_FOURS": 0},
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
            # Two short blocks take twice the time for a key. But they keep "v32" more exact.
            least_rows=0 if key.cache == "v32" else 17,
            takes_groups=dense,
            pace=_pace(target, key, 64),
        )


def _folding(kernel: Variant, finisher: Variant, folding: Folding) -> Variant:
    return replace(
        kernel,
        name=f"{kernel.name}_folding",
        tile=finisher.tile,
        takes_groups=False,
        gap=kernel.gap * kernel.tile // finisher.tile,
        family=f"{kernel.family or kernel.name}_folding",
        folding=folding,
    )


def _output_finisher(key: KernelKey) -> Variant:
    """A small call waits for a whole tile, and a larger one for the outputs of all its tiles."""
    sparse = key.operator == "sparse_decode"
    tile = 64 if sparse and key.cache != "v32" else 128  # by how long requests tend to be
    return Variant(
        f"fold_{key.operator.removesuffix('_decode')}_outputs_t{tile}",
        "cuda",
        "fold/outputs.cu",
        threads=128,
        blocks_per_sm=3 if tile == 64 else 5,
        defines={"SPARSE": int(sparse), "IN_FLIGHT": 20 if tile == 64 else 8},
        rows=1,
        tile=tile,
    )


def _folding_outputs(target: Target, key: KernelKey, kernel: Variant) -> Variant:
    finisher = _output_finisher(key)
    cost = kernel.rows * _KEYS_OF_A_SPREAD_ROW / finisher.tile
    if key.operator == "mla_decode":
        cost *= kernel.blocks_per_sm  # spread tiles share an SM, and a long split seldom does
    spread = Folding(kernel.rows * _TILE_OUTPUT_BYTES, cost, _OUTPUT_WAIT, finisher.name, 512)
    folding = _folding(kernel, finisher, spread)
    if not target.has_wgmma and (kernel.rows > 8 or key == _V41_KEY):
        return replace(folding, blocks_per_sm=1)  # on sm_100 it would spill in half an SM
    if kernel.rows * kernel.blocks_per_sm <= 16:
        return folding
    # Two blocks must park most of their second output. "v32" needs that room as L1, and "v41" would
    # spill with a third stage.
    if key.cache == "v32":
        return replace(folding, blocks_per_sm=1)
    ring = {"STAGES": 2, "LOADS_ASIDE": 0} if key == _V41_KEY else {}
    return replace(folding, defines=folding.defines | ring | {"PARKED_FOURS": 6})


def _folding_weights(key: KernelKey, kernel: Variant) -> tuple[Variant, Variant]:
    """The finisher, and the kernel."""
    finisher = replace(
        kernel,
        name=f"fold_{key.dtype if key.operator == 'mla_decode' else _family(key)}_weights",
        source=WEIGHTS_FINISHER,
        threads=672,
        defines=kernel.defines | {"BLOCK_DIMS": _FINISHED_DIMS},
        serves=(),
        takes_groups=False,
        pace=None,
    )
    cost = _WEIGHTS_COST[key.cache not in HALVES]
    spread = Folding(_TILE_WEIGHTS_BYTES, cost, _WEIGHTS_WAIT, finisher.name, _FINISHED_DIMS)
    return finisher, _folding(kernel, finisher, spread)


def variants(target: Target) -> Iterator[Variant]:
    keys = (*LATENT_KEYS, _FP8_KEY, _V41_KEY)
    yield from dict.fromkeys(map(_output_finisher, keys))
    # Its rows are heads. It has the constants of the merge, whose arithmetic it shares.
    yield Variant(LATENT_MERGE, "cuda", "latent_merge/kernel.cu", 128, 5, rows=4)
    for key in keys:
        for kernel in _latent_kernels(target, key):
            yield kernel
            if kernel.rows == 64:
                yield from _folding_weights(key, kernel)
            elif kernel.rows <= 16:  # 32 rows are slow with a second output
                yield _folding_outputs(target, key, kernel)
