"""What the CUDA and HIP kernels both serve, and what their sources call each format."""

from ..cache_formats import BFLOAT16, E4M3FN, E4M3FNUZ, E5M2, FLOAT16, PACKED
from .variant import KernelKey

# Listed, not taken from the table of formats: a new row there is read by no kernel yet.
HALVES = {element.name: element.symbol for element in (BFLOAT16, FLOAT16)}
FP8 = {element.name: element.symbol for element in (E4M3FN, E4M3FNUZ, E5M2)}
FORMATS = {name: PACKED[name].symbol for name in ("v4", "v32")}
LATENT_KEYS = (
    KernelKey("mla_decode", "bfloat16", "bfloat16", 576, 512),
    KernelKey("mla_decode", "float16", "float16", 576, 512),
    KernelKey("sparse_decode", "bfloat16", "bfloat16", 512, 512),
    KernelKey("sparse_decode", "bfloat16", "bfloat16", 576, 512),
    KernelKey("sparse_decode", "bfloat16", "v4", 512, 512),
    KernelKey("sparse_decode", "bfloat16", "v32", 576, 512),
)
