"""The native kernels for NVIDIA GPUs."""

from collections.abc import Iterator

from ...cache_formats import E4M3FN, E4M3FNUZ, V41
from ...forms import Form
from ...targets import Target
from ..native_keys import HALVES
from ..variant import MERGE, Variant
from . import decode, decode_wgmma, latent

MERGE_OF_PARTS = f"{MERGE}_parts"
SMALL_MERGES = {1 << bits: f"{MERGE}_small_w{1 << bits}" for bits in range(6)}  # by their ways


def _forms(target: Target, kernel: Variant, tallest: int) -> Iterator[Form]:
    """Besides the general one. Each takes time to build, so those of few calls are left out."""
    key = kernel.serves[0]
    if key.cache == E4M3FNUZ.name:  # no NVIDIA engine stores it
        return
    if kernel.folding:
        yield Form.FIXED
        return
    yield Form.PLAIN
    if key.cache == V41.name:
        yield Form.FP4
    usual = key.cache in (*HALVES, E4M3FN.name) and key.operator != "sparse_decode"
    if not (usual and target.has_wgmma):
        return
    if key.operator == "decode":
        yield Form.FIXED
    if kernel.rows >= 64:
        yield Form.PASSES
    if key.operator == "decode" and (key.head_dim, key.value_dim) not in decode.COMMON_WIDTHS:
        return
    if kernel.rows == tallest:
        yield Form.GROUPED
    if kernel.rows <= 64:
        yield Form.PRIVATE


def variants(target: Target) -> Iterator[Variant]:
    yield Variant(MERGE, "cuda", "merge/kernel.cu", 128, 6)
    yield Variant(MERGE_OF_PARTS, "cuda", "merge/parts.cu", 128, 6)
    for ways, name in SMALL_MERGES.items():
        yield Variant(name, "cuda", "merge/small.cu", 128, 4, {"WAY_BITS": ways.bit_length() - 1})
    general = [each for own in (decode, decode_wgmma, latent) for each in own.variants(target)]
    for variant in general:
        yield variant
        if variant.serves:
            tallest = max(other.rows for other in general if variant.serves[0] in other.serves)
            yield from map(variant.in_form, _forms(target, variant, tallest))
        elif variant.source == latent.WEIGHTS_FINISHER:
            yield variant.in_form(Form.FIXED)
