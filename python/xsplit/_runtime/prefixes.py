"""Runs `find_prefixes`: three launches, or else its torch form."""

from torch import Tensor

from .._eager import prefixes as eager
from .._planning import small as launches
from .._problem.prefixes import Search, check_search
from .small import Run, bind, prepare


def _prepare(search: Search, backend: str | None) -> list[Run]:
    check_search(search)
    names = [name for name, value in search._asdict().items() if isinstance(value, Tensor)]
    runs = (
        bind(each, names, search.words.device, backend) for each in launches.find_prefixes(search)
    )
    return [run for run in runs if run]


def find_prefixes(search: Search, backend: str | None = None) -> None:
    runs, addresses = prepare(_prepare, search, backend)
    for run in runs:
        run(addresses)
    if not runs:
        eager.find_prefixes(search)
