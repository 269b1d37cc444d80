"""Finds shared prefixes in plain torch. kernels/triton/find_prefixes.py makes the same choices."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from .._problem.prefixes import Search, Tables
from .._spec import prefixes as spec
from .._spec.prefixes import GRAIN, Entry, Group, Header, Part


def _common_grains(tables: Tables, grains: Tensor, page_size: int) -> Tensor:
    """Of each pair of requests, on the guess that equal pages have equal pages before them."""
    origins = tables.origins[: len(grains)]

    def agree(ends: Tensor) -> Tensor:
        columns = (ends * GRAIN - 1).clamp(min=0) // page_size
        ids = tables.ids[(origins + columns).clamp(max=len(tables.ids) - 1)].int()
        return ids == tables.ids[(origins[:, None] + columns).clamp(max=len(tables.ids) - 1)].int()

    high = torch.minimum(grains, grains[:, None]).fill_diagonal_(0)
    low = torch.zeros_like(high)
    if high.any():
        high *= agree(low + 1)
    while (searching := low < high).any():
        middle = (low + high + 1) // 2
        same = agree(middle)
        low, high = (
            low.where(~(searching & same), middle),
            high.where(same | ~searching, middle - 1),
        )
    return low


def _parts(
    tables: Tables, request: int, common: Tensor, page_size: int
) -> Iterator[tuple[int, int]]:
    """The owner and the end of each level. Each takes the node of the tree that saves the most."""
    begin = 0
    for _ in range(spec.LEVELS):
        depths = common[common >= begin + spec.LEAST_PART].unique()
        saved = (common >= depths[:, None]).sum(1) * (depths - begin)
        if not len(depths) or saved.max() < spec.LEAST_SAVED:
            return
        end = int(depths[saved == saved.max()][0])
        owner = min(request, int((common >= end).nonzero()[0]))
        first, stop = begin * GRAIN // page_size, -(-end * GRAIN // page_size)
        own, other = (tables.ids[int(tables.origins[i]) :][first:stop] for i in (request, owner))
        if len(differing := (own != other).nonzero()):
            end = (first + int(differing[0])) * page_size // GRAIN
        if end <= begin:
            return
        yield owner, end * GRAIN
        begin = end


def find_prefixes(search: Search) -> None:
    tables, batch = Tables(search), len(search.seq_lens)
    q_lens = tables.bounds.diff()
    may_share = (q_lens > 0) & (q_lens <= min(search.max_q_len, spec.MOST_QUERIES))
    old_keys = torch.minimum(tables.lengths - q_lens, tables.listed_keys).clamp(min=0)
    grains = (old_keys // GRAIN * may_share)[: spec.MOST_REQUESTS]
    words, bounds = [0] * len(search.words), tables.bounds.tolist()
    members: dict[tuple[int, int, int, int], list[int]] = defaultdict(list)
    for request, common in enumerate(_common_grains(tables, grains, search.page_size)):
        entry, begin = Header.WORDS + request * Entry.WORDS, 0
        for level, (owner, end) in enumerate(_parts(tables, request, common, search.page_size)):
            part = entry + Entry.PARTS + level * Part.WORDS
            words[part + Part.OWNER], words[part + Part.END] = owner, end
            members[level, owner, begin, end].append(request)
            words[entry + Entry.PRIVATE] = begin = end

    saved = sum((len(own) - 1) * (end - begin) for (*_, begin, end), own in members.items())
    total = int((tables.lengths[: spec.MOST_REQUESTS] // GRAIN).sum())
    least = max(search.least_saved_keys // GRAIN, total // spec.LEAST_SAVED_SHARE)
    if saved // GRAIN > least and len(members) <= batch:
        words[Header.GROUPS] = len(members)
        tokens: list[int] = []
        by_level = sorted(members.items(), key=lambda group: group[0][0])
        for number, ((level, owner, begin, end), requests) in enumerate(by_level):
            own = [token for i in requests for token in range(bounds[i], bounds[i + 1])]
            first = spec.first_group_word(batch) + number * Group.WORDS
            words[first : first + Group.WORDS] = owner, begin, end, len(tokens), len(own), 1 + level
            tokens += own
        shared = [((end - begin) // GRAIN, own) for (*_, begin, end), own in members.items()]
        work = {
            Header.SHARED: sum(size for size, _ in shared),
            Header.ATTENDED: sum(size * int(q_lens[own].sum()) for size, own in shared),
            Header.PRIVATE: total - sum(size * len(own) for size, own in shared),
        }
        for word, size in work.items():
            words[word] = min(size, spec.MOST_WORK)
        first = spec.first_member_word(batch)
        words[first : first + len(tokens)] = tokens
    search.words.copy_(torch.tensor(words).int())
    search.words[Header.WORDS + Entry.CHECKSUM :: Entry.WORDS][:batch] = tables.checksums()
