"""Runs a call: arguments, checked problem, plan, backend.

Checks and planning depend only on a call's signature, so each signature pays for them once.
One that is new only in the sizes of its batch pays for what depends on those.
"""

from functools import cache
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from .._planning.choices import environment_fingerprint
from .._planning.plan import Plan
from .._problem.arguments import Binding, Operator
from .._problem.problem import Operands, Problem
from .call_cache import SignatureCache
from .plans import forget_plans
from .prepared import Prepared, prepare_first

COMMON = ("return_lse", "policy", "num_splits", "backend")  # what every operator takes
_MOST_FORMS = 1024

_forms: dict[tuple[Any, ...], "_Form"] = {}
_signatures: SignatureCache[Prepared] = SignatureCache(attrgetter("series.batch_axes"))


def forget_signatures() -> None:
    _forms.clear()
    _signatures.clear()
    forget_plans()


class _Form:
    """Picks apart the arguments of all calls in which they have the same types."""

    def __init__(self, binding: Binding, arguments: tuple[Any, ...]) -> None:
        operands, settings = binding.places(arguments)
        out, *common = map(binding.names.index, ("out", *COMMON))
        scratch, record, none = range(len(binding.names), len(arguments))

        def present(*places: int | None) -> list[int]:
            return [i for i in places if i is not None and arguments[i] is not None]

        self.operands = itemgetter(*(none if i is None else i for i in operands))
        self._settings = itemgetter(*(none if i is None else i for i in settings))
        self._operator = binding.operator
        self._common = itemgetter(*common)
        self.values = itemgetter(record, *present(*settings, *common))
        tensors = present(*operands, out, scratch)
        # Fewer than two would not come as a tuple, and the checks refuse such a call anyway.
        self.tensors = itemgetter(*tensors) if len(tensors) > 1 else lambda _: ()

    def check(
        self,
        arguments: tuple[Any, ...],
        out: Any,
        plan: Any,
        scratch: Any,
        earlier: Prepared | None = None,
    ) -> Prepared:
        given = tuple.__new__(Operands, self.operands(arguments))
        settings = self._settings(arguments)
        problem = earlier and self._operator.resize(earlier.problem, given, settings)
        problem = problem or self._operator.check(given, settings)
        if earlier and (resized := earlier.resized(problem, given, out, scratch)):
            return resized
        return prepare_first(problem, given, out, self._common(arguments), plan, scratch)


def prepare(
    binding: Binding,
    arguments: tuple[Any, ...],
    out: Tensor | None,
    plan: Plan | None,
    scratch: Tensor | None,
) -> tuple[Prepared, Operands, list[int]]:
    """Checks a call, and gives what `Prepared.run` takes.

    Besides the operator's rows, `binding` names `out` and `COMMON`.
    """
    # A plan counts by its record, so that one entry serves it on any buffer.
    arguments += (scratch, None if plan is None else plan.to_json(), None)
    # The types also tell 1 from True and 1.0, which compare equal but are not all valid.
    types = (binding, *map(type, arguments))
    form = _forms.get(types)
    if form is None:
        if len(_forms) >= _MOST_FORMS:
            forget_signatures()
        form = _forms[types] = _Form(binding, arguments)
    plain = (form, form.values(arguments), environment_fingerprint())
    tensors = form.tensors(arguments)
    prepared, addresses = _signatures.get(plain, tensors, form.check, arguments, out, plan, scratch)
    given = tuple.__new__(Operands, form.operands(arguments))
    overlaps = prepared.series.overlaps
    if overlaps is not None and tuple(addresses) not in prepared.apart:
        overlaps.refuse(tensors, addresses, prepared.apart)
    return prepared, given, addresses


@cache
def _by_name(operator: Operator) -> tuple[Binding, dict[str, Any]]:
    defaults = operator.defaults | dict.fromkeys(("out", *COMMON)) | {"return_lse": False}
    return Binding(operator, list(defaults)), defaults


def rehearse(operator: Operator, arguments: dict[str, Any]) -> tuple[Problem, Operands]:
    """Checks and plans a call that has no plan, and launches nothing."""
    binding, defaults = _by_name(operator)
    named = defaults | arguments
    prepared, given, _ = prepare(binding, tuple(named.values()), named["out"], None, None)
    return prepared.problem, given
