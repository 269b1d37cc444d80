"""The operators with one unsplit softmax, in float64: what every backend is held to.

Each takes the inputs of its operator, and attention also `return_lse`. Results are float64.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from . import _api
from ._eager import merge, writes
from ._eager.attention import Batch, attend
from ._problem.arguments import DECODE, MLA, SPARSE, Operator
from ._problem.call_checks.values import check_values
from ._problem.checks.scalars import boolean
from ._problem.states import Parts, check_states, flattened
from ._problem.writes import check_kv_write, check_positions, kv_write

__all__ = ["decode", "merge_states", "mla_decode", "sparse_decode", "write_kv"]


@torch.no_grad()
def _evaluate(operator: Operator, inputs: tuple[Any, ...], options: Any, return_lse: bool) -> Any:
    names = list(inspect.signature(getattr(_api, operator.name)).parameters)
    problem, given = operator.checked(
        **dict(zip(names[: len(inputs)], inputs, strict=True)), **options
    )
    boolean("return_lse", return_lse)
    check_values(problem, given)
    batch = Batch(problem, given, torch.float64)
    out, lse = batch.empty_state()
    for request in batch.requests:
        if tokens := request.tokens:
            keys = range(request.extent.end), range(request.extent.extra)
            rows = slice(tokens.start, tokens.stop)
            out[rows], lse[rows] = attend(*batch.logits_and_values(request, tokens, *keys))
    out, lse = batch.finish(out, lse)
    out = out.view(*given.q.shape[:-1], out.size(-1))
    return (out, lse.view(out.shape[:-1])) if return_lse else out


def decode(*inputs: Any, return_lse: bool = False, **options: Any) -> Any:
    """The reference for `xsplit.decode`."""
    return _evaluate(DECODE, inputs, options, return_lse)


def mla_decode(*inputs: Any, return_lse: bool = False, **options: Any) -> Any:
    """The reference for `xsplit.mla_decode`."""
    return _evaluate(MLA, inputs, options, return_lse)


def sparse_decode(*inputs: Any, return_lse: bool = False, **options: Any) -> Any:
    """The reference for `xsplit.sparse_decode`."""
    return _evaluate(SPARSE, inputs, options, return_lse)


@torch.no_grad()
def merge_states(outs: Parts, lses: Parts) -> tuple[Tensor, Tensor]:
    """The reference for `xsplit.merge_states`."""
    check_states(*flattened(outs, lses))
    stacked = (t if isinstance(t, Tensor) else torch.stack([*t]) for t in (outs, lses))
    return merge.merge_states(*(t.double() for t in stacked))


@torch.no_grad()
def write_kv(*inputs: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """What `xsplit.write_kv` rounds: each token's key, value and query. It writes nothing."""
    write = kv_write(*inputs, **options)
    check_kv_write(write)
    check_positions(write)
    k, v, q = writes.unrounded(write, torch.float64)
    k, v = (writes.saturated(t.to(torch.float64, copy=True), write.k_cache.dtype) for t in (k, v))
    return k, v, q
