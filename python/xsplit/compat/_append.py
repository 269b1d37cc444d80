"""FlashAttention's append and rotation: one launch, or else torch operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._eager import append
from .._internals import dispatch_mode_reader
from .._problem.writes import Append
from .._runtime.writes import append_launch
from ._local import Call

Write = Callable[[], None]  # held back until the whole call has been checked

_in_dispatch_mode = dispatch_mode_reader()


def _lengths_after(before: Tensor, k: Tensor, bounds: Tensor | None) -> Tensor:
    return before + (k.size(1) if bounds is None else bounds.diff())


def _in_one_launch(
    call: Call,
    k: Tensor,
    v: Tensor,
    bounds: Tensor | None,
    rotary: append.Rotary | None,
    rotates_by_query: bool,
    reads_lengths: bool,
) -> tuple[Call, Write] | None:
    """The new call's `q` and `seq_lens` have their values only after the launch."""
    q, before = call["q"], call["seq_lens"]
    after = None if reads_lengths else torch.empty_like(before, dtype=torch.int32)
    rotation: dict[str, Any] = {}
    if rotary is not None:
        rotation = rotary._asdict() | {
            "starts": None if rotary.starts is before else rotary.starts,
            "q": q,
            "q_bounds": call["cu_seqlens_q"],
            "q_advances": rotates_by_query,
            "rotated_q": q.new_empty(q.shape),
        }
    caches, table = (call["k_cache"], call["v_cache"]), call["block_table"]
    launch = append_launch(Append(*caches, k, v, before, table, bounds, after, **rotation))
    if launch is None:
        return None
    lengths = _lengths_after(before, k, bounds) if after is None else after
    return call | {"q": rotation.get("rotated_q", q), "seq_lens": lengths}, launch


def prepare_append(
    call: Call,
    k: Any,
    v: Any,
    bounds: Tensor | None,
    rotary: append.Rotary | None,
    rotates_by_query: bool,
    reads_lengths: bool,
    checks_values: bool,
) -> tuple[Call, Write | None]:
    """The call that attends to the new tokens too, and the write that must come before it.

    With `reads_lengths`, the caller computes with the new lengths before it makes the write.
    """
    q, k_cache, v_cache, before = (call[name] for name in ("q", "k_cache", "v_cache", "seq_lens"))
    append.check_new_tokens(k, v, bounds, k_cache, v_cache, len(before))
    if rotary is not None:
        rotary.check(q)
    # The checks of values read the slots and positions, and a tracer cannot see a raw launch.
    if not (checks_values or torch.compiler.is_compiling() or _in_dispatch_mode()):
        found = _in_one_launch(call, k, v, bounds, rotary, rotates_by_query, reads_lengths)
        if found:
            return found
    call = call | {"seq_lens": _lengths_after(before, k, bounds)}
    if checks_values:
        append.check_append_values(before, bounds, len(k))
    if not len(before):
        return call, None
    tokens = append.Tokens.of(k, bounds)
    slots = append.slots_for(tokens, before, call["block_table"], k_cache, checks_values)
    if rotary is not None:
        queries = append.Tokens.of(q, call["cu_seqlens_q"])
        call["q"] = rotary.apply(q, queries, rotates_by_query, checks_values)
        k = rotary.apply(k, tokens, True, checks_values)
    return call, append.Write(k_cache, v_cache, k, v, slots).run
