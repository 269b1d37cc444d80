"""Sorts an operator's named arguments into operands and settings, and checks them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._errors import ArgumentTypeError
from .._spec import operators
from .._spec.operators import KERNEL_SETTINGS, OPERANDS, argument_name, operands_of, settings_of
from .call_checks.declared import check_operands, check_setting
from .call_checks.dense import check_decode, check_mla_decode
from .call_checks.narrow import joined_query
from .call_checks.sparse import check_sparse_decode
from .prefixes import PREFIX_FIELDS, prefix_fields
from .problem import Operands, Problem
from .resizing import resize_dense, resize_sparse
from .sparse_kv import SparseKV

Settings = tuple[Any, ...]  # in the order of `settings_of`
Places = list[int | None]


class Operator:
    """The host's side of one operator's rows in `_spec/operators.py`."""

    def __init__(
        self,
        name: str,
        own_checks: Callable[[Operands, dict[str, Any]], Problem],
        resize: Callable[[Problem, Operands, Settings], Problem | None],
    ) -> None:
        self.name, self._own_checks, self.resize = name, own_checks, resize
        self.operands, self.settings = operands_of(name), settings_of(name)
        self.defaults = {argument_name(name, row.name): None for row in self.operands}
        self.defaults |= {argument_name(name, row.name): row.default for row in self.settings}
        self._shaped = [row for row in self.operands if row.shapes]
        self._optional = [row.name for row in self.operands if not row.required]
        self._settings = {row.name: row for row in self.settings}

    def check(self, given: Operands, settings: Settings) -> Problem:
        values = dict(zip(self._settings, settings, strict=True))
        # The operator's own checks take out the settings that need more than their row says.
        problem = self._own_checks(given, values)
        features = [name for name in self._optional if getattr(given, name) is not None]
        check_operands(self._shaped, given, problem)
        rest = {name: check_setting(self._settings[name], value) for name, value in values.items()}
        problem = problem.having(**rest)
        features += [row.name for row in KERNEL_SETTINGS if getattr(problem, row.name) != row.off]
        return problem.having(features=frozenset(features))

    def checked(self, **arguments: Any) -> tuple[Problem, Operands]:
        """For callers that launch nothing. Optional arguments may be left out."""
        if self is SPARSE:
            fields = sparse_fields(arguments.pop("main", None), arguments.pop("extra", None))
            arguments |= zip(SPARSE_FIELDS, fields, strict=True)
        elif arguments.get("prefixes") is not None:
            fields = prefix_fields(arguments["prefixes"])
            arguments |= zip(("prefixes", *PREFIX_FIELDS), fields, strict=True)
        if self is MLA:
            arguments["q"] = joined_query(arguments.get("q"))
        for name in arguments:
            if name not in self.defaults:
                raise ArgumentTypeError(f"{self.name} has no input named {name!r}")
        arguments = self.defaults | arguments
        given, settings = Binding(self, list(arguments)).sort(list(arguments.values()))
        return self.check(given, settings), given


class Binding:
    """Finds an operator's rows, by name, in a sequence of arguments that has these `names`."""

    def __init__(
        self,
        operator: Operator,
        names: Sequence[str],
        name_of: Callable[[str, str], str] = argument_name,
    ) -> None:
        def place(row: Any) -> int | None:
            own = operator.name in row.operators
            return names.index(name_of(operator.name, row.name)) if own else None

        self.operator, self.names = operator, names
        self._operands = [place(row) for row in OPERANDS]
        self._settings = [place(row) for row in operator.settings]
        self._either = [i for i in self._settings if i in self._operands]

    def places(self, arguments: Sequence[Any]) -> tuple[Places, Places]:
        """Of `Operands` and `Settings`; None where absent. Only the arguments' types count."""
        tensors = [i for i in self._either if i is not None and isinstance(arguments[i], Tensor)]
        numbers = [i for i in self._either if i not in tensors]

        def present(places: Places, taken: Sequence[int | None]) -> Places:
            return [None if i is None or i in taken or arguments[i] is None else i for i in places]

        return present(self._operands, numbers), present(self._settings, tensors)

    def sort(self, arguments: Sequence[Any]) -> tuple[Operands, Settings]:
        given, settings = (
            [None if i is None else arguments[i] for i in places]
            for places in self.places(arguments)
        )
        return Operands(*given), tuple(settings)


DECODE = Operator(operators.DECODE, check_decode, resize_dense)
MLA = Operator(operators.MLA, check_mla_decode, resize_dense)
SPARSE = Operator(operators.SPARSE, check_sparse_decode, resize_sparse)
OPERATORS = {operator.name: operator for operator in (DECODE, MLA, SPARSE)}

SPARSE_FIELDS = tuple(
    f"{part}.{field}"
    for part in ("main", "extra")
    for field in ("format", "fp8", "cache", "indices", "lengths", "indptr")
)


def _fields(name: str, part: Any) -> tuple[Any, ...]:
    if not isinstance(part, SparseKV):
        raise ArgumentTypeError(f"{name} must be an xsplit.SparseKV, got {type(part).__name__}")
    if part.cache is None:
        raise ArgumentTypeError(f"{name}.cache must be a dense tensor, got None")
    return part.format, part.fp8, part.cache, part.indices, part.lengths, part.indptr


def sparse_fields(main: Any, extra: Any) -> tuple[Any, ...]:
    """The values of `SPARSE_FIELDS`. An absent extra part has main's encoding."""
    first = _fields("main", main)
    if extra is None:
        return (*first, main.format, main.fp8, None, None, None, None)
    return first + _fields("extra", extra)
