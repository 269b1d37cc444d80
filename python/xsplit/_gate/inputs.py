"""Builds the inputs of gate cases. All memory that a call does not attend to holds NaN."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._eager import nvfp4
from .._eager.attention import Batch
from .._eager.latents import SparseKV, write_latents
from .._planning.rules import ceil_div
from .._planning.schedule import Queries, dense_extent
from .._problem.arguments import OPERATORS
from .._problem.problem import Operands, Problem
from .._spec.formats import LATENT_KEY_DIM, PACKED_FORMATS
from .compare import TOLERANCES, V32_TOLERANCE, Pair, Tolerance

# Gives a request's q, keys or values from a grid of (positions, heads, dims), which broadcast.
Content = Callable[[Tensor, Tensor, Tensor], Tensor | float]
_GARBAGE_PAGES = (0, -1, 2**31 - 1)
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Call:
    operator: str
    arguments: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def changed(self, **arguments: Any) -> "Call":
        return replace(self, arguments=self.arguments | arguments)

    def checked(self) -> tuple[Problem, Operands]:
        return OPERATORS[self.operator].checked(**self.arguments)

    def requests(self) -> list[Queries]:
        return [Queries(r.tokens, r.extent) for r in Batch(*self.checked(), torch.float32).requests]

    def reference(self) -> Pair:
        return getattr(reference, self.operator)(**self.arguments, return_lse=True)

    @property
    def tolerance(self) -> Tolerance:
        is_v32 = self.operator == "sparse_decode" and self["main"].format == "v32"
        return V32_TOLERANCE if is_v32 else TOLERANCES[self["q"].dtype]


def _generator(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def _filled(content: Content | None, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    if content is None:
        return torch.randn(shape, generator=random, device=random.device)
    axes = [torch.arange(n, device=random.device, dtype=torch.float32) for n in shape]
    values = content(axes[0][:, None, None], axes[1][:, None], axes[2])
    return torch.as_tensor(values, dtype=torch.float32, device=random.device).expand(shape)


def _owners_and_places(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these lengths laid end to end: each element's run, and its place in that run."""
    owners = torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners)) - (counts.cumsum(0) - counts)[owners]


def as_bits(tensor: Tensor) -> Tensor:
    """torch cannot index every fp8 dtype on every device."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _nans(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(shape, math.nan, device=device).to(dtype)


@dataclass(frozen=True)
class Dense:
    """A call of `decode`. A request's data depends on its seed alone, not on its batch."""

    lens: tuple[int, ...]
    q_heads: int = 8
    kv_heads: int = 2
    dim: int = 128
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    q_len: int | tuple[int, ...] | None = None  # None: q has no such axis. A tuple: ragged
    leading_tokens: int = 0  # ragged tokens that no request owns, before the first request's
    spare_tokens: int = 0  # and after the last one's
    page: int = 16
    table: str = "rows"  # "rows", "flat" or "none"
    table_keys: int = 0  # what the table addresses, if more than the longest request
    layout: str = "plain"  # "plain", "head-major", "packed" or "unaligned"
    index_dtype: torch.dtype = torch.int32
    causal: bool = True
    window: int | None = None
    starts: tuple[int, ...] | None = None
    softcap: float | None = None
    sinks: bool = False
    bias_extent: int = 0
    alibi: bool = False
    tree: bool = False
    scales: str = ""  # "numbers", "tensors" or "heads"
    extras_dtype: torch.dtype | None = None  # of sinks and biases; by default q's
    seeds: tuple[int, ...] | None = None
    q: Content | None = None
    keys: Content | None = None
    values: Content | None = None

    @property
    def operator(self) -> str:
        return "decode"

    @property
    def size(self) -> int:
        """Keys times KV heads, a measure of the work."""
        return sum(self.lens) * self.kv_heads

    @property
    def q_lens(self) -> tuple[int, ...]:
        return self.q_len if isinstance(self.q_len, tuple) else (self.q_len or 1,) * len(self.lens)

    def _caches(self, pages: int, page: int, device: torch.device) -> tuple[Tensor, Tensor]:
        dims, dtype = (self.dim, self.value_dim or self.dim), self.kv_dtype or self.dtype
        lead = (pages, page, self.kv_heads)
        if self.layout == "packed":
            both = _nans((*lead, sum(dims)), dtype, device)
            return both[..., : self.dim], both[..., self.dim :]
        if self.layout == "head-major":
            k, v = (
                _nans((pages, self.kv_heads, page, d), dtype, device).transpose(1, 2) for d in dims
            )
        else:
            skew = int(self.layout == "unaligned")
            k, v = (_nans((*lead, d + skew), dtype, device)[..., skew:] for d in dims)
        return k, v

    def _pages(self, page: int) -> tuple[Tensor, Tensor]:
        """All requests' pages, shuffled, and where each request's begin. A table omits page 0."""
        if self.table == "none":
            return torch.arange(len(self.lens)), torch.arange(len(self.lens) + 1)
        bounds = [0, *accumulate(ceil_div(n, page) for n in self.lens)]
        order = torch.randperm(bounds[-1], generator=_generator(_HOST, len(self.lens)))
        return order + 1, torch.tensor(bounds)

    def _table(self, pages: Tensor, bounds: Tensor, begins: Tensor) -> dict[str, Tensor]:
        """Pages that lie wholly before a request's first visible key are given as -1."""
        if self.table == "none":
            return {}
        owners, entries = _owners_and_places(bounds.diff())
        pages = pages.where(entries >= begins[owners] // self.page, -1)
        if self.table == "flat":
            return {"block_table": pages, "page_indptr": bounds}
        width = ceil_div(max(1, self.table_keys, *self.lens), self.page)
        table = torch.tensor(_GARBAGE_PAGES).repeat(width)[:width].repeat(len(self.lens), 1)
        table[owners, entries] = pages
        return {"block_table": table}

    def _per_query(self, rows: list[Tensor], dtype: torch.dtype) -> Tensor:
        if isinstance(self.q_len, tuple):
            unowned = (0, 0, 0, 0, self.leading_tokens, self.spare_tokens)
            return torch.nn.functional.pad(torch.cat(rows), unowned, value=math.nan).to(dtype)
        return (torch.stack(rows) if self.q_len else torch.cat(rows)).to(dtype)

    def _options(self, device: torch.device) -> dict[str, Any]:
        random, extras = _generator(device, 1), self.extras_dtype or self.dtype

        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=random, device=device)

        scales: dict[str, Any] = {
            "": (None, None),
            "numbers": (0.75, 1.5),
            "tensors": (uniform() + 0.5, uniform(1) + 0.5),
            "heads": (uniform(self.kv_heads) + 0.5, uniform(self.kv_heads) + 0.5),
        }
        options = {
            "causal": None if self.causal else False,
            "window": self.window,
            "softcap": self.softcap,
            "seq_starts": self.starts and self._indices(self.starts, device),
            "sinks": (8 * uniform(self.q_heads) - 2).to(extras) if self.sinks else None,
            "alibi_slopes": (uniform(self.q_heads) / 32).to(extras) if self.alibi else None,
            **dict(zip(("k_scale", "v_scale"), scales[self.scales], strict=True)),
        }
        if isinstance(self.q_len, tuple):
            options["cu_seqlens_q"] = self._indices(
                tuple(accumulate(self.q_len, initial=self.leading_tokens)), device
            )
            options["max_q_len"] = max(1, *self.q_len)
        return {name: value for name, value in options.items() if value is not None}

    def _indices(self, values: tuple[int, ...], device: torch.device) -> Tensor:
        return torch.tensor(values, dtype=self.index_dtype, device=device)

    def _seed(self, request: int) -> int:
        return self.seeds[request] if self.seeds else 100 + request

    def _trees(self) -> Tensor:
        side = max(1, *self.q_lens)
        randoms = (_generator(_HOST, self._seed(b)) for b in range(len(self.lens)))
        return torch.stack([torch.randn(side, side, generator=r) > 0.3 for r in randoms])

    def _attended(self, owners: Tensor, positions: Tensor, extents: Tensor) -> Tensor:
        """For each key, whether any query of its request sees it."""
        begins, ends = extents[owners].T
        attended = (positions >= begins) & (positions < ends)
        if not self.tree:
            return attended
        trees, q_lens = self._trees(), torch.tensor(self.q_lens)
        seen = (trees & (torch.arange(trees.size(1)) < q_lens[:, None])[..., None]).any(1)
        columns = positions - (torch.tensor(self.lens) - q_lens)[owners]
        return attended & ((columns < 0) | seen[owners, columns.clamp(min=0)])

    def _contents(self, device: torch.device) -> list[list[Tensor]]:
        """Each request's q, then each one's relative bias, keys and values."""
        requests = []
        for b, (length, q_len) in enumerate(zip(self.lens, self.q_lens, strict=True)):
            random = _generator(device, self._seed(b))
            parts = (
                (self.q, (q_len, self.q_heads, self.dim)),
                (None, (q_len, self.q_heads, self.bias_extent)),
                (self.keys, (length, self.kv_heads, self.dim)),
                (self.values, (length, self.kv_heads, self.value_dim or self.dim)),
            )
            requests.append([_filled(content, shape, random) for content, shape in parts])
        return [list(part) for part in zip(*requests, strict=True)]

    def build(self, device: torch.device) -> Call:
        """Indices are worked out on the host for the whole batch, so that nothing synchronises."""
        page = max(1, self.table_keys, *self.lens) if self.table == "none" else self.page
        pages, bounds = self._pages(page)
        requests = zip(self.lens, self.q_lens, self.starts or [0] * len(self.lens), strict=True)
        extents = torch.tensor([dense_extent(*request, self.window)[:2] for request in requests])
        owners, positions = _owners_and_places(torch.tensor(self.lens))
        attended = self._attended(owners, positions, extents).nonzero()[:, 0]
        owners, positions = owners[attended], positions[attended]
        where = pages[bounds[owners] + positions // page].to(device), (positions % page).to(device)
        queries, biases, *rows = self._contents(device)
        caches = self._caches(len(pages) + (self.table != "none"), page, device)
        for cache, own in zip(caches, rows, strict=True):
            as_bits(cache)[where] = as_bits(torch.cat(own)[attended.to(device)].to(cache.dtype))
        tables = self._table(pages, bounds, extents[:, 0])
        arguments = {
            "q": self._per_query(queries, self.dtype),
            "k_cache": caches[0],
            "v_cache": caches[1],
            "seq_lens": self._indices(self.lens, device),
            **{name: table.to(device, self.index_dtype) for name, table in tables.items()},
            **self._options(device),
        }
        if self.bias_extent:
            arguments["rel_bias"] = self._per_query(biases, self.extras_dtype or self.dtype)
        if self.tree:
            arguments["draft_mask"] = self._trees().to(device)
        return Call("decode", arguments)


@dataclass(frozen=True)
class Mla(Dense):
    """A call of `mla_decode`. `keys` gives the cache."""

    q_heads: int = 16
    kv_heads: int = 1
    dim: int = LATENT_KEY_DIM
    value_dim: int | None = 16  # of a cache that is dropped
    page: int = 64

    @property
    def operator(self) -> str:
        return "mla_decode"

    def build(self, device: torch.device) -> Call:
        arguments = super().build(device).arguments
        del arguments["v_cache"]
        arguments["kv_cache"] = arguments.pop("k_cache")[:, :, 0]
        if self.scales:
            del arguments["v_scale"]
            arguments["kv_scale"] = arguments.pop("k_scale")
        return Call("mla_decode", arguments)


@dataclass(frozen=True)
class Nvfp4(Dense):
    """A call of `decode` on NVFP4. Layout "packed" is vLLM's page of four head-major planes."""

    kv_dtype: torch.dtype | None = torch.uint8

    def _laid_out(self, planes: tuple[Tensor, ...]) -> list[Tensor]:
        if self.layout == "plain":
            return [*planes]
        if self.layout.startswith("unaligned"):
            skewed = (1, 3) if self.layout == "unaligned-scales" else range(4)
            pad = torch.nn.functional.pad
            return [pad(t, (1, 0))[..., 1:] if i in skewed else t for i, t in enumerate(planes)]
        heads = [plane.transpose(1, 2).contiguous() for plane in planes]
        if self.layout == "packed":
            pages = torch.cat([plane.flatten(1) for plane in heads], 1)
            parts = pages.split([plane.shape[1:].numel() for plane in heads], 1)
            heads = [part.view(plane.shape) for part, plane in zip(parts, heads, strict=True)]
        return [plane.transpose(1, 2) for plane in heads]

    def build(self, device: torch.device) -> Call:
        call = Dense.build(replace(self, kv_dtype=torch.float32, layout="plain"), device)
        planes = nvfp4.quantised(call["k_cache"]) + nvfp4.quantised(call["v_cache"])
        k, k_scales, v, v_scales = self._laid_out(planes)
        assert self.kv_dtype is not None
        return call.changed(
            k_cache=k.view(self.kv_dtype),
            v_cache=v.view(self.kv_dtype),
            k_block_scales=k_scales.view(torch.float8_e4m3fn),
            v_block_scales=v_scales.view(torch.float8_e4m3fn),
        )


def latent_cache(
    format: str,
    pages: int,
    page: int,
    dim: int,
    device: torch.device,
    padded: bool = True,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """A cache whose every slot reads as NaN. Engines pad "v4" pages to a multiple of 576 bytes."""
    if format == "plain":
        return _nans((pages, page, dim + (not padded)), dtype, device)[..., :dim]
    used = page * PACKED_FORMATS[format].token_bytes
    stride = ceil_div(used, 576) * 576 if padded else used + (format != "v4")
    room = torch.full((pages, stride), 0xFF, dtype=torch.uint8, device=device)
    return room[:, :used].unflatten(1, (page, -1))


@dataclass(frozen=True)
class Sparse:
    """A call of `sparse_decode`. A row's data depends on its seed alone."""

    main: tuple[int, ...]  # each row's entries
    extra: tuple[int, ...] | None = None
    heads: int = 16
    format: str = "v4"
    plain_dim: int = 512
    plain_dtype: torch.dtype = torch.bfloat16
    extra_format: str | None = None
    kv_scale: float | None = None
    scale_on_device: bool = False
    lists: str = "lengths"  # "lengths", "flat", or "padded" with -1
    spare_width: int = 0
    pages: tuple[int, int] = (64, 2)
    fp8: tuple[str, str] = ("e4m3fn", "e4m3fn")
    aligned: bool = True
    skipped: float = 0.0  # the share of entries that are invalid
    sinks: bool = False
    index_dtype: torch.dtype = torch.int32
    seeds: tuple[int, ...] | None = None

    @property
    def operator(self) -> str:
        return "sparse_decode"

    @property
    def size(self) -> int:
        return sum(self.main) + sum(self.extra or ())

    @property
    def dim(self) -> int:
        return self.plain_dim if self.format == "plain" else PACKED_FORMATS[self.format].head_dim

    def _random(self, row: int, stream: int, device: torch.device) -> torch.Generator:
        return _generator(device, 3 * (self.seeds[row] if self.seeds else 100 + row) + stream)

    def _part(self, part: int, counts: tuple[int, ...], device: torch.device) -> SparseKV:
        page, fp8 = self.pages[part], self.fp8[part]
        format = (part and self.extra_format) or self.format
        pages = ceil_div(sum(counts) + 1, page)
        cache = latent_cache(format, pages, page, self.dim, device, self.aligned, self.plain_dtype)
        slots = torch.randperm(sum(counts), generator=_generator(_HOST, part)) + 1
        values, rows = [], []
        # The last would wrap to a valid slot if it were cut to 32 bits.
        invalid = [
            -1,
            pages * page,
            -(2**31),
            2**32 + 1 if self.index_dtype == torch.int64 else 2**31 - 1,
        ]
        for row, own in enumerate(slots.split(list(counts))):
            values.append(_filled(None, (len(own), self.dim), self._random(row, part, device)))
            if self.skipped:
                skip = torch.rand(len(own), generator=self._random(row, part, _HOST)) < self.skipped
                own = own.where(~skip, torch.tensor(invalid)[own % len(invalid)])
            rows.append(own)
        write_latents(cache, torch.cat(values), slots.to(device), format=format, fp8=fp8)
        bounds = {}
        if self.lists == "flat":
            indices, bounds["indptr"] = torch.cat(rows), [0, *accumulate(counts)]
        else:
            # Past its length a list names slot 0, which is valid and holds NaN.
            width, filler = max(counts) + self.spare_width, -(self.lists == "padded")
            pad = torch.nn.functional.pad
            indices = torch.stack([pad(own, (0, width - len(own)), value=filler) for own in rows])
            if self.lists == "lengths":
                bounds["lengths"] = list(counts)
        tensors = {
            k: torch.tensor(v, dtype=self.index_dtype, device=device) for k, v in bounds.items()
        }
        return SparseKV(
            cache, indices.to(device, self.index_dtype), format=format, fp8=fp8, **tensors
        )

    def build(self, device: torch.device) -> Call:
        shape = (1, self.heads, self.dim)
        queries = [_filled(None, shape, self._random(r, 2, device)) for r in range(len(self.main))]
        arguments = {"q": torch.cat(queries).bfloat16(), "main": self._part(0, self.main, device)}
        if self.extra is not None:
            arguments["extra"] = self._part(1, self.extra, device)
        if self.sinks:
            arguments["sinks"] = (
                3 + _filled(None, shape, _generator(device, 1))[0, :, 0].contiguous()
            )
        if self.kv_scale is not None:
            on_device = torch.tensor([self.kv_scale], device=device)
            arguments["kv_scale"] = on_device if self.scale_on_device else self.kv_scale
        return Call("sparse_decode", arguments)


Spec = Dense | Sparse
