"""Attention over a context whose tokens are spread across the ranks of a process group.

Every rank passes the same q and its own shard of the cache, and gets the whole result.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _api
from ._errors import ArgumentError
from ._interop.autograd import forbid_backward
from ._planning.choices import wants_value_checks
from ._problem.arguments import DECODE, MLA, Operator
from ._problem.checks.scalars import boolean, integer
from ._problem.checks.tensors import INDEX_DTYPES, check_writable, tensor
from ._problem.problem import Problem

__all__ = ["decode", "mla_decode"]

_NEED_POSITIONS = ("window", "rel_bias", "alibi_slopes")
_LAUNCH_OPTIONS = ("policy", "num_splits", "backend", "plan")


def _rank_and_size(group: Any) -> tuple[int, int]:
    if not dist.is_available() or not dist.is_initialized():
        raise ArgumentError("group needs torch.distributed; call init_process_group first")
    if (rank := dist.get_rank(group)) < 0:
        raise ArgumentError(f"rank {dist.get_rank()} is not a member of group")
    return rank, dist.get_world_size(group)


def _check_shard(operator: Operator, options: Any, **inputs: Any) -> Problem:
    for name in _NEED_POSITIONS:
        if options.pop(name, None) is not None:
            raise ArgumentError(
                f"{name} needs each key's position in the whole context, which a shard does not "
                "know; it cannot be used with xsplit.distributed"
            )
    meaning = {name: value for name, value in options.items() if name not in _LAUNCH_OPTIONS}
    return operator.checked(**inputs, **meaning)[0]


def _holds_new_tokens(owner: Any, problem: Problem, masked: bool, group: Any) -> bool | Tensor:
    """Whether this rank has the new tokens: of all requests, or `[B]`."""
    rank, size = _rank_and_size(group)
    if owner is None:
        if masked or (problem.causal and problem.max_q_len > 1):
            raise ArgumentError(
                "with several queries a request, or a draft_mask, new_tokens_rank must name the "
                "rank of group whose shard ends in the new tokens"
            )
        return True
    if not isinstance(owner, Tensor):
        return integer("new_tokens_rank", owner, 0, size - 1) == rank
    tensor("new_tokens_rank", owner, INDEX_DTYPES, problem.device, [problem.batch])
    checks_values = problem.device.type == "cpu" or wants_value_checks()
    if checks_values and ((owner < 0) | (owner >= size)).any():
        raise ArgumentError(f"new_tokens_rank must be from 0 to {size - 1}, got {owner.tolist()}")
    return owner == rank


def _gather(part: Tensor, lse: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """Every rank's out and lse, as `[ranks, ...]`. They travel as bytes, in one collective."""
    mine = torch.cat([part.flatten().view(torch.uint8), lse.flatten().view(torch.uint8)])
    everyone = mine.new_empty(dist.get_world_size(group), len(mine))
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(everyone.flatten(), mine, group=group)
    parts, lses = everyone.tensor_split([part.nbytes], 1)
    parts, lses = parts.view(part.dtype), lses.view(lse.dtype)
    return parts.unflatten(1, part.shape), lses.unflatten(1, lse.shape)


def _merge_ranks(
    part: Tensor, lse: Tensor, sinks: Tensor | None, group: Any
) -> tuple[Tensor, Tensor]:
    if not part.numel():
        return part, lse
    parts, lses = _gather(part, lse, group)
    if sinks is not None:
        # A sink is one more part, with no value.
        parts = torch.cat([parts, torch.zeros_like(parts[:1])])
        lses = torch.cat([lses, sinks.float().expand_as(lses[:1])])
    return _api.merge_states(parts, lses)


def _across_ranks(
    attend: Callable[..., tuple[Tensor, Tensor]],
    problem: Problem,
    q: Tensor,
    sinks: Tensor | None,
    out: Tensor | None,
    return_lse: bool,
    group: Any,
) -> Any:
    boolean("return_lse", return_lse)
    if out is not None:
        tensor("out", out, [q.dtype], q.device, (*q.shape[:-1], problem.shape.value_dim))
        check_writable("out", out)
    with torch.no_grad():
        merged, lse = _merge_ranks(*attend(), sinks, group)
        merged = merged if out is None else out.copy_(merged)
    return (merged, lse) if return_lse else merged


def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
    *,
    group: Any = None,
    new_tokens_rank: int | Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`xsplit.decode` over the shards of all ranks. `seq_lens` counts this rank's tokens.

    With one query a request, tokens may be dealt to ranks in any way. With several, the new tokens
    are the last of one rank's shard, and `new_tokens_rank` gives its rank in `group`: one for the
    batch, or `[B]`. `window`, `rel_bias` and `alibi_slopes` are refused.
    """
    inputs = (q, k_cache, v_cache, seq_lens, block_table)
    problem = _check_shard(
        DECODE,
        options,
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        seq_lens=seq_lens,
        block_table=block_table,
    )
    sinks, mask = options.pop("sinks", None), options.pop("draft_mask", None)
    holds = _holds_new_tokens(new_tokens_rank, problem, mask is not None, group)
    # Every key of another rank is older than the queries, so none of them is hidden.
    if holds is False:
        options["causal"], mask = False, None
    elif holds is not True and (mask is not None or (problem.causal and problem.max_q_len > 1)):
        if mask is None:
            side = options.get("max_q_len") or problem.max_q_len
            mask = q.new_ones(side, side, dtype=torch.bool).tril()
        mask = mask | ~holds[:, None, None]

    def attend() -> tuple[Tensor, Tensor]:
        return _api.decode(*inputs, draft_mask=mask, return_lse=True, **options)

    result = _across_ranks(attend, problem, q, sinks, out, return_lse, group)
    return forbid_backward(result, (*inputs, sinks, *options.values()), out)


def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
    *,
    group: Any = None,
    new_tokens_rank: int | Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`xsplit.mla_decode` over the shards of all ranks, as `decode` above describes."""
    inputs = (q, kv_cache, seq_lens, block_table)
    problem = _check_shard(
        MLA, options, q=q, kv_cache=kv_cache, seq_lens=seq_lens, block_table=block_table
    )
    holds = _holds_new_tokens(new_tokens_rank, problem, False, group)
    options.pop("causal", None)

    def attend_to(lengths: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        return _api.mla_decode(
            q, kv_cache, lengths, block_table, causal=causal, return_lse=True, **options
        )

    def attend() -> tuple[Tensor, Tensor]:
        if isinstance(holds, bool) or not problem.causal or problem.max_q_len < 2:
            return attend_to(seq_lens, problem.causal and holds is True)
        # There is no mask to differ by request, so two calls each take their share of the batch.
        own, own_lse = attend_to(seq_lens * holds, True)
        other, other_lse = attend_to(seq_lens * ~holds, False)
        return own + other, torch.maximum(own_lse, other_lse)

    result = _across_ranks(attend, problem, q, None, out, return_lse, group)
    return forbid_backward(result, inputs, out)
