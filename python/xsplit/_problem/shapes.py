"""Descriptions of an attention layer: what stays the same from call to call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch

from .._errors import ArgumentError, ArgumentTypeError
from .._spec import formats
from .._spec.cache_formats import FORMATS, PACKED
from .._spec.variants.variant import KernelKey
from .checks.scalars import choice, integer


def _check_dtype(name: str, dtype: Any, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise ArgumentTypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {dtype!r}")


def _width(name: str, value: Any) -> int:
    if integer(name, value, 16, 512) % 8:
        raise ArgumentError(f"{name} must be a multiple of 8 from 16 to 512, got {value}")
    return int(value)


@cache
def _token_bytes(format: str, dims: int) -> int:
    return FORMATS[format].record(dims).token_bytes


def _settle(shape: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(shape, name, value)


@dataclass(frozen=True, init=False)
class GqaShape:
    """The shape of `decode`. `kv_dtype` defaults to `dtype`, and `value_dim` to `head_dim`."""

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
        _check_dtype("kv_dtype (of k_cache)", kv_dtype, formats.cache_dtypes(self.operator, dtype))
        _settle(
            self,
            q_heads=integer("q_heads", q_heads),
            kv_heads=integer("kv_heads", kv_heads),
            head_dim=_width("head_dim (the last axis of q)", head_dim),
            dtype=dtype,
            kv_dtype=kv_dtype,
            value_dim=_width(
                "value_dim (the last axis of v_cache)", head_dim if value_dim is None else value_dim
            ),
        )
        if q_heads % kv_heads:
            raise ArgumentError(
                f"q has {q_heads} heads and k_cache {kv_heads}; "
                "q_heads must be a multiple of kv_heads"
            )

    @property
    def cache(self) -> str:
        return formats.dtype_name(self.kv_dtype)

    @property
    def key_bytes(self) -> int:
        """What one token of one KV head takes in the cache."""
        return _token_bytes(self.cache, self.head_dim + self.value_dim)


@dataclass(frozen=True)
class _LatentShape:
    kv_heads: ClassVar[int] = 1
    value_dim: ClassVar[int] = formats.LATENT_VALUE_DIM
    heads: int

    def __post_init__(self) -> None:
        _settle(self, heads=integer("heads (of q)", self.heads, 1, formats.MAX_LATENT_HEADS))

    @property
    def q_heads(self) -> int:
        return self.heads


@dataclass(frozen=True)
class MlaShape(_LatentShape):
    """The shape of `mla_decode`."""

    operator: ClassVar[str] = "mla_decode"
    head_dim: ClassVar[int] = formats.LATENT_KEY_DIM
    dtype: torch.dtype

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_dtype("dtype (of q)", self.dtype, formats.QUERY_DTYPES)

    @property
    def cache(self) -> str:
        return formats.dtype_name(self.dtype)

    @property
    def key_bytes(self) -> int:
        return _token_bytes(self.cache, self.head_dim)


@dataclass(frozen=True, init=False)
class SparseShape(_LatentShape):
    """The shape of `sparse_decode`. Only "plain" has a choice of `head_dim`: 512, or 576."""

    operator: ClassVar[str] = "sparse_decode"
    dtype: ClassVar[torch.dtype] = torch.bfloat16
    format: str
    head_dim: int

    def __init__(self, heads: int, format: str, head_dim: int | None = None) -> None:
        format = choice("format", format, formats.SPARSE_FORMATS)
        packed = PACKED.get(format)
        widths = [packed.head_dim] if packed else [self.value_dim, formats.LATENT_KEY_DIM]
        head_dim = widths[0] if head_dim is None else integer("head_dim", head_dim)
        if head_dim not in widths:
            raise ArgumentError(
                f"format {format!r} needs a head_dim (the last axis of q) of "
                f"{' or '.join(map(str, widths))}, got {head_dim}"
            )
        _settle(self, heads=heads, format=format, head_dim=head_dim)
        self.__post_init__()

    @property
    def cache(self) -> str:
        return formats.dtype_name(self.dtype) if self.format == "plain" else self.format

    @property
    def key_bytes(self) -> int:
        return _token_bytes(self.cache, self.head_dim)


Shape = GqaShape | MlaShape | SparseShape


def group_size(shape: Shape) -> int:
    return shape.q_heads // shape.kv_heads


def kernel_key(shape: Shape) -> KernelKey:
    dtype = formats.dtype_name(shape.dtype)
    return KernelKey(shape.operator, dtype, shape.cache, shape.head_dim, shape.value_dim)
