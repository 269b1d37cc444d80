"""What the CUDA and HIP kernels both serve, and what their sources call each format."""

from .variant import KernelKey

HALVES = {"bfloat16": "kBfloat16", "float16": "kFloat16"}
FP8 = {"float8_e4m3fn": "kE4m3fn", "float8_e4m3fnuz": "kE4m3fnuz", "float8_e5m2": "kE5m2"}
FORMATS = {"v4": "kV4", "v32": "kV32"}
LATENT_KEYS = (
    KernelKey("mla_decode", "bfloat16", "bfloat16", 576, 512),
    KernelKey("mla_decode", "float16", "float16", 576, 512),
    KernelKey("sparse_decode", "bfloat16", "bfloat16", 512, 512),
    KernelKey("sparse_decode", "bfloat16", "bfloat16", 576, 512),
    KernelKey("sparse_decode", "bfloat16", "v4", 512, 512),
    KernelKey("sparse_decode", "bfloat16", "v32", 576, 512),
)
