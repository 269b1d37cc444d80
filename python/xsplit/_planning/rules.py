"""The rules for where splits fall. Each has a label, which parses back."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from .._errors import ArgumentError, ArgumentTypeError
from .._problem.checks.scalars import MAX_KEYS, MAX_SPLITS, integer
from .._spec.abi import MAX_STEPS

_MOST_LEVELS = 16  # of a Positional rule


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _numbers(label: str, pattern: str, example: str) -> list[int]:
    if not isinstance(label, str) or not re.fullmatch(pattern, label.strip().lower(), re.ASCII):
        raise ArgumentError(f"expected a label like {example!r}, got {label!r}")
    return [int(digits) for digits in re.findall(r"\d+", label)]


@dataclass(frozen=True)
class SplitConfig:
    """Chunks of at least `chunk_tokens`, widened so that a request has at most `max_chunks`."""

    chunk_tokens: int
    max_chunks: int

    def __post_init__(self) -> None:
        for name, most in (("chunk_tokens", MAX_KEYS), ("max_chunks", MAX_SPLITS)):
            object.__setattr__(self, name, integer(name, getattr(self, name), 1, most))

    def chunk(self, tokens: int, tile: int = 1) -> int:
        """The chunk for a request of `tokens`, on a kernel whose tile is `tile`."""
        return ceil_div(max(self.chunk_tokens, ceil_div(tokens, self.max_chunks)), tile) * tile

    @property
    def label(self) -> str:
        return f"split_kv_{self.chunk_tokens}x{self.max_chunks}"

    @classmethod
    def parse(cls, label: str) -> Self:
        return cls(*_numbers(label, r"split_kv_\d+x\d+", "split_kv_64x256"))


@dataclass(frozen=True, init=False)
class StepTable:
    """Split counts by length: `StepTable({512: 32, 6144: 64}, beyond=256)`.

    A request takes the count of the first step that its length does not exceed.
    """

    steps: tuple[tuple[int, int], ...]
    beyond: int

    def __init__(self, steps: Mapping[int, int] | Iterable[tuple[int, int]], beyond: int) -> None:
        try:
            pairs = [(a, b) for a, b in (steps.items() if isinstance(steps, Mapping) else steps)]
        except (TypeError, ValueError):
            raise ArgumentTypeError(f"steps must be (length, count) pairs, got {steps!r}") from None
        checked = tuple(
            (
                integer("a step's length", a, 1, MAX_KEYS),
                integer("a step's count", b, 1, MAX_SPLITS),
            )
            for a, b in pairs
        )
        if len(checked) >= MAX_STEPS:
            raise ArgumentError(f"steps may hold {MAX_STEPS - 1} entries, got {len(checked)}")
        if any(a[0] >= b[0] for a, b in pairwise(checked)):
            raise ArgumentError(f"the lengths in steps must increase, got {checked}")
        object.__setattr__(self, "steps", checked)
        object.__setattr__(self, "beyond", integer("beyond", beyond, 1, MAX_SPLITS))

    def count(self, tokens: int) -> int:
        return next((count for length, count in self.steps if tokens <= length), self.beyond)

    def chunk(self, tokens: int, tile: int = 1) -> int:
        """The chunk for a request of `tokens`, on a kernel whose tile is `tile`."""
        return SplitConfig(1, self.count(tokens)).chunk(tokens, tile)

    @property
    def max_chunks(self) -> int:
        return max([self.beyond, *(count for _, count in self.steps)])

    @property
    def label(self) -> str:
        steps = "".join(f"{count}to{length}_" for length, count in self.steps)
        return f"steps_{steps}{self.beyond}"

    @classmethod
    def parse(cls, label: str) -> Self:
        *steps, beyond = _numbers(label, r"steps_(\d+to\d+_)*\d+", "steps_32to512_64to6144_256")
        return cls(zip(steps[1::2], steps[::2], strict=True), beyond)


@dataclass(frozen=True)
class Balanced:
    """Equal shares of the whole batch's keys, of about `min_tokens` or more."""

    min_tokens: int

    def __post_init__(self) -> None:
        integer("min_tokens", self.min_tokens, 1, MAX_KEYS)

    @property
    def label(self) -> str:
        return f"balanced_{self.min_tokens}"

    @classmethod
    def parse(cls, label: str) -> Self:
        return cls(*_numbers(label, r"balanced_\d+", "balanced_64"))


@dataclass(frozen=True)
class Positional:
    """Chunks at fixed positions. They double after every `level_chunks`; the last has no end."""

    chunk_tokens: int
    level_chunks: int
    max_chunks: int

    def __post_init__(self) -> None:
        integer("level_chunks", self.level_chunks, 1, MAX_SPLITS)
        integer("chunk_tokens", self.chunk_tokens, 1, 2**16)
        integer("max_chunks", self.max_chunks, 1, _MOST_LEVELS * self.level_chunks)

    def first_tile(self, chunk: int, tile: int) -> int:
        level, within = divmod(chunk, self.level_chunks)
        widths = ((self.level_chunks + within) << level) - self.level_chunks
        return widths * ceil_div(self.chunk_tokens, tile)

    @property
    def label(self) -> str:
        return f"positional_{self.chunk_tokens}x{self.level_chunks}x{self.max_chunks}"

    @classmethod
    def parse(cls, label: str) -> Self:
        return cls(*_numbers(label, r"positional_\d+x\d+x\d+", "positional_128x8x64"))


ChunkRule = SplitConfig | StepTable
Schedule = Balanced | ChunkRule | Positional
UNSPLIT = SplitConfig(1, 1)


def parse_schedule(label: str) -> Schedule:
    kinds: dict[str, type[Schedule]] = {
        "balanced": Balanced,
        "positional": Positional,
        "steps": StepTable,
    }
    return kinds.get(label.strip().lower().partition("_")[0], SplitConfig).parse(label)
