"""The native kernels for NVIDIA GPUs."""

from collections.abc import Iterator

from ...targets import Target
from ..variant import MERGE, Variant
from . import decode, decode_wgmma, latent


def variants(target: Target) -> Iterator[Variant]:
    # A call takes the small merge if that holds all its blocks at once.
    yield Variant(f"{MERGE}_small", "cuda", "merge/kernel.cu", 128, 4, {"GUESSES": 1})
    yield Variant(MERGE, "cuda", "merge/kernel.cu", 128, 6, {"GUESSES": 0})
    yield from decode.variants(target)
    yield from decode_wgmma.variants(target)
    yield from latent.variants(target)
