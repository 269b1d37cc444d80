"""The operators as torch.compile sees them: opaque ops that make the eager call when they run.

Each has a functional overload, and one named `into` that writes a caller's out and scratch.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from .._eager import latents as _latents
from .._errors import ArgumentTypeError, BackendError
from .._planning.choices import NumSplits
from .._planning.plan import Plan
from .._planning.rules import SplitConfig, StepTable
from .._problem.checks.dense import check_decode, check_mla_decode
from .._problem.checks.scalars import boolean
from .._problem.checks.sparse import check_sparse_decode
from .._problem.problem import Operands
from .._runtime import call as _call
from .._runtime import trace as _trace
from .._spec.formats import LATENT_VALUE_DIM

# Each operator's checks, and the settings that follow the operands into them.
_OPERATORS: dict[str, tuple[_call.Checker, str]] = {
    "decode": (
        check_decode,
        "SymInt? max_q_len, float? scale, bool causal, SymInt? window, float? softcap, "
        "float? k_scale, float? v_scale",
    ),
    "mla_decode": (check_mla_decode, "SymInt? max_q_len, float? scale, bool causal"),
    "sparse_decode": (
        check_sparse_decode,
        "float? scale, str format, str main_fp8, str extra_format, str extra_fp8",
    ),
}
_OPERANDS = len(Operands._fields)
_COUNT, _CONFIG, _TABLE = range(3)

_library = torch.library.Library("xsplit", "FRAGMENT")


def _pack_splits(rule: Any) -> list[int] | None:
    """As integers, not as a label: under `dynamic=True` a rule's fields are symbols."""
    if rule is None:
        return None
    if isinstance(rule, SplitConfig):
        return [_CONFIG, rule.chunk_tokens, rule.max_chunks]
    if isinstance(rule, StepTable):
        return [_TABLE, rule.beyond, *(number for step in rule.steps for number in step)]
    return [_COUNT, rule]


def _unpack_splits(packed: list[int] | None) -> NumSplits | None:
    if packed is None:
        return None
    kind, first, *rest = packed
    if kind == _TABLE:
        return StepTable(zip(rest[::2], rest[1::2], strict=True), first)
    return SplitConfig(first, *rest) if kind == _CONFIG else first


@lru_cache(maxsize=256)
def _plan_from(record: str) -> Plan:
    return Plan.from_json(record)


@lru_cache(maxsize=256)
def _plan_on(record: str, pointer: int, size: int, device: torch.device) -> Plan:
    """One plan for each buffer, since a new plan would be a new signature on every call.

    It sees the buffer without owning it: torch.compile's CUDA graphs allow no hidden owner.
    """
    storage = torch._C._construct_storage_from_data_pointer(pointer, device, size)
    alias = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
    return _plan_from(record).with_scratch(alias)


class _CompiledRecord(_trace.CallRecord):
    """Holds no scratch, for the same reason."""

    def splits(self) -> list[int]:
        raise BackendError("a compiled call does not keep its scratch; trace an eager call instead")


def _without_holding_scratch(call: Callable[[], Any]) -> Any:
    listeners = _trace.listeners.get()
    if not listeners:
        return call()
    made: list[_trace.CallRecord] = []
    token = _trace.listeners.set((made,))
    try:
        result = call()
    finally:
        _trace.listeners.reset(token)
    for records in listeners:
        records.extend(_CompiledRecord(**vars(replace(entry, _scratch=None))) for entry in made)
    return result


def _launch(
    check: _call.Checker, out: Tensor | None, scratch: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor]:
    given = Operands(*arguments[:_OPERANDS])
    *settings, return_lse, policy, splits, backend, record = arguments[_OPERANDS:]
    if scratch is None:
        plan = None if record is None else _plan_from(record)
    else:
        plan = _plan_on(record, scratch.data_ptr(), scratch.nbytes, scratch.device)
    common = (return_lse, policy, _unpack_splits(splits), backend)
    result = _without_holding_scratch(
        lambda: _call.prepare(check, given, tuple(settings), out, common, plan)(given, out)
    )
    return result if return_lse else (result, given.q.new_empty(0, dtype=torch.float32))


def _launch_into(check: _call.Checker, *arguments: Any) -> Tensor:
    return _launch(check, *arguments)[1]


def _empty_out(q: Tensor, v: Tensor | None) -> Tensor:
    return q.new_empty((*q.shape[:-1], LATENT_VALUE_DIM if v is None else v.size(-1)))


def _fake(q: Tensor, k: Tensor, v: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, return_lse, _policy, _splits, _backend, _record = rest
    return _empty_out(q, v), q.new_empty(q.shape[:-1] if return_lse else 0, dtype=torch.float32)


def _fake_into(out: Tensor, scratch: Tensor | None, *arguments: Any) -> Tensor:
    return _fake(*arguments)[1]


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"xsplit::{name}", fake, lib=_library)


def _define_all() -> None:
    operands = ", ".join(f"Tensor? {name}" for name in Operands._fields)
    common = "bool return_lse, str? policy, SymInt[]? splits, str? backend, str? plan"
    for name, (check, settings) in _OPERATORS.items():
        inputs = f"{operands}, {settings}, {common}"
        _define(name, f"({inputs}) -> (Tensor, Tensor)", partial(_launch, check, None, None), _fake)
        schema = f"(Tensor(a!) out, Tensor(b!)? scratch, {inputs}) -> Tensor"
        _define(f"{name}.into", schema, partial(_launch_into, check), _fake_into)
    _define(
        "write_latents",
        "(Tensor(a!) cache, Tensor values, Tensor slots, *, str format, str fp8) -> ()",
        _latents.write_latents,
        lambda *tensors, **options: None,
    )


_define_all()


def run(
    check: _call.Checker,
    given: Operands,
    settings: tuple[Any, ...],
    out: Tensor | None,
    common: tuple[Any, ...],
    plan: Plan | None,
) -> _call.Result:
    """A call, as torch.compile traces it."""
    if plan is not None and not isinstance(plan, Plan):
        raise ArgumentTypeError(f"plan must come from xsplit.plan, got {type(plan).__name__}")
    return_lse, policy, num_splits, backend = common
    record, scratch = (None, None) if plan is None else (plan._json, plan.scratch)
    options = (boolean("return_lse", return_lse), policy, _pack_splits(num_splits), backend, record)
    name = next(name for name, (own, _) in _OPERATORS.items() if own is check)
    operator = getattr(torch.ops.xsplit, name)
    if out is None and scratch is None:
        out, lse = operator.default(*given, *settings, *options)
    else:
        out = _empty_out(given.q, given.v) if out is None else out
        lse = operator.into(out, scratch, *given, *settings, *options)
    assert out is not None
    return (out, lse) if return_lse else out
