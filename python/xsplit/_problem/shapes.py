"""Descriptions of an attention layer: what stays the same from call to call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch

from .._errors import ArgumentError, ArgumentTypeError
from .._spec import formats
from .._spec.cache_formats import FORMATS, NVFP4, PACKED
from .._spec.variants.variant import KernelKey
from .checks.scalars import choice, integer


def _check_dtype(name: str, dtype: Any, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise ArgumentTypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {dtype!r}")


def _width(name: str, value: Any, unit: int) -> int:
    if integer(name, value, 16, 512) % unit:
        raise ArgumentError(f"{name} must be a multiple of {unit} from 16 to 512, got {value}")
    return int(value)


@cache
def _token_bytes(format: str, dims: int) -> int:
    return FORMATS[format].record(dims).token_bytes


def _settle(shape: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(shape, name, value)


@dataclass(frozen=True, init=False)
class GqaShape:
    """The shape of `decode`. `kv_dtype` defaults to `dtype`, and `value_dim` to `head_dim`.

    For an NVFP4 cache `kv_dtype` is uint8 or float4_e2m1fn_x2, and widths count dims, not bytes.
    """

    operator: ClassVar[str] = "decode"
    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    value_dim: int

    def __init__(
        self,
        q_heads: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        kv_dtype: torch.dtype | None = None,
        value_dim: int | None = None,
    ) -> None:
        kv_dtype = dtype if kv_dtype is None else kv_dtype
        _check_dtype("dtype (of q)", dtype, formats.QUERY_DTYPES)
        allowed = (*formats.cache_dtypes(self.operator, dtype), *formats.NVFP4_DTYPES)
        _check_dtype("kv_dtype (of k_cache)", kv_dtype, allowed)
        unit = 8
        if kv_dtype in formats.NVFP4_DTYPES:
            kv_dtype, unit = formats.dtype_of(NVFP4.element), NVFP4.record().group_dims
        value_dim = head_dim if value_dim is None else value_dim
        _settle(
            self,
            q_heads=integer("q_heads", q_heads),
            kv_heads=integer("kv_heads", kv_heads),
            head_dim=_width("head_dim (the last axis of q)", head_dim, unit),
            dtype=dtype,
            kv_dtype=kv_dtype,
            value_dim=_width("value_dim (the last axis of v_cache)", value_dim, unit),
        )
        if q_heads % kv_heads:
            raise ArgumentError(
                f"q has {q_heads} heads and k_cache {kv_heads}; "
                "q_heads must be a multiple of kv_heads"
            )

    @property
    def cache(self) -> str:
        is_nvfp4 = self.kv_dtype in formats.NVFP4_DTYPES
        return NVFP4.name if is_nvfp4 else formats.dtype_name(self.kv_dtype)

    @property
    def key_bytes(self) -> int:
        """What one token of one KV head takes in the cache."""
        return _token_bytes(self.cache, self.head_dim + self.value_dim)


def _narrow_dtype(operator: str, dtype: torch.dtype, kv_dtype: Any) -> torch.dtype | None:
    """`kv_dtype` if it is one of fp8, and None if it is the queries' own."""
    if kv_dtype is not None:
        _check_dtype("kv_dtype (of the cache)", kv_dtype, formats.cache_dtypes(operator, dtype))
    return None if kv_dtype == dtype else kv_dtype


@dataclass(frozen=True)
class _LatentShape:
    kv_heads: ClassVar[int] = 1
    heads: int

    def __post_init__(self) -> None:
        _settle(self, heads=integer("heads (of q)", self.heads, 1, formats.MAX_LATENT_HEADS))

    @property
    def q_heads(self) -> int:
        return self.heads


@dataclass(frozen=True)
class MlaShape(_LatentShape):
    """The shape of `mla_decode`. `kv_dtype` is that of an fp8 cache; `head_dim` is 576 or 320."""

    operator: ClassVar[str] = "mla_decode"
    dtype: torch.dtype
    kv_dtype: torch.dtype | None = None
    head_dim: int = formats.LATENT_KEY_DIM

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_dtype("dtype (of q)", self.dtype, formats.QUERY_DTYPES)
        head_dim = integer("head_dim", self.head_dim)
        if head_dim not in formats.MLA_VALUE_DIMS:
            wanted = " or ".join(map(str, formats.MLA_VALUE_DIMS))
            raise ArgumentError(f"head_dim (the last axis of q) must be {wanted}, got {head_dim}")
        kv_dtype = _narrow_dtype(self.operator, self.dtype, self.kv_dtype)
        _settle(self, kv_dtype=kv_dtype, head_dim=head_dim)

    @property
    def value_dim(self) -> int:
        return formats.MLA_VALUE_DIMS[self.head_dim]

    @property
    def cache(self) -> str:
        return formats.dtype_name(self.kv_dtype or self.dtype)

    @property
    def key_bytes(self) -> int:
        return _token_bytes(self.cache, self.head_dim)


@dataclass(frozen=True, init=False)
class SparseShape(_LatentShape):
    """The shape of `sparse_decode`. `format` is the main cache's.

    Only "plain" has a choice of `head_dim`, 512 or 576, and takes an fp8 `kv_dtype`.
    """

    operator: ClassVar[str] = "sparse_decode"
    dtype: ClassVar[torch.dtype] = torch.bfloat16
    value_dim: ClassVar[int] = formats.LATENT_VALUE_DIM
    format: str
    head_dim: int
    kv_dtype: torch.dtype | None = None

    def __init__(
        self,
        heads: int,
        format: str,
        head_dim: int | None = None,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        format = choice("format", format, formats.SPARSE_FORMATS)
        packed = PACKED.get(format)
        widths = [packed.head_dim] if packed else [self.value_dim, formats.LATENT_KEY_DIM]
        head_dim = widths[0] if head_dim is None else integer("head_dim", head_dim)
        if head_dim not in widths:
            raise ArgumentError(
                f"format {format!r} needs a head_dim (the last axis of q) of "
                f"{' or '.join(map(str, widths))}, got {head_dim}"
            )
        if packed and kv_dtype is not None:
            raise ArgumentError(f"kv_dtype is for format 'plain', not {format!r}; omit it")
        kv_dtype = _narrow_dtype(self.operator, self.dtype, kv_dtype)
        _settle(self, heads=heads, format=format, head_dim=head_dim, kv_dtype=kv_dtype)
        self.__post_init__()

    @property
    def cache(self) -> str:
        return (
            self.format
            if self.format in PACKED
            else formats.dtype_name(self.kv_dtype or self.dtype)
        )

    @property
    def key_bytes(self) -> int:
        return _token_bytes(self.cache, self.head_dim)


Shape = GqaShape | MlaShape | SparseShape


def group_size(shape: Shape) -> int:
    return shape.q_heads // shape.kv_heads


def kernel_key(shape: Shape) -> KernelKey:
    dtype = formats.dtype_name(shape.dtype)
    return KernelKey(shape.operator, dtype, shape.cache, shape.head_dim, shape.value_dim)
