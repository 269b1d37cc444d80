"""Runs `merge_states`: one launch, or else its torch form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._eager import merge
from .._planning import small as launches
from .._problem.checks.tensors import why_not_plain
from .._problem.states import check_states, halves
from .._spec.formats import QUERY_DTYPES
from .small import Run, bind, prepare, wants_kernel


class _Wrapped(Exception):
    """A part is no plain tensor, so its signature must not be remembered."""


class _Prepared(NamedTuple):
    run: Run | None
    copies: bool  # the kernel can read the parts once they are stacked and dense
    requires_grad: bool
    out_shape: tuple[int, ...]


def _stacked(stacked: bool, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    outs, lses = halves(tensors)
    return (outs[0], lses[0]) if stacked else (torch.stack([*outs]), torch.stack([*lses]))


def in_torch(call: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """It has a gradient, and takes wrappers and every float dtype."""
    check_states(*call)
    return merge.merge_states(*_stacked(*call))


def _prepare(call: tuple[Any, ...], backend: str | None) -> _Prepared:
    check_states(*call)
    stacked, *tensors = call
    if any(t.layout != torch.strided or why_not_plain(t) for t in tensors):
        raise _Wrapped
    out, run, copies = tensors[0], None, False
    if wants_kernel(out.device, backend):
        readable = all(t.dtype in QUERY_DTYPES for t in tensors)
        launch = launches.merge_states(stacked, *halves(tensors)) if readable else None
        dense = stacked and all(t.is_contiguous() for t in tensors)
        copies = readable and launch is None and not dense
        if not copies:
            run = bind(launch, [*map(str, range(len(tensors) + 2))], out.device, backend)
    return _Prepared(run, copies, any(t.requires_grad for t in tensors), (*out.shape[stacked:],))


def merge_states(call: tuple[Any, ...], backend: str | None = None) -> tuple[Tensor, Tensor]:
    """`call` is as `flattened` gives it."""
    try:
        (run, copies, requires_grad, shape), addresses = prepare(_prepare, call, backend)
    except _Wrapped:
        return in_torch(call)
    if (requires_grad and torch.is_grad_enabled()) or not (run or copies):
        return merge.merge_states(*_stacked(*call))
    if not run:
        return merge_states((True, *(t.contiguous() for t in _stacked(*call))), backend)
    out, lse = call[1].new_empty(shape), call[1].new_empty(shape[:-1], dtype=torch.float32)
    run((*addresses, out.data_ptr(), lse.data_ptr()))
    return out, lse
