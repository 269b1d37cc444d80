"""The Triton kernels for any shape and GPU, and those of them that are compiled ahead of time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from ..cache_formats import E4M3FN, FORMATS, MIXABLE, NVFP4, PACKED
from ..targets import TARGETS, Target, capability, target_for
from . import variants as all_variants
from .features import features_for
from .triton_small import SIMPLE_WRITE_KV, SMALL_KERNELS, SmallKernel
from .triton_tilings import MERGE_TILINGS, Tiling, cache_kind, slabs, tilings
from .variant import MERGE, KernelKey, Variant

_HALVES = ("bfloat16", "float16")
# The rows of the table of formats that kernels/triton/formats.py can read.
_FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
_CACHES = (*_HALVES, *_FP8, "nvfp4", "v4", "v32", "v41", "v41_fp4")
_PLAIN_SPARSE_KEY = KernelKey("sparse_decode", "bfloat16", "bfloat16", 576, 512)
_COMMON_KEYS = (
    *(
        KernelKey("decode", dtype, cache, width, width)
        for width in (64, 128, 256)
        for dtype in _HALVES
        for cache in (dtype, "fp8")
    ),
    *(KernelKey("mla_decode", dtype, dtype, 576, 512) for dtype in _HALVES),
    KernelKey("sparse_decode", "bfloat16", "v4", 512, 512),
    KernelKey("sparse_decode", "bfloat16", "v32", 576, 512),
    _PLAIN_SPARSE_KEY,
)
# A wheel holds those of these that its native kernels do not serve.
_RARER_KEYS = (
    *(
        KernelKey("decode", "bfloat16", cache, *widths)
        for widths in ((192, 128), (512, 512))
        for cache in ("bfloat16", "fp8")
    ),
    KernelKey("decode", "bfloat16", "nvfp4", 128, 128),
    KernelKey("mla_decode", "bfloat16", "fp8", 576, 512),
    KernelKey("sparse_decode", "bfloat16", "v41", 512, 512),
)
_COMMONEST_KEY = KernelKey("decode", "bfloat16", "bfloat16", 128, 128)  # also adapted


@dataclass(frozen=True)
class Constants:
    """What a kernel knows at compile time: a variant's `defines`, rows and tile."""

    overlaps: bool  # programmatic dependent launch
    stages: int = 1
    # The merge.
    ways: int = 0
    dims: int = 0
    # The split kernel.
    rows: int = 0
    tile: int = 0
    operator: str = ""
    cache: str = ""
    head_dim: int = 0
    value_dim: int = 0
    has_e4m3fn: bool = False  # the GPU converts the cache's fp8 itself
    # Where registers are short, Triton's ptxas 12.8 can read a wgmma descriptor before it is set.
    # So only latent kernels use wgmma, and only those that the gate runs on Hopper.
    wgmma: bool = False
    lags: bool = False  # a tile is read in one step of the loop and used in the next
    # What `adapted` adds.
    unaligned: bool = False
    fnuz: bool = False  # some packed cache is in e4m3fnuz
    biased: bool = False  # rel_bias or ALiBi
    tree: bool = False  # a draft mask
    grouped: bool = False  # it takes the groups of a batch that shares prefixes

    @property
    def sparse(self) -> bool:
        return self.operator == "sparse_decode"

    @property
    def latent(self) -> bool:
        """The values are the first dims of the keys."""
        return self.operator != "decode"

    @property
    def fp8(self) -> bool:
        return self.cache.startswith("float8")

    @property
    def nvfp4(self) -> bool:
        return self.cache == NVFP4.name

    @property
    def widened(self) -> bool:
        """The cache's numbers become float16, whatever the dtype of the queries."""
        return self.fp8 or self.nvfp4

    @property
    def paired(self) -> bool:
        """The values come as pairs of slabs, of the even dims and of the odd ones."""
        return self.fp8 and not self.latent

    @property
    def v41(self) -> bool:
        """Each cache is "v41" or "v41_fp4", as the flags say."""
        return self.cache in MIXABLE

    @property
    def packed(self) -> bool:
        return self.cache in PACKED

    @property
    def record_bytes(self) -> int:
        return FORMATS[self.cache].record(self.head_dim).record_bytes

    @property
    def scale_bytes(self) -> int:
        return FORMATS[self.cache].record(self.head_dim).scale_bytes

    @property
    def quantised(self) -> bool:
        return self.widened or self.packed

    @property
    def bfloat16(self) -> bool:
        return self.packed or self.cache == "bfloat16"

    @property
    def key_slabs(self) -> int:
        return slabs(self.head_dim)

    @property
    def value_slabs(self) -> int:
        return 2 * slabs(self.value_dim // 2) if self.paired else slabs(self.value_dim)


def constants_of(variant: Variant) -> Constants:
    return Constants(rows=variant.rows, tile=variant.tile, **variant.defines)  # type: ignore[arg-type]


def target_of(arch: str) -> Target:
    """A GPU that has no wheel takes the limits of its vendor's smallest target."""
    if target := target_for(arch):
        return replace(target, arch=arch)
    if arch.startswith("sm_"):
        return replace(TARGETS["sm120"], name=arch, arch=arch, compiler_arch=arch)
    wave_size = 32 if arch.startswith("gfx1") else 64
    return replace(TARGETS["gfx942"], name=arch, arch=arch, compiler_arch=arch, wave_size=wave_size)


def _split_variant(target: Target, key: KernelKey, tiling: Tiling) -> Variant:
    served: tuple[KernelKey, ...] = (key,)
    if key.cache in MIXABLE:
        served = tuple(key._replace(cache=cache) for cache in MIXABLE)
        key = served[0]
    elif key.cache in (*_FP8, NVFP4.name) and key.operator != "sparse_decode":
        # On a narrow cache the queries are converted anyway, so one kernel serves both dtypes.
        served = tuple(key._replace(dtype=dtype) for dtype in _HALVES)
    widths = "x".join(map(str, dict.fromkeys([key.head_dim, key.value_dim])))
    stores_e4m3fn = key.cache in (E4M3FN.name, NVFP4.name, *PACKED)
    kind = cache_kind(key)
    wgmma = target.has_wgmma and key.operator != "decode" and key in _COMMON_KEYS
    return Variant(
        f"{key.operator}_{key.cache}_d{widths}_r{tiling.rows}",
        "triton",
        "split.py",
        tiling.warps * target.wave_size,
        tiling.blocks_per_sm,
        {
            "operator": key.operator,
            "cache": key.cache,
            "head_dim": key.head_dim,
            "value_dim": key.value_dim,
            # Triton pipelines no load that reaches two products through registers.
            "lags": kind == "packed"
            or (kind == "latent" and target.backend == "cuda" and not wgmma),
            "wgmma": wgmma,
            "stages": tiling.stages,
            "overlaps": target.overlaps,
            "has_e4m3fn": stores_e4m3fn and capability(target.compiler_arch) >= 90,
        },
        served,
        tiling.rows,
        tiling.tile,
        features=features_for(key),
    )


@cache
def split_variants(target: Target, key: KernelKey) -> tuple[Variant, ...]:
    """Fewest rows first. The compiler orders each one's sums, so none share a family."""
    if key.cache not in _CACHES:
        return ()
    return tuple(_split_variant(target, key, tiling) for tiling in tilings(target, key))


def adapted(variant: Variant, **needs: bool) -> Variant:
    """`variant` with what a call needs and most do not. Its tiles and sums stay the same."""
    needs["fnuz"] = needs.get("fnuz", False) and bool(variant.defines["has_e4m3fn"])
    added = sorted(name for name, needed in needs.items() if needed)
    defines = variant.defines | dict.fromkeys(added, True) | ({"wgmma": False} if added else {})
    return replace(variant, name="_".join([variant.name, *added]), defines=defines)


@cache
def merge_variants(target: Target) -> tuple[Variant, ...]:
    """Fewest ways first."""
    overlaps = target.overlaps
    return tuple(
        Variant(
            f"{MERGE}_w{tiling.ways}",
            "triton",
            "merge.py",
            tiling.warps * target.wave_size,
            tiling.blocks_per_sm,
            {"ways": tiling.ways, "dims": tiling.dims, "overlaps": overlaps},
        )
        for tiling in MERGE_TILINGS
    )


def small_variant(target: Target, kernel: SmallKernel) -> Variant:
    threads, overlaps = kernel.warps * target.wave_size, target.overlaps
    name = f"{kernel.name}_{kernel.cache}" if kernel.cache else kernel.name
    defines: dict[str, int | str] = {"overlaps": overlaps, "cache": kernel.cache}
    return Variant(name, "triton", kernel.source, threads, 1, defines)


def _spills(target: Target, key: KernelKey) -> bool:
    """Only the JIT allows that."""
    if key == _PLAIN_SPARSE_KEY:
        return target.backend == "cuda" and not target.has_wgmma
    is_widest = (key.operator, key.head_dim) == ("decode", 512)
    return is_widest and capability(target.arch) >= 120


def variants(target: Target) -> Iterator[Variant]:
    for kernel in (*SMALL_KERNELS.values(), *SIMPLE_WRITE_KV.values()):
        yield small_variant(target, kernel)
    # gfx942's own fp8 is e4m3fnuz, so that is what its engines store.
    fp8 = "float8_e4m3fnuz" if target.arch == "gfx942" else "float8_e4m3fn"
    common, rarer = (
        [key._replace(cache=fp8) if key.cache == "fp8" else key for key in own]
        for own in (_COMMON_KEYS, _RARER_KEYS)
    )
    native = {key for variant in all_variants(target, target.backend) for key in variant.serves}
    keys = common * target.triton_attention + [key for key in rarer if key not in native]
    keys = [key for key in keys if not _spills(target, key)]
    yield from merge_variants(target)
    yield from {v.name: v for key in keys for v in split_variants(target, key)}.values()
    for variant in split_variants(target, _COMMONEST_KEY) * target.triton_attention:
        yield from (adapted(variant, **{need: True}) for need in ("biased", "tree", "grouped"))
