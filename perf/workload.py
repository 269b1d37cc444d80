"""Random inputs for a case: one cache for each layer, so that every call finds L2 cold."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import xsplit
from xsplit._gate import Call
from xsplit._gate.compare import Pair
from xsplit._gate.inputs import latent_cache
from xsplit._timing import cold_layers

from .suite import GQA_PAGE, LATENT_PAGE, Case

# Runs one layer and returns its output.
Contender = Callable[[int], Tensor]
_FEWEST_SLOTS = 2**18  # so that a short list is still scattered
_WRITE_SLOTS = 2**17


class Workload:
    def __init__(self, case: Case, table_keys: int = 0, page: int | None = None) -> None:
        """`table_keys` widens the block table."""
        self.case, self.device = case, torch.device("cuda", torch.cuda.current_device())
        self.layers = cold_layers(case.cache_bytes)
        self.page = page or (GQA_PAGE if case.group == "gqa" else LATENT_PAGE)
        torch.manual_seed(0)
        shape, batch = case.shape, len(case.lens)
        self.q = self._normal(batch, case.q_len, shape.q_heads, shape.head_dim)
        sparse = isinstance(shape, xsplit.SparseShape)
        self.calls = self._sparse_calls() if sparse else self._dense_calls(table_keys)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def indices(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def _dense_calls(self, table_keys: int) -> list[Call]:
        shape, lens = self.case.shape, self.case.lens
        counts = [-(-n // self.page) for n in lens]
        self.page_ids = self.indices(torch.randperm(sum(counts)))
        self.page_indptr = self.indices([0, *accumulate(counts)])
        # Some rivals need a table whose width is a multiple of 8.
        width = -(-max(*counts, table_keys // self.page) // 8) * 8
        table = torch.zeros(len(lens), width, dtype=torch.int32, device=self.device)
        table[torch.arange(width, device=self.device) < self.indices(counts)[:, None]] = (
            self.page_ids
        )
        shared = {"q": self.q, "seq_lens": self.indices(lens), "block_table": table}
        lead = (self.layers, sum(counts), self.page)
        if not isinstance(shape, xsplit.GqaShape):
            caches = self._normal(*lead, shape.head_dim)
            return [Call("mla_decode", shared | {"kv_cache": cache}) for cache in caches]
        ks, vs = (
            self._normal(*lead, shape.kv_heads, shape.head_dim).to(shape.kv_dtype) for _ in "kv"
        )
        return [
            Call("decode", shared | {"k_cache": k, "v_cache": v})
            for k, v in zip(ks, vs, strict=True)
        ]

    def _sparse_part(self, width: int) -> list[xsplit.SparseKV]:
        shape, rows = self.case.shape, len(self.case.lens)
        assert isinstance(shape, xsplit.SparseShape)
        used = self.layers * rows * width
        pages = -(-max(used, _FEWEST_SLOTS) // self.page)
        cache = latent_cache(shape.format, pages, self.page, shape.head_dim, self.device)
        slots = self.indices(torch.randperm(pages * self.page, device=self.device))
        # Every slot, since rivals may read some that no list names.
        for part in slots.split(_WRITE_SLOTS):
            xsplit.write_latents(
                cache, self._normal(len(part), shape.head_dim), part, format=shape.format
            )
        lists = slots[:used].view(self.layers, rows, width)
        return [xsplit.SparseKV(cache, indices, format=shape.format) for indices in lists]

    def _sparse_calls(self) -> list[Call]:
        case, shared = self.case, {"q": self.q[:, 0]}
        if case.shape.cache == "v4":
            shared["sinks"] = self._normal(case.shape.q_heads).float()
        calls = [
            Call("sparse_decode", shared | {"main": main})
            for main in self._sparse_part(case.lens[0])
        ]
        if not case.extra:
            return calls
        extras = self._sparse_part(case.extra)
        return [call.changed(extra=extra) for call, extra in zip(calls, extras, strict=True)]

    @cached_property
    def expected(self) -> Pair:
        """The reference's result for layer 0."""
        return self.calls[0].reference()

    def xsplit(self, **options: Any) -> Callable[[int], Any]:
        operator = getattr(xsplit, self.calls[0].operator)
        return lambda layer: operator(**self.calls[layer].arguments, **options)
