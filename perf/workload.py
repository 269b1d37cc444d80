"""Random inputs for a case: one cache for each layer, so that every call finds L2 cold."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import xsplit
from xsplit._gate import Call, assert_close
from xsplit._gate.compare import Pair
from xsplit._gate.inputs import latent_cache
from xsplit._runtime.timing import cold_layers

from . import gpu
from .case import Case

# Runs one layer and returns its output.
Contender = Callable[[int], Any]
GQA_PAGE, LATENT_PAGE = 16, 64
ENGINE_TABLE_KEYS = 2**17  # an engine sizes its table for the model's longest context
_FEWEST_SLOTS = 2**18  # so that a short list is still scattered
_WRITE_SLOTS = 2**17


class Workload:
    def __init__(self, case: Case, table_keys: int = 0, page: int | None = None) -> None:
        """`table_keys` widens the block table."""
        self.case, self.device = case, gpu.current()
        self.layers = cold_layers(case.cache_bytes)
        self.page = page or (GQA_PAGE if case.shape.operator == "decode" else LATENT_PAGE)
        torch.manual_seed(0)
        shape = case.shape
        self.q = self._normal(sum(case.q_lens), shape.q_heads, shape.head_dim)
        self.query_bounds = self.indices([0, *accumulate(case.q_lens)])
        if case.from_engine:
            table_keys = table_keys or ENGINE_TABLE_KEYS
        else:
            self.q = self.q.unflatten(0, (len(case.lens), -1))
        sparse = isinstance(shape, xsplit.SparseShape)
        self.calls = self._sparse_calls() if sparse else self._dense_calls(table_keys)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def indices(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def _page_ids(self, counts: list[int]) -> Tensor:
        """Of all requests, one after another. A tree's requests lie in its order."""
        if not self.case.shared:
            return torch.randperm(sum(counts), device=self.device)
        sizes = [(nodes, keys // self.page) for nodes, keys in self.case.shared]
        sizes.append((len(counts), counts[0] - sum(pages for _, pages in sizes)))
        totals = [nodes * pages for nodes, pages in sizes]
        ids = torch.randperm(sum(totals), device=self.device).split(totals)
        self.levels = [self.indices(own.view(size)) for own, size in zip(ids, sizes, strict=True)]
        rows = [level.repeat_interleave(len(counts) // len(level), 0) for level in self.levels]
        return torch.cat(rows, 1).flatten()

    def _table(self, table_keys: int) -> Tensor:
        counts = [-(-n // self.page) for n in self.case.lens]
        self.page_ids = self.indices(self._page_ids(counts))
        self.page_indptr = self.indices([0, *accumulate(counts)])
        # Some rivals need a table whose width is a multiple of 8.
        width = -(-max(*counts, table_keys // self.page) // 8) * 8
        table = self.page_ids.new_zeros(len(counts), width)
        live = torch.arange(width, device=self.device) < self.indices(counts)[:, None]
        table[live] = self.page_ids
        return table

    def _dense_calls(self, table_keys: int) -> list[Call]:
        shape, lens = self.case.shape, self.indices(self.case.lens)
        shared: dict[str, Any] = {"q": self.q, "seq_lens": lens}
        shared["block_table"] = self._table(table_keys)
        if self.case.from_engine:
            shared |= {"cu_seqlens_q": self.query_bounds, "max_q_len": self.case.max_q_len}
        lead = (self.layers, int(self.page_ids.max()) + 1, self.page)
        if not isinstance(shape, xsplit.GqaShape):
            caches = self._normal(*lead, shape.head_dim).to(shape.kv_dtype or shape.dtype)
            return [Call("mla_decode", shared | {"kv_cache": cache}) for cache in caches]
        tensors = {}
        for name, width in (("k", shape.head_dim), ("v", shape.value_dim)):
            if shape.cache == "nvfp4":
                planes = self._nvfp4(*lead[:2], shape.kv_heads, self.page, width=width)
                tensors[f"{name}_cache"], tensors[f"{name}_block_scales"] = planes
            else:
                values = self._normal(*lead, shape.kv_heads, width)
                tensors[f"{name}_cache"] = values.to(shape.kv_dtype)
        layers = ({name: t[layer] for name, t in tensors.items()} for layer in range(self.layers))
        return [Call("decode", shared | layer) for layer in layers]

    def _nvfp4(self, *rows: int, width: int) -> tuple[Tensor, Tensor]:
        """Random codes and block scales, on head-major pages."""
        codes = torch.randint(256, (*rows, width // 2), dtype=torch.uint8, device=self.device)
        scales = torch.rand(*rows, width // 16, device=self.device) * 0.4 + 0.1
        return codes.transpose(2, 3), scales.to(torch.float8_e4m3fn).transpose(2, 3)

    def _sparse_part(self, width: int) -> list[xsplit.SparseKV]:
        shape, rows = self.case.shape, len(self.case.lens)
        assert isinstance(shape, xsplit.SparseShape)
        used = self.layers * rows * width
        pages = -(-max(used, _FEWEST_SLOTS) // self.page)
        cache = latent_cache(shape.format, pages, self.page, shape.head_dim, self.device)
        if shape.format != "v4":
            cache = cache.contiguous()  # engines pad the pages of no other format
        slots = self.indices(torch.randperm(pages * self.page, device=self.device))
        # Every slot, since rivals may read some that no list names.
        for part in slots.split(_WRITE_SLOTS):
            values = self._normal(len(part), shape.head_dim)
            xsplit.write_latents(cache, values, part, format=shape.format)
        lists = slots[:used].view(self.layers, rows, width)
        return [xsplit.SparseKV(cache, indices, format=shape.format) for indices in lists]

    def _sparse_calls(self) -> list[Call]:
        case, shared = self.case, {"q": self.q[:, 0]}
        if case.shape.cache == "v4":
            shared["sinks"] = self._normal(case.shape.q_heads).float()
        mains = self._sparse_part(case.lens[0])
        calls = [Call("sparse_decode", shared | {"main": main}) for main in mains]
        if not case.extra:
            return calls
        extras = self._sparse_part(case.extra)
        return [call.changed(extra=extra) for call, extra in zip(calls, extras, strict=True)]

    @cached_property
    def paged(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's K and V."""
        return [(call["k_cache"], call["v_cache"]) for call in self.calls]

    @cached_property
    def unpaged(self) -> list[list[Tensor]]:
        """A copy of each layer's K and V as `[all tokens, Hkv, D]`, which is easier to read."""
        table, lens = self.calls[0]["block_table"].long(), self.calls[0]["seq_lens"]
        offsets = torch.arange(self.page, device=self.device)
        slots = (table[:, :, None] * self.page + offsets).flatten(1)
        live = slots[torch.arange(slots.size(1), device=self.device) < lens[:, None]]
        # As words, since torch cannot index every fp8 dtype.
        return [
            [cache.view(torch.int64).flatten(0, 1)[live].view(cache.dtype) for cache in pair]
            for pair in self.paged
        ]

    @cached_property
    def expected(self) -> Pair:
        """The reference's result for layer 0."""
        return self.calls[0].reference()

    def error(self, contender: Contender) -> float:
        """The relative L2 of a contender's output."""
        want = self.expected[0].flatten()
        return float((contender(0).flatten() - want).norm() / want.norm())

    def xsplit(self, **options: Any) -> Contender:
        operator = getattr(xsplit, self.calls[0].operator)
        if self.case.shared and (options.get("plan") is None or options["plan"].policy == "tuned"):
            options = {"prefixes": self.find_prefixes()} | options
        return lambda layer: operator(**self.calls[layer].arguments, **options)

    def find_prefixes(self, out: Any = None) -> Any:
        shape, call = self.case.shape, self.calls[0]
        assert not isinstance(shape, xsplit.SparseShape)
        tables = call["seq_lens"], call["block_table"]
        return xsplit.find_prefixes(shape, *tables, page_size=self.page, out=out)

    def gated(self, plan_record: str) -> Contender:
        """xsplit on a stored plan, once it has passed the gate's bounds on this workload."""
        plan = xsplit.Plan.from_json(plan_record, exact=True)
        got = self.xsplit(plan=plan, return_lse=True)(0)
        assert_close(got, self.expected, self.calls[0].tolerance)
        return self.xsplit(plan=plan)
