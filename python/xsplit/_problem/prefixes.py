"""The result of `find_prefixes`, the checks of that call, and those of a call that uses it."""

from dataclasses import dataclass, field
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError, ArgumentTypeError
from .._spec import prefixes as spec
from .checks.scalars import MAX_KEYS, MAX_ROWS, integer
from .checks.tensors import INDEX_DTYPES, check_table, optional, tensor
from .problem import Operands, Problem
from .shapes import GqaShape, MlaShape, Shape


@dataclass(frozen=True, eq=False)
class Prefixes:
    """Which requests of a step share which keys. Only `find_prefixes` makes one."""

    _words: Tensor = field(repr=False)
    _layer: str
    _page_size: int
    _q_len: int


# Arguments of `decode` and `mla_decode`, besides `prefixes` itself, which stands for the words.
PREFIX_FIELDS = ("prefixes_layer", "prefixes_page_size", "prefixes_q_len")
NO_PREFIXES = (None,) * (1 + len(PREFIX_FIELDS))


def prefix_fields(prefixes: Any, name: str = "prefixes") -> tuple[Any, ...]:
    """The words, and the values of `PREFIX_FIELDS`."""
    if not isinstance(prefixes, Prefixes):
        raise ArgumentTypeError(
            f"{name} must come from xsplit.find_prefixes, got {type(prefixes).__name__}"
        )
    return prefixes._words, prefixes._layer, prefixes._page_size, prefixes._q_len


def describe_layer(shape: GqaShape | MlaShape, ragged: bool) -> str:
    # `index` makes torch.compile take these for constants.
    heads = f"{index(shape.q_heads)}/{index(shape.kv_heads)} heads"
    widths = f"{index(shape.head_dim)}/{index(shape.value_dim)}"
    return (
        f"{shape.operator} with {heads} of widths {widths}, {shape.dtype} queries and a "
        f"{shape.kv_dtype or shape.dtype} cache, {'with' if ragged else 'without'} cu_seqlens_q"
    )


def least_saved_keys(shape: Shape, device: torch.device) -> int:
    """A CPU has no launches to repay."""
    if device.type == "cpu":
        return 0
    return spec.LEAST_SAVED_BYTES // (shape.kv_heads * shape.key_bytes)


class Search(NamedTuple):
    """One call of `find_prefixes`."""

    words: Tensor
    seq_lens: Tensor
    block_table: Tensor
    page_indptr: Tensor | None
    cu_seqlens_q: Tensor | None
    page_size: int
    max_q_len: int
    least_saved_keys: int

    @property
    def max_keys(self) -> int:
        return min(self.block_table.size(-1) * self.page_size, MAX_KEYS)


def result_for(
    shape: Any, seq_lens: Any, ragged: bool, sizes: tuple[Any, Any], out: Any
) -> Prefixes:
    """`out` if it suits, or a new result to fill. `sizes` are `page_size` and `max_q_len`."""
    if not isinstance(shape, GqaShape | MlaShape):
        raise ArgumentTypeError(f"shape must be a GqaShape or an MlaShape, got {shape!r}")
    (batch,) = tensor("seq_lens", seq_lens, INDEX_DTYPES, None, ["B"]).shape
    if batch > MAX_ROWS:
        raise ArgumentError(f"seq_lens has {batch} requests; the limit is {MAX_ROWS}")
    found_for = (
        describe_layer(shape, ragged),
        integer("page_size", sizes[0], 1, 2**31 - 1),
        integer("max_q_len", sizes[1], 1, MAX_ROWS),
    )
    size = spec.buffer_words(batch, found_for[-1])
    if out is None:
        return Prefixes(torch.empty(size, dtype=torch.int32, device=seq_lens.device), *found_for)
    words, *earlier = prefix_fields(out, "out")
    if (*earlier,) != found_for or len(words) != size or words.device != seq_lens.device:
        raise ArgumentError(
            f"out is for {_spell(words, *earlier)} on {words.device}, and this call has "
            f"{batch} requests, {_spell_sizes(*found_for)} on {seq_lens.device}; leave it out"
        )
    return out


def check_search(search: Search) -> None:
    device = search.words.device
    (batch,) = tensor("seq_lens", search.seq_lens, INDEX_DTYPES, device, ["B"]).shape
    optional("cu_seqlens_q", search.cu_seqlens_q, INDEX_DTYPES, device, [batch + 1])
    check_table(search.block_table, search.page_indptr, batch, device)


def _spell_sizes(layer: str, page_size: int, q_len: int) -> str:
    return f"max_q_len {q_len} and pages of {page_size}, for {layer}"


def _spell(words: Tensor, layer: str, page_size: int, q_len: int) -> str:
    empty, one = spec.buffer_words(0, q_len), spec.buffer_words(1, q_len)
    return (
        f"{(len(words) - empty) // (one - empty)} requests, {_spell_sizes(layer, page_size, q_len)}"
    )


def check_prefixes(problem: Problem, given: Operands, settings: dict[str, Any]) -> None:
    """Takes `PREFIX_FIELDS` out of the settings."""
    layer, page_size, q_len = map(settings.pop, PREFIX_FIELDS)
    if given.prefixes is None:
        return
    if given.block_table is None:
        raise ArgumentError("prefixes needs the block_table that it was found in")
    assert isinstance(problem.shape, GqaShape | MlaShape)
    words = tensor("prefixes", given.prefixes, [torch.int32], problem.device, ["words"])
    own = describe_layer(problem.shape, problem.ragged), given.k.size(1), problem.max_q_len
    fits = problem.max_q_len <= q_len if problem.ragged else problem.max_q_len in (0, q_len)
    if (
        not fits
        or own[:2] != (layer, page_size)
        or len(words) != spec.buffer_words(problem.batch, q_len)
    ):
        raise ArgumentError(
            f"prefixes was found for {_spell(words, layer, page_size, q_len)}, but this call has "
            f"{problem.batch} requests, {_spell_sizes(*own)}; call find_prefixes for this batch"
        )


class Tables:
    """A search's inputs as int64, clamped as the kernels clamp them."""

    def __init__(self, search: Search) -> None:
        table, batch = search.block_table, len(search.seq_lens)
        steps = torch.arange(batch + 1, device=table.device)
        self.ids = table.flatten().long()
        self.lengths = search.seq_lens.long().clamp(0, search.max_keys)
        ragged = search.cu_seqlens_q
        self.bounds = steps * search.max_q_len if ragged is None else ragged.long()
        self.origins, room = steps[:-1] * table.size(-1), table.size(-1)
        if search.page_indptr is not None:
            self.origins = search.page_indptr[:batch].long().clamp(0, len(table))
            room = len(table) - self.origins  # type: ignore[assignment]
        self.listed_keys = self.lengths.clamp(max=room * search.page_size)
        self._pages = -(-self.listed_keys // search.page_size)

    def checksums(self) -> Tensor:
        owners = torch.repeat_interleave(self._pages)
        columns = torch.arange(len(owners), device=owners.device)
        columns -= (self._pages.cumsum(0) - self._pages)[owners]
        terms = self.ids[self.origins[owners] + columns] * (2 * columns + 1)
        pages = torch.zeros_like(self._pages).index_add_(0, owners, terms)
        mixed = pages, self.lengths, self.bounds[:-1], self.bounds[1:]
        return (
            torch.stack([part * by for part, by in zip(mixed, spec.MIXERS, strict=True)])
            .sum(0)
            .int()
        )


def stale_requests(problem: Problem, given: Operands) -> Tensor:
    """For each request, whether its length, queries or pages have changed since the search."""
    tables = given.seq_lens, given.block_table, given.page_indptr, given.cu_seqlens_q
    search = Search(given.prefixes, *tables, given.k.size(1), problem.max_q_len, 0)
    entries = given.prefixes[spec.Header.WORDS : spec.first_group_word(problem.batch)]
    return entries[spec.Entry.CHECKSUM :: spec.Entry.WORDS] != Tables(search).checksums()
