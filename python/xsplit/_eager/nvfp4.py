"""NVFP4 in plain torch: 4-bit codes, two to a byte, and an e4m3fn scale for each 16."""

from itertools import pairwise

import torch
from torch import Tensor

from .._spec.cache_formats import E2M1, E2M1_VALUES, E4M3FN, LEAST_BLOCK_SCALE, NVFP4

_GROUP_DIMS = NVFP4.record().group_dims
_SIGN = len(E2M1_VALUES)


def widened(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The values `[..., D]` of the bytes `codes [..., D / 2]` and `scales [..., D / 16]`."""
    codes = codes.view(torch.uint8).int()
    table = torch.tensor(E2M1_VALUES, dtype=dtype, device=codes.device)
    values = torch.cat([table, -table])[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)]
    factors = scales.view(torch.float8_e4m3fn).to(dtype)
    return values * factors.repeat_interleave(_GROUP_DIMS, -1)


def quantised(values: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The bytes of the codes and of the block scales. `scale` is float32, and broadcasts."""
    groups = values.float().unflatten(-1, (values.size(-1) // _GROUP_DIMS, _GROUP_DIMS))
    amax = groups.abs().amax(-1)
    scale = amax.new_ones(()) if scale is None else scale
    # By tensors: torch's GPU kernels turn division by a number into an inexact product.
    exact = amax / torch.full_like(amax, E2M1.largest) / scale.abs()
    scales = exact.clamp(LEAST_BLOCK_SCALE, E4M3FN.largest).abs().to(torch.float8_e4m3fn)
    ratios = (groups / (scales.float() * scale)[..., None]).flatten(-2)
    codes, sizes = (ratios.signbit() & ~ratios.isnan()) * _SIGN, ratios.abs()
    for below, neighbours in enumerate(pairwise(E2M1_VALUES)):
        middle = sum(neighbours) / 2
        codes += sizes >= middle if below % 2 else sizes > middle  # a tie takes the even code
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), scales.view(torch.uint8)
