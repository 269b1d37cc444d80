"""The public operators. Each sends its call to CuPy's route, torch.compile's or the eager one."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._errors import ArgumentError, ArgumentTypeError
from ._internals import dispatch_mode_reader
from ._interop import compile_small, cupy
from ._interop.autograd import forbid_backward
from ._interop.compile import run_as_torch_op
from ._planning.choices import NumSplits
from ._planning.plan import Plan
from ._problem.arguments import DECODE, MLA, SPARSE, SPARSE_FIELDS, Binding, sparse_fields
from ._problem.call_checks.narrow import joined_query
from ._problem.prefixes import (
    NO_PREFIXES,
    PREFIX_FIELDS,
    Prefixes,
    Search,
    least_saved_keys,
    prefix_fields,
    result_for,
)
from ._problem.shapes import GqaShape, MlaShape
from ._problem.sparse_kv import SparseKV
from ._problem.states import Parts, flattened
from ._problem.writes import LatentWrite, Rotary, kv_write
from ._runtime import prefixes as searches
from ._runtime import states, writes
from ._runtime.call import COMMON, prepare

_in_dispatch_mode = dispatch_mode_reader()


def _first_of(parts: Any) -> Any:
    return parts[0] if isinstance(parts, tuple | list) and parts else parts


def _run(
    binding: Binding, arguments: tuple[Any, ...], out: Tensor | None, plan: Plan | None
) -> Any:
    """`arguments` repeat the operator's signature: a dict of them would take ten times as long."""
    if plan is not None and not isinstance(plan, Plan):
        raise ArgumentTypeError(f"plan must come from xsplit.plan, got {type(plan).__name__}")
    scratch = None if plan is None else plan.scratch
    # A mode, such as make_fx's or FakeTensorMode, sees torch's operators and no raw launch.
    if is_compiling() or _in_dispatch_mode():
        given, settings = binding.sort(arguments)
        common = [arguments[binding.names.index(name)] for name in COMMON]
        with torch.no_grad():
            result = run_as_torch_op(binding.operator, given, settings, out, common, plan)
    else:
        prepared, given, addresses = prepare(binding, arguments, out, plan, scratch)
        if not (prepared.series.requires_grad and torch.is_grad_enabled()):
            return prepared.run(given, addresses, out, scratch)
        with torch.no_grad():
            result = prepared.run(given, addresses, out, scratch)
    return forbid_backward(result, given, out)


def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
    *,
    page_indptr: Tensor | None = None,
    seq_starts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_q_len: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    draft_mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    rel_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    policy: str | None = None,
    num_splits: NumSplits | None = None,
    backend: str | None = None,
    plan: Plan | None = None,
    prefixes: Prefixes | None = None,
) -> Any:
    """Attention of each request's newest tokens over its KV cache.

    `q` is `[B, Hq, D]`, `[B, Q, Hq, D]`, or `[T, Hq, D]` with `cu_seqlens_q` and `max_q_len`. The
    caches are `[pages, P, Hkv, D]`, or `[B, S, Hkv, D]` without a `block_table`. `seq_lens` counts
    the new tokens, which are already in the cache. Returns out, or (out, lse) with `return_lse`.
    docs/api.md gives every option's meaning.
    """
    if cupy.is_array(q):
        return cupy.call(decode, q, locals())
    arguments: tuple[Any, ...] = (
        q, k_cache, v_cache, seq_lens, block_table, page_indptr, seq_starts, cu_seqlens_q,
        max_q_len, scale, causal, window, draft_mask, softcap, sinks, rel_bias, alibi_slopes,
        k_scale, v_scale, k_block_scales, v_block_scales, out, return_lse, policy, num_splits,
        backend, plan,
    )  # fmt: skip
    arguments += NO_PREFIXES if prefixes is None else prefix_fields(prefixes)
    return _run(_DECODE, arguments, out, plan)


def mla_decode(
    q: Tensor | Sequence[Tensor],
    kv_cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
    *,
    page_indptr: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_q_len: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    kv_scale: float | Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    policy: str | None = None,
    num_splits: NumSplits | None = None,
    backend: str | None = None,
    plan: Plan | None = None,
    prefixes: Prefixes | None = None,
) -> Any:
    """Latent attention: `q [B, (Q,) H, 576]` over one shared head, `kv_cache [pages, P, 576]`.

    The values are the first 512 dims of the keys, or 256 at width 320. `q` may be a pair
    `(q_nope, q_pe)`. An fp8 cache is multiplied by `kv_scale`. The rest is as in `decode`.
    """
    if not isinstance(q, Tensor):
        if cupy.is_array(_first_of(q)):
            return cupy.call(mla_decode, _first_of(q), locals())
        q = joined_query(q)
    arguments: tuple[Any, ...] = (
        q, kv_cache, seq_lens, block_table, page_indptr, cu_seqlens_q, max_q_len, scale, causal,
        kv_scale, out, return_lse, policy, num_splits, backend, plan,
    )  # fmt: skip
    arguments += NO_PREFIXES if prefixes is None else prefix_fields(prefixes)
    return _run(_MLA, arguments, out, plan)


def sparse_decode(
    q: Tensor,
    main: SparseKV,
    extra: SparseKV | None = None,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    kv_scale: float | Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    policy: str | None = None,
    num_splits: NumSplits | None = None,
    backend: str | None = None,
    plan: Plan | None = None,
) -> Any:
    """Latent attention of `q [rows, H, D]` over the slots that `main` and `extra` list for a row.

    Both lists share one softmax. fp8 caches of format "plain" are multiplied by `kv_scale`. The
    other arguments are those of `decode`.
    """
    if cupy.is_array(q):
        return cupy.call(sparse_decode, q, locals())
    arguments = (
        q, main, extra, scale, sinks, kv_scale, out, return_lse, policy, num_splits, backend, plan,
    )  # fmt: skip
    return _run(_SPARSE, arguments + sparse_fields(main, extra), out, plan)


_DECODE = Binding(DECODE, [*signature(decode).parameters, *PREFIX_FIELDS])
_MLA = Binding(MLA, [*signature(mla_decode).parameters, *PREFIX_FIELDS])
_SPARSE = Binding(SPARSE, [*signature(sparse_decode).parameters, *SPARSE_FIELDS])


def find_prefixes(
    shape: GqaShape | MlaShape,
    seq_lens: Tensor,
    block_table: Tensor,
    *,
    page_size: int,
    page_indptr: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_q_len: int = 1,
    out: Prefixes | None = None,
) -> Prefixes:
    """Find the requests that begin with the same pages, so that attention reads those once.

    Call it once a step, and pass the result to every layer as `prefixes`. `out` is an earlier
    result to refill, so that graphs which read it stay valid. It does not synchronise.
    """
    if cupy.is_array(seq_lens):
        return cupy.call(find_prefixes, seq_lens, locals())
    found = result_for(shape, seq_lens, cu_seqlens_q is not None, (page_size, max_q_len), out)
    search = Search(
        found._words, seq_lens, block_table, page_indptr, cu_seqlens_q, found._page_size,
        found._q_len, least_saved_keys(shape, seq_lens.device),
    )  # fmt: skip
    (compile_small if is_compiling() or _in_dispatch_mode() else searches).find_prefixes(search)
    return found


def merge_states(outs: Parts, lses: Parts) -> tuple[Tensor, Tensor]:
    """Merge attention over N disjoint sets of keys: `[N, ..., D]` and `[N, ...]` to (out, lse).

    Both may also be lists or tuples of the N parts. `lses` are natural logs. A part whose lse is
    -inf is ignored, whatever its out holds.
    """
    first = _first_of(outs)
    if cupy.is_array(first):
        return cupy.call(merge_states, first, {"outs": outs, "lses": lses})
    if is_compiling() or _in_dispatch_mode():
        return compile_small.merge_states(flattened(outs, lses))
    return states.merge_states(flattened(outs, lses))


def write_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
    rotary: Rotary | None = None,
    positions: Tensor | None = None,
    q: Tensor | None = None,
) -> None:
    """Store `k [T, Hkv, D]` and `v [T, Hkv, Dv]`, divided by their scales, at `slots [T]`.

    With `rotary`, the keys are first rotated at `positions [T]`, and so is `q [T, Hq, D]`, in
    place. A slot outside the cache is skipped. The others must differ from one another.
    """
    if cupy.is_array(k_cache):
        return cupy.call(write_kv, k_cache, locals())
    if isinstance(q, Tensor) and q.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "q requires grad, and rotating it in place has no backward pass; "
            "call write_kv under torch.no_grad()"
        )
    write = kv_write(
        k_cache, v_cache, k, v, slots, k_scale, v_scale, k_block_scales, v_block_scales, rotary,
        positions, q,
    )  # fmt: skip
    (compile_small if is_compiling() or _in_dispatch_mode() else writes).write_kv(write)


def write_latents(
    cache: Tensor,
    values: Tensor,
    slots: Tensor,
    *,
    format: str,
    fp8: str = "e4m3fn",
    power_of_two: bool = False,
    scale: float | Tensor | None = None,
) -> None:
    """Quantise `values [N, D]` into `slots [N]` of `cache`, in place. Slot -1 is skipped.

    It does not synchronise, and is safe in graphs. The slots must differ from one another.
    """
    if cupy.is_array(cache):
        return cupy.call(write_latents, cache, locals())
    write = LatentWrite(cache, values, slots, format, fp8, power_of_two, scale)
    (compile_small if is_compiling() or _in_dispatch_mode() else writes).write_latents(write)
