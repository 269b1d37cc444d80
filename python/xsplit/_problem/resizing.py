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
    table, indptr = given.block_table, given.page_indptr
    if table is None or not _UNFOLLOWED.isdisjoint(problem.features):
        return None
    made, sizes, batch = problem.copy(), table.shape, given.q.shape[0]
    if problem.ragged:
        tokens, batch = batch, given.cu_seqlens_q.numel() - 1
        made.max_q_len = min(int(settings[_MAX_Q_LEN]), tokens)
    else:
        tokens = batch * problem.max_q_len
    if not (
        (sizes[0] == batch if indptr is None else 0 <= indptr.numel() - batch <= 1)
        and 0 < batch == given.seq_lens.numel() <= MAX_ROWS
        and 0 < tokens <= MAX_ROWS
        and sizes[-1] < 2**31
    ):
        return None
    made.batch, made.tokens = batch, tokens
    made.max_keys = min(sizes[-1] * given.k.shape[1], MAX_KEYS)
    if given.prefixes is not None:
        check_prefixes(made, given, dict(zip(_NAMES[made.shape.operator], settings, strict=True)))
    return made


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
    made = problem.copy()
    made.batch, made.tokens, made.max_keys, made.max_extra_keys = rows, rows, main, extra
    return made
