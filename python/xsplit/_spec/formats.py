"""The table of cache formats in torch's dtypes, and the widths of latent attention."""

from functools import cache
from typing import NamedTuple

import torch

from .cache_formats import BFLOAT16, E2M1, E4M3_FLAVOURS, FORMATS, PACKED, Element

HALF_DTYPES = (torch.bfloat16, torch.float16)
QUERY_DTYPES = (*HALF_DTYPES, torch.float32)

LATENT_VALUE_DIM = 512
LATENT_KEY_DIM = 576
MLA_VALUE_DIMS = {LATENT_KEY_DIM: LATENT_VALUE_DIM, 320: 256}  # by the width of the keys
MAX_LATENT_HEADS = 128


def dtype_of(element: Element) -> torch.dtype:
    return getattr(torch, element.name)


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def cache_dtypes(operator: str, query: torch.dtype) -> tuple[torch.dtype, ...]:
    """Of the caches that `operator` takes without scales: the queries' own, and the narrow ones."""
    rows = [row for row in FORMATS.values() if operator in row.operators and not row.scales]
    return (query, *(dtype_of(row.element) for row in rows if row.element.bits < BFLOAT16.bits))


FP8_DTYPES = tuple(dtype_of(row.element) for row in FORMATS.values() if "float8" in row.name)
NVFP4_DTYPES = (dtype_of(E2M1), torch.uint8)


class PackedSizes(NamedTuple):
    head_dim: int
    token_bytes: int
    fp8_dims: int  # the dims after these are bfloat16
    group_dims: int  # how many share a scale


PACKED_FORMATS = {
    name: PackedSizes(row.head_dim, record.token_bytes, record.coded_dims, record.group_dims)
    for name, row in PACKED.items()
    for record in [row.record()]
}
SPARSE_FORMATS = (*PACKED, "plain")


class LatentFp8(NamedTuple):
    dtype: torch.dtype
    largest: float


LATENT_FP8 = {name: LatentFp8(dtype_of(e), e.largest) for name, e in E4M3_FLAVOURS.items()}
