"""A short cut for a call whose tensors differ only in size from those of one that was checked.

It accepts what engines send at every step. It refuses nothing: None leaves a call to the checks.
"""

from collections.abc import Sequence
from typing import Any

from .._spec.operators import DECODE, MLA, OPERANDS, settings_of
from .checks.scalars import MAX_KEYS, MAX_ROWS
from .prefixes import check_prefixes
from .problem import Operands, Problem

_FOLLOWED = {
    *("block_table", "page_indptr", "cu_seqlens_q", "prefixes"),
    *("main_lengths", "extra_indices", "extra_lengths"),
}
_UNFOLLOWED = frozenset(row.name for row in OPERANDS if row.has_batch_sizes) - _FOLLOWED
_NAMES = {operator: [row.name for row in settings_of(operator)] for operator in (DECODE, MLA)}
(_MAX_Q_LEN,) = {names.index("max_q_len") for names in _NAMES.values()}


def resize_dense(problem: Problem, given: Operands, settings: Sequence[Any]) -> Problem | None:
    if given.block_table is None or not _UNFOLLOWED.isdisjoint(problem.features):
        return None
    batch, q_len, table = given.q.shape[0], problem.max_q_len, given.block_table.shape
    tokens = batch * q_len
    if problem.ragged:
        batch, tokens = given.cu_seqlens_q.shape[0] - 1, batch
        q_len = min(int(settings[_MAX_Q_LEN]), tokens)
    spare = table[0] - batch if given.page_indptr is None else given.page_indptr.shape[0] - batch
    if not (
        0 <= spare <= (given.page_indptr is not None)
        and 0 < batch == given.seq_lens.shape[0] <= MAX_ROWS
        and 0 < tokens <= MAX_ROWS
        and table[-1] < 2**31
    ):
        return None
    keys = min(table[-1] * given.k.shape[1], MAX_KEYS)
    problem = problem.having(batch=batch, tokens=tokens, max_q_len=q_len, max_keys=keys)
    if given.prefixes is not None:
        check_prefixes(
            problem, given, dict(zip(_NAMES[problem.shape.operator], settings, strict=True))
        )
    return problem


def resize_sparse(problem: Problem, given: Operands, _: Sequence[Any]) -> Problem | None:
    if not _UNFOLLOWED.isdisjoint(problem.features):
        return None
    rows = given.q.shape[0]
    for own in (given.main_indices, given.main_lengths, given.extra_indices, given.extra_lengths):
        if own is not None and own.shape[0] != rows:
            return None
    main = given.main_indices.shape[1]
    extra = 0 if given.extra is None else given.extra_indices.shape[1]
    if not 0 < rows <= MAX_ROWS or max(main, extra) > MAX_KEYS:
        return None
    return problem.having(batch=rows, tokens=rows, max_keys=main, max_extra_keys=extra)
