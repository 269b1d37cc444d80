"""The dtypes and packed layouts that caches come in."""

from typing import NamedTuple

import torch

HALF_DTYPES = (torch.bfloat16, torch.float16)
QUERY_DTYPES = (*HALF_DTYPES, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)

LATENT_VALUE_DIM = 512
LATENT_KEY_DIM = 576
MAX_LATENT_HEADS = 128


class PackedFormat(NamedTuple):
    head_dim: int
    token_bytes: int
    fp8_dims: int  # the dims after these are bfloat16
    group_dims: int  # how many share a scale


PACKED_FORMATS = {"v4": PackedFormat(512, 584, 448, 64), "v32": PackedFormat(576, 656, 512, 128)}
SPARSE_FORMATS = (*PACKED_FORMATS, "plain")


class LatentFp8(NamedTuple):
    dtype: torch.dtype
    largest: float  # what a group's largest magnitude is scaled to


LATENT_FP8 = {
    "e4m3fn": LatentFp8(torch.float8_e4m3fn, 448.0),
    "e4m3fnuz": LatentFp8(torch.float8_e4m3fnuz, 224.0),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
