"""The Triton kernels that are compiled ahead of time."""

from collections.abc import Iterator

from .targets import Target
from .variant import Variant


def variants(target: Target) -> Iterator[Variant]:
    yield from ()
