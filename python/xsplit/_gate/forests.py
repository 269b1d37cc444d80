"""Batches whose requests begin with one another's pages."""

import math
import random
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch

from .._planning.rules import ceil_div
from .._problem.prefixes import Prefixes, Search, result_for
from .._runtime import prefixes as searches
from .inputs import Call, Dense, as_bits
from .subject import Subject

# So wide that the host cannot rule out that sharing pays.
TABLE_KEYS = 2**17


@dataclass(frozen=True)
class Forest:
    """Each fork is a request, an earlier one whose pages it takes, and for how many keys."""

    spec: Dense
    forks: tuple[tuple[int, int, int], ...]

    @classmethod
    def nested(cls, spec: Dense, *levels: tuple[int, int]) -> Self:
        """`levels` give the children of each node and their keys, from the roots down."""
        fans, keys = zip(*levels, strict=True)
        leaves, depths = math.prod(fans), [0, *accumulate(keys)]
        spans = [math.prod(fans[depth:]) for depth in range(len(fans))]
        forks = [
            (leaf, leaf - 1, depths[sum(leaf % span > 0 for span in spans[1:])])
            for leaf in range(1, leaves)
        ]
        return cls(replace(spec, lens=(depths[-1],) * leaves), (*forks,))

    @classmethod
    def drawn(cls, spec: Dense, seed: int, requests: int, longest: int) -> Self:
        """A fork may fall anywhere, even past the request's end, among its new tokens."""
        draw = random.Random(seed)
        lens = [draw.choice([draw.randint(0, longest), longest]) for _ in range(requests)]
        common = [draw.randint(longest // 3, longest) for _ in range(3)]
        forks = [
            (request, draw.randrange(request), draw.choice([*common, draw.randint(0, longest)]))
            for request in range(1, requests)
        ]
        lens[0] = longest
        return cls(replace(spec, lens=(*lens,)), (*forks,))

    def shuffled(self) -> Self:
        """An engine's batch is in no order."""
        order = random.Random(0).sample(range(len(self.spec.lens)), len(self.spec.lens))
        forks = ((order.index(own), order.index(other), keys) for own, other, keys in self.forks)
        return type(self)(
            replace(self.spec, lens=(*(self.spec.lens[i] for i in order),)), (*forks,)
        )

    def build(self, device: torch.device) -> Call:
        """The pages that a fork gives up hold NaN."""
        spec = replace(self.spec, table_keys=TABLE_KEYS)
        call = spec.build(device)
        table, flat = call["block_table"].cpu(), spec.table == "flat"
        origins = call["page_indptr"].tolist() if flat else range(0, table.numel(), table.size(-1))
        ids, freed = table.flatten(), torch.empty(0, dtype=table.dtype)
        for request, other, keys in self.forks:
            # The keys of a request with no queries are NaN too.
            length, held = spec.lens[request], spec.lens[other] * bool(spec.q_lens[other])
            pages = ceil_div(min(keys, length), spec.page)
            pages = pages if length <= held else min(pages, held // spec.page)
            own = ids[origins[request] :][:pages]
            freed = torch.cat([freed, own])
            own.copy_(ids[origins[other] :][:pages])
        for name in {"k_cache", "v_cache", "kv_cache"} & set(call.arguments):
            as_bits(call[name])[freed.to(device).long()] = as_bits(call[name])[0].clone()
        if flat:
            table = torch.nn.functional.pad(table, (0, TABLE_KEYS // spec.page))
        return call.changed(block_table=table.to(device))


def search(subject: Subject, call: Call, out: Prefixes | None = None) -> Prefixes:
    """`find_prefixes` on the subject's kernels, for which any saving is enough."""
    problem, given = call.checked()
    sizes = given.k.size(1), call.arguments.get("max_q_len", problem.max_q_len)
    found = result_for(problem.shape, given.seq_lens, problem.ragged, sizes, out)
    if out is None:
        found._words.fill_(-1)
    tables = given.seq_lens, given.block_table, given.page_indptr, given.cu_seqlens_q
    searches.find_prefixes(Search(found._words, *tables, *sizes, 0), subject.backend)
    return found
