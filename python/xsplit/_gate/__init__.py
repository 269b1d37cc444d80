"""The gate that every backend must pass. `xsplit check` and the tests run the same cases."""

from . import (
    batches,
    exact_dense,
    exact_sparse,
    extremes,
    forms,
    graphs,
    invariance,
    large,
    narrow,
    narrow_writes,
    prefixes,
    random_cases,
    states,
    writes,
)
from .compare import GateFailure, assert_close, assert_same_bits
from .inputs import Call, Dense, Mla, Nvfp4, Sparse
from .subject import Case, Subject

__all__ = [
    "Call",
    "Case",
    "Dense",
    "GateFailure",
    "Mla",
    "Nvfp4",
    "Sparse",
    "Subject",
    "all_cases",
    "assert_close",
    "assert_same_bits",
]


def all_cases() -> list[Case]:
    modules = (
        exact_dense,
        exact_sparse,
        extremes,
        random_cases,
        narrow,
        narrow_writes,
        batches,
        prefixes,
        forms,
        large,
        invariance,
        graphs,
        writes,
        states,
    )
    return [case for module in modules for case in module.cases()]
