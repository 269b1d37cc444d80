"""The checks that follow from a row of `_spec/operators.py`."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._spec.operators import Holds, Operand, Setting, argument_name
from ..checks.scalars import boolean, integer, number
from ..checks.tensors import INDEX_DTYPES, tensor
from ..problem import Operands, Problem

_INT32_MAX = 2**31 - 1


def check_setting(row: Setting, value: Any) -> Any:
    """What `Problem` holds for `value`."""
    if value is None and row.default is None:
        return row.off
    if row.type is int:
        return integer(row.name, value, row.least, _INT32_MAX)
    return boolean(row.name, value) if row.type is bool else number(row.name, value)


def check_operands(rows: Sequence[Operand], given: Operands, problem: Problem) -> None:
    """Those of `rows` that the call has."""
    for row in rows:
        if getattr(given, row.name) is not None:
            _check_operand(row, given, problem)


def _check_operand(row: Operand, given: Operands, problem: Problem) -> None:
    value, shape = getattr(given, row.name), problem.shape
    dtypes = {
        Holds.INDICES: INDEX_DTYPES,
        Holds.FLOATS: (shape.dtype, torch.float32),
        Holds.FLOAT32: (torch.float32,),
        Holds.BOOLS: (torch.bool,),
    }[row.holds]
    sizes = {
        "1": [1],
        "B": [problem.batch],
        "Hq": [shape.q_heads],
        "Hkv": [shape.kv_heads],
        "rows": given.q.shape[:-1],
    }
    forms = [[n for axis in axes.split() for n in sizes.get(axis, [axis])] for axes in row.shapes]
    tensor(argument_name(shape.operator, row.name), value, dtypes, problem.device, *forms)
