"""Checks on what comes with a narrow cache: NVFP4's block scales, and a latent cache's scale."""

from typing import Any

import torch
from torch import Tensor

from ..._errors import ArgumentError, ArgumentTypeError
from ..._spec.cache_formats import NVFP4
from ..._spec.formats import FP8_DTYPES, MLA_VALUE_DIMS, NVFP4_DTYPES
from ..checks.scalars import number
from ..checks.tensors import tensor
from ..problem import Operands, Problem

_GROUP_DIMS = NVFP4.record().group_dims


def asks_for_nvfp4(given: Any) -> bool:
    """`given` has the block scales of `decode` or of `write_kv`."""
    return given.k_block_scales is not None or given.v_block_scales is not None


def refuse_bare_bytes(k_cache: Any) -> None:
    """Bytes without block scales could be NVFP4 or fp8, so the error names both ways."""
    if getattr(k_cache, "dtype", None) in NVFP4_DTYPES:
        raise ArgumentTypeError(
            f"k_cache has dtype {k_cache.dtype}, which means NVFP4 and needs k_block_scales and "
            "v_block_scales; pass an fp8 cache as a view such as k_cache.view(torch.float8_e4m3fn)"
        )


def check_nvfp4(
    k_cache: Any, v_cache: Any, given: Any, device: torch.device | None, head_dim: int | None = None
) -> tuple[int, int]:
    """The widths of the keys and of the values, in dims."""
    if given.k_block_scales is None or given.v_block_scales is None:
        raise ArgumentError("an NVFP4 cache needs both k_block_scales and v_block_scales")
    if head_dim is not None and head_dim % _GROUP_DIMS:
        raise ArgumentError(
            f"an NVFP4 cache needs a width that is a multiple of {_GROUP_DIMS}; q's is {head_dim}"
        )
    form = ("pages", "P", "Hkv", "D / 2" if head_dim is None else head_dim // 2)
    k = tensor("k_cache (NVFP4, by its block scales)", k_cache, NVFP4_DTYPES, device, form)
    rows = k.shape[:3]
    v = tensor("v_cache", v_cache, [k.dtype], k.device, (*rows, "Dv / 2"))
    widths = 2 * k.size(-1), 2 * v.size(-1)
    for part, width in zip("kv", widths, strict=True):
        if width % _GROUP_DIMS:
            raise ArgumentError(
                f"{part}_cache needs a multiple of {_GROUP_DIMS // 2} bytes a head, one block "
                f"scale's codes; got {width // 2}"
            )
        name, groups = f"{part}_block_scales", width // _GROUP_DIMS
        tensor(name, getattr(given, name), [torch.float8_e4m3fn], k.device, (*rows, groups))
    return widths


def with_kv_scale(problem: Problem, given: Operands, settings: dict[str, Any]) -> Problem:
    """A latent call's `kv_scale`, which multiplies its scores and its output."""
    kv_scale, _ = settings.pop("k_scale"), settings.pop("v_scale")
    if kv_scale is None and given.k_scales is None:
        return problem
    if given.k.dtype not in FP8_DTYPES:
        raise ArgumentError(
            f"kv_scale is for an fp8 cache, and this is {problem.shape.cache}; omit it"
        )
    if kv_scale is None:
        return problem
    kv_scale = number("kv_scale", kv_scale)
    scale = number("scale * kv_scale", problem.scale * kv_scale)
    return problem.having(scale=scale, v_scale=kv_scale)


def joined_query(q: Any) -> Any:
    """One tensor for a pair `(q_nope, q_pe)`. Anything else is left to the usual checks."""
    if not isinstance(q, tuple | list):
        return q
    if len(q) != 2 or not all(isinstance(part, Tensor) for part in q):
        found = ", ".join(type(part).__name__ for part in q)
        raise ArgumentTypeError(f"q must be a tensor or a pair (q_nope, q_pe), got ({found})")
    nope, pe = q
    if (pe.dtype, pe.device) != (nope.dtype, nope.device):
        raise ArgumentTypeError(
            f"q_pe must be {nope.dtype} on {nope.device} like q_nope, got {pe.dtype} on {pe.device}"
        )
    parts = [(values, keys - values) for keys, values in MLA_VALUE_DIMS.items()]
    if nope.shape[:-1] != pe.shape[:-1] or (*nope.shape[-1:], *pe.shape[-1:]) not in parts:
        wanted = " or ".join(f"{first} and {second}" for first, second in parts)
        raise ArgumentError(
            f"q_nope and q_pe must differ only in their widths, which are {wanted}; "
            f"got {list(nope.shape)} and {list(pe.shape)}"
        )
    return torch.cat([nope, pe], -1).contiguous()
