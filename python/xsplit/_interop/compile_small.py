"""The operators that are not attention, as torch.compile sees them: opaque ops."""

from typing import Any

import torch
from torch import Tensor

from .._problem.checks.scalars import boolean, real
from .._problem.prefixes import Search
from .._problem.states import check_states
from .._problem.writes import KvWrite, LatentWrite, Scale
from .._runtime import prefixes, states, writes
from .compile import define


def _apart(name: str, scale: Scale) -> tuple[Tensor | None, float | None]:
    """A schema has no type for a tensor or a number."""
    if scale is None or isinstance(scale, Tensor):
        return scale, None
    return None, scale if isinstance(scale, float) else float(real(name, scale))


def _either(tensor: Tensor | None, number: float | None) -> Scale:
    return number if tensor is None else tensor


def _write_kv(*arguments: Any) -> None:
    first, scales, rotation = arguments[:5], arguments[5:9], arguments[9:]
    writes.write_kv(KvWrite._make((*first, _either(*scales[:2]), _either(*scales[2:]), *rotation)))


def _write_latents(*arguments: Any) -> None:
    writes.write_latents(LatentWrite._make((*arguments[:-2], _either(*arguments[-2:]))))


def _merge_states(stacked: bool, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = states.merge_states((stacked, *tensors))
    return out.contiguous(), lse.contiguous()


def _fake_merge(stacked: bool, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = states.in_torch((stacked, *tensors))
    return out.new_empty(out.shape), lse.new_empty(lse.shape)


define(
    "write_kv",
    "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor slots, "
    "Tensor? k_scales, float? k_scale, Tensor? v_scales, float? v_scale, "
    "Tensor? cos_sin, bool interleaved, Tensor? positions, Tensor(c!)? q, "
    "Tensor(d!)? k_block_scales, Tensor(e!)? v_block_scales) -> ()",
    _write_kv,
    lambda *arguments: None,
)
define(
    "write_latents",
    "(Tensor(a!) cache, Tensor values, Tensor slots, str format, str fp8, bool power_of_two, "
    "Tensor? scales, float? scale) -> ()",
    _write_latents,
    lambda *arguments: None,
)
define(
    "merge_states",
    "(bool stacked, Tensor[] tensors) -> (Tensor, Tensor)",
    _merge_states,
    _fake_merge,
)
define(
    "find_prefixes",
    "(Tensor(a!) words, Tensor seq_lens, Tensor block_table, Tensor? page_indptr, "
    "Tensor? cu_seqlens_q, SymInt page_size, SymInt max_q_len, SymInt least_saved_keys) -> ()",
    lambda *arguments: prefixes.find_prefixes(Search(*arguments)),
    lambda *arguments: None,
)


def find_prefixes(search: Search) -> None:
    torch.ops.xsplit.find_prefixes(*search)


def write_kv(write: KvWrite) -> None:
    scales = (*_apart("k_scale", write.k_scale), *_apart("v_scale", write.v_scale))
    interleaved = boolean("rotary.interleaved", write.interleaved)
    with torch.no_grad():
        torch.ops.xsplit.write_kv(*write[:5], *scales, write.cos_sin, interleaved, *write[9:])


def write_latents(write: LatentWrite) -> None:
    boolean("power_of_two", write.power_of_two)
    with torch.no_grad():
        torch.ops.xsplit.write_latents(*write[:-1], *_apart("scale", write.scale))


def merge_states(call: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """Gradients and tensor subclasses need the torch form, which is traced like any other code."""
    check_states(*call)
    stacked, *tensors = call
    wants_grad = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    if wants_grad or any(type(t) is not Tensor for t in tensors):
        return states.in_torch(call)
    return torch.ops.xsplit.merge_states(stacked, tensors)
