"""A checked call: its tensors, and what the host knows about it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .shapes import Shape


class Operands(NamedTuple):
    """The input tensors of any operator, in the order of the kernels' argument struct."""

    q: Tensor
    k: Tensor
    v: Tensor | None = None
    seq_lens: Tensor | None = None
    block_table: Tensor | None = None
    page_indptr: Tensor | None = None
    seq_starts: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    draft_mask: Tensor | None = None
    sinks: Tensor | None = None
    rel_bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    main_indices: Tensor | None = None
    main_lengths: Tensor | None = None
    main_indptr: Tensor | None = None
    extra: Tensor | None = None
    extra_indices: Tensor | None = None
    extra_lengths: Tensor | None = None
    extra_indptr: Tensor | None = None


@dataclass(frozen=True)
class Problem:
    """Holds no tensor, so that calls which differ only in their data share one."""

    shape: Shape
    device: torch.device
    batch: int  # requests; each row of sparse_decode is one
    tokens: int  # query tokens
    max_q_len: int
    max_keys: int  # what a request can address
    max_extra_keys: int = 0
    ragged: bool = False
    lengths_known: bool = False  # every request has exactly max_keys and max_extra_keys
    scale: float = 1.0  # includes a k_scale that was given as a number
    v_scale: float = 1.0
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    main_fp8: str = "e4m3fn"
    extra_fp8: str = "e4m3fn"
