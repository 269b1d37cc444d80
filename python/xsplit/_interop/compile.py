"""The operators as torch.compile sees them: opaque ops that make the eager call when they run.

Each has a functional overload, and one named `into` that writes a caller's out and scratch.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from .._errors import BackendError
from .._planning.choices import NumSplits
from .._planning.plan import Plan
from .._planning.rules import SplitConfig, StepTable
from .._problem.arguments import OPERATORS, Binding, Operator, Settings
from .._problem.checks.scalars import boolean
from .._problem.problem import Operands
from .._runtime import trace
from .._runtime.call import COMMON, prepare
from .._runtime.prepared import Result
from .._spec.formats import LATENT_VALUE_DIM, MLA_VALUE_DIMS, NVFP4_DTYPES

_SCHEMA_TYPES = {int: "SymInt?", float: "float?", bool: "bool", str: "str?"}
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


class _CompiledRecord(trace.CallRecord):
    """Holds no scratch: torch.compile's CUDA graphs allow no hidden owner."""

    def splits(self) -> list[int]:
        raise BackendError("a compiled call does not keep its scratch; trace an eager call instead")

    def shared_keys(self) -> int:
        raise BackendError(
            "a compiled call does not keep its prefixes; trace an eager call instead"
        )


def _without_holding_scratch(call: Callable[[], Any]) -> Any:
    listeners = trace.listeners.get()
    if not listeners:
        return call()
    made: list[trace.CallRecord] = []
    token = trace.listeners.set((made,))
    try:
        result = call()
    finally:
        trace.listeners.reset(token)
    for records in listeners:
        records.extend(
            _CompiledRecord(**vars(replace(entry, _scratch=None, _prefixes=None))) for entry in made
        )
    return result


def _launch(
    binding: Binding, out: Tensor | None, scratch: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor]:
    *inputs, return_lse, policy, splits, backend, record = arguments
    plan = None if record is None else _plan_from(record)
    arguments = (*inputs, return_lse, policy, _unpack_splits(splits), backend, out)
    prepared, given, addresses = prepare(binding, arguments, out, plan, scratch)
    result: Any = _without_holding_scratch(lambda: prepared.run(given, addresses, out, scratch))
    return result if return_lse else (result, given.q.new_empty(0, dtype=torch.float32))


def _launch_into(binding: Binding, *arguments: Any) -> Tensor:
    return _launch(binding, *arguments)[1]


def _value_dim(q: Tensor, v: Tensor | None) -> int:
    if v is not None:
        return 2 * v.size(-1) if v.dtype in NVFP4_DTYPES else v.size(-1)
    # By comparison, since a size that is a symbol has no hash.
    for key_dim, value_dim in MLA_VALUE_DIMS.items():
        if q.size(-1) == key_dim:
            return value_dim
    return LATENT_VALUE_DIM


def _empty_out(q: Tensor, v: Tensor | None) -> Tensor:
    return q.new_empty((*q.shape[:-1], _value_dim(q, v)))


def _fake(q: Tensor, k: Tensor, v: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, return_lse, _policy, _splits, _backend, _record = rest
    return _empty_out(q, v), q.new_empty(q.shape[:-1] if return_lse else 0, dtype=torch.float32)


def _fake_into(out: Tensor, scratch: Tensor | None, *arguments: Any) -> Tensor:
    return _fake(*arguments)[1]


def define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"xsplit::{name}", fake, lib=_library)


def _define_all() -> None:
    operands = ", ".join(f"Tensor? {name}" for name in Operands._fields)
    common = "bool return_lse, str? policy, SymInt[]? splits, str? backend, str? plan"
    for name, operator in OPERATORS.items():
        settings = ", ".join(f"{_SCHEMA_TYPES[row.type]} {row.name}" for row in operator.settings)
        names = [*Operands._fields, *(row.name for row in operator.settings), *COMMON, "out"]
        binding = Binding(operator, names, lambda _, row: row)
        inputs = f"{operands}, {settings}, {common}"
        define(
            name, f"({inputs}) -> (Tensor, Tensor)", partial(_launch, binding, None, None), _fake
        )
        schema = f"(Tensor(a!) out, Tensor(b!)? scratch, {inputs}) -> Tensor"
        define(f"{name}.into", schema, partial(_launch_into, binding), _fake_into)


_define_all()


def run_as_torch_op(
    operator: Operator,
    given: Operands,
    settings: Settings,
    out: Tensor | None,
    common: list[Any],
    plan: Plan | None,
) -> Result:
    """A call, as torch.compile traces it."""
    return_lse, policy, num_splits, backend = common
    record, scratch = (None, None) if plan is None else (plan.to_json(), plan.scratch)
    options = (boolean("return_lse", return_lse), policy, _pack_splits(num_splits), backend, record)
    op = getattr(torch.ops.xsplit, operator.name)
    if out is None and scratch is None:
        out, lse = op.default(*given, *settings, *options)
    else:
        out = _empty_out(given.q, given.v) if out is None else out
        lse = op.into(out, scratch, *given, *settings, *options)
    assert out is not None
    return (out, lse) if return_lse else out
