"""Checks on device values. They synchronise, so they run only on CPU or under XSPLIT_CHECK."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._errors import ArgumentError
from ..prefixes import stale_requests
from ..problem import Operands, Problem


def _refuse_first(bad: Tensor, describe: Callable[[int], str]) -> None:
    if bad.any():
        row = int(bad.nonzero()[0, 0])
        raise ArgumentError(f"row {row}: {describe(row)}")


def _check_range(name: str, values: Tensor, most: int, why: str) -> None:
    _refuse_first(
        (values < 0) | (values > most),
        lambda row: f"{name} is {int(values[row])}; it must be from 0 to {most}, {why}",
    )


def _check_bounds(name: str, bounds: Tensor, total: int, most: int, why: str) -> None:
    _check_range(f"the start in {name}", bounds[:-1], total, "the size of what it indexes")
    _check_range(f"the end in {name}", bounds[1:], total, "the size of what it indexes")
    _check_range(f"the length by {name}", bounds.diff(), most, why)


def _check_pages(problem: Problem, given: Operands, lengths: Tensor, table: Tensor) -> None:
    pages, page_size = given.k.shape[:2]
    q_lens = problem.max_q_len if given.cu_seqlens_q is None else given.cu_seqlens_q.diff()
    begin = (lengths - q_lens + 1 - (problem.window or 2**31)).clamp(min=0)
    if given.seq_starts is not None:
        begin = torch.maximum(begin, given.seq_starts)
    live = (begin < lengths) & (q_lens > 0)
    first, end = begin // page_size * live, (lengths + page_size - 1) // page_size * live
    if given.page_indptr is None:
        origin = torch.arange(problem.batch, device=table.device) * table.size(1)
    else:
        origin = given.page_indptr[: problem.batch].long()
        room = len(table) - origin
        if len(given.page_indptr) > problem.batch:
            room = torch.minimum(room, given.page_indptr.diff())
        _refuse_first(
            live & ((origin < 0) | (end > room)),
            lambda row: (
                f"seq_lens is {int(lengths[row])}, which needs {int(end[row])} pages, but "
                f"page_indptr gives it {int(room[row])} from entry {int(origin[row])}"
            ),
        )
    ids = table.flatten()
    outside = (ids < 0) | (ids >= pages)
    before = torch.nn.functional.pad(outside.cumsum(0), (1, 0))
    first, end = (origin + first) * live, (origin + end) * live

    def describe(row: int) -> str:
        own = slice(int(first[row]), int(end[row]))
        return f"block_table names page {int(ids[own][outside[own]][0])}, of a cache with {pages}"

    _refuse_first(before[end] > before[first], describe)


def check_values(problem: Problem, given: Operands) -> None:
    for name, indices, lengths, indptr, most in (
        ("main", given.main_indices, given.main_lengths, given.main_indptr, problem.max_keys),
        ("extra", given.extra_indices, given.extra_lengths, given.extra_indptr,
         problem.max_extra_keys),
    ):  # fmt: skip
        if lengths is not None:
            _check_range(f"{name}.lengths", lengths, most, "the width of its indices")
        if indices is not None and indptr is not None:
            _check_bounds(f"{name}.indptr", indptr, len(indices), most, "the limit for a row")
    if given.seq_lens is None:
        return
    if given.cu_seqlens_q is not None:
        most = problem.max_q_len
        _check_bounds("cu_seqlens_q", given.cu_seqlens_q, problem.tokens, most, "see max_q_len")
    holder = "the cache" if given.block_table is None else "block_table"
    _check_range("seq_lens", given.seq_lens, problem.max_keys, f"which is what {holder} holds")
    if given.block_table is not None:
        _check_pages(problem, given, given.seq_lens.long(), given.block_table)
    if given.prefixes is not None and problem.tokens:
        why = "prefixes is stale: its length, queries or pages have changed since find_prefixes"
        _refuse_first(stale_requests(problem, given), lambda row: why)
