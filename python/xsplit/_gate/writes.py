"""The cache writers: the bytes of their torch form on the CPU, and the values of the reference.

Every buffer is compared whole, so a byte that is written out of place fails too.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _api, reference
from .._eager import append, latents
from .._eager import writes as eager
from .._problem.writes import CACHE_DTYPES, Append, LatentWrite, Rotary, kv_write
from .._runtime import writes
from .._spec.cache_formats import E4M3_FLAVOURS, PACKED
from .._spec.formats import FP8_DTYPES, dtype_name
from ..compat import flash_attn_with_kvcache
from .compare import assert_close, require
from .subject import Case, Cases, Subject

_CPU = torch.device("cpu")
_BF16, _F16, _F32 = torch.bfloat16, torch.float16, torch.float32
_PAGES, _PAGE = 6, 5
_SLOTS = (7, -1, 29, 30, 0, -9, 2**31 - 1)
_KERNELS = ("cuda", "hip", "triton")


def _noise(seed: int, *shape: int, dtype: torch.dtype = _F32) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device=_CPU)
    return values.to(dtype)


def _require_same(name: str, got: Tensor, want: Tensor) -> None:
    """Bit for bit, but for the sign and payload of NaN, which differ between processors."""
    got = got.cpu()
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[want.itemsize]
    same = (got.view(bits) == want.view(bits)) | (got.float().isnan() & want.float().isnan())
    if not same.all():
        at = tuple((~same).nonzero()[0].tolist())
        require(False, f"{name}{list(at)} is {got.float()[at]}, not {want.float()[at]}")


def _require_rounded(name: str, got: Tensor, want: Tensor) -> None:
    """Within half a step of its dtype, besides what float32 loses on the row's largest value."""
    info = torch.finfo(got.dtype)
    # torch gives e4m3fnuz e4m3fn's three mantissa bits only in some releases.
    step = 2**-3 if got.dtype == torch.float8_e4m3fnuz else info.eps
    bound = want.abs().clamp(min=info.tiny) * step / 2 + want.abs().amax(-1, True) * 2**-21
    require(((got.double() - want).abs() <= bound).all(), f"{name} is not its reference, rounded")


def _halves(room: Tensor, dim: int, value_dim: int) -> tuple[Tensor, Tensor]:
    """Head-major caches that share pages, and begin at an odd element."""
    k_cache, v_cache = room.transpose(2, 3).unbind(1)
    return k_cache[..., 1 : 1 + dim], v_cache[..., 1 : 1 + value_dim]


@dataclass(frozen=True)
class _Kv:
    dtype: torch.dtype = _BF16
    cache: torch.dtype = _BF16
    heads: int = 2
    dim: int = 128
    value_dim: int = 128
    rotary_dim: int = 0
    interleaved: bool = False
    table: torch.dtype = _BF16
    scales: str = ""
    index: torch.dtype = torch.int64

    def build(self, device: torch.device) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The caches' memory, the fused projection, and the arguments."""
        width, q_heads = max(self.dim, self.value_dim), 2 * self.heads + 1
        room = _noise(0, _PAGES, 2, self.heads, _PAGE, width + 3, dtype=self.cache).to(device)
        fused = _noise(1, len(_SLOTS), q_heads + 2 * self.heads, width, dtype=self.dtype).to(device)
        q, k, v = fused.split([q_heads, self.heads, self.heads], 1)
        k_cache, v_cache = _halves(room, self.dim, self.value_dim)
        slots = torch.tensor(_SLOTS, dtype=self.index, device=device)
        if self.index == torch.int64:
            slots[-1] = 2**32 + 3
        arguments: dict[str, Any] = {"k_cache": k_cache, "v_cache": v_cache, "slots": slots}
        arguments |= {"k": k[..., : self.dim], "v": v[..., : self.value_dim]}
        if self.scales:
            each = (_noise(2, self.heads).exp() / 90).to(device)
            scales = (0.003, each[0]) if self.scales == "whole" else (each, each.flip(0) * 9)
            arguments["k_scale"], arguments["v_scale"] = scales
        if self.rotary_dim:
            angles = _noise(3, 40, self.rotary_dim // 2) * 3
            cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(self.table).to(device)
            positions = torch.tensor([3, 9, 39, 2**30, 0, -5, 11], dtype=self.index, device=device)
            arguments["rotary"] = Rotary(cos_sin, self.interleaved)
            arguments |= {"positions": positions, "q": q[..., : self.dim]}
        return room, fused, arguments


def _kv(spec: _Kv, subject: Subject) -> None:
    room, fused, arguments = spec.build(subject.device)
    writes.write_kv(kv_write(**arguments), subject.backend)
    want_room, want_fused, on_cpu = spec.build(_CPU)
    k, v, q = reference.write_kv(**on_cpu)
    eager.write_kv(kv_write(**on_cpu))
    _require_same("the caches", room, want_room)
    _require_same("the projection", fused, want_fused)
    tokens = [token for token, slot in enumerate(_SLOTS) if 0 <= slot < _PAGES * _PAGE]
    for name, want in (("k_cache", k), ("v_cache", v)):
        stored = torch.stack([on_cpu[name][divmod(_SLOTS[t], _PAGE)].float() for t in tokens])
        _require_rounded(name, stored.to(spec.cache), want[tokens])
    if q is not None:
        _require_rounded("q", on_cpu["q"], q)


def _every_value(dtype: torch.dtype, subject: Subject) -> None:
    """Each bfloat16 as a key and each float16 as a value: ties, subnormals, infinities and NaN."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=_CPU).view(128, 4, 128)
    sources = bits.view(_BF16), bits.view(_F16)
    caches = torch.zeros(2, 128, 1, 4, 128, dtype=dtype, device=subject.device)
    k, v = (source.to(subject.device) for source in sources)
    slots = torch.arange(128, device=subject.device)
    writes.write_kv(kv_write(caches[0], caches[1], k, v, slots), subject.backend)
    limit = torch.finfo(dtype).max if dtype in FP8_DTYPES else math.inf
    for cache, source in zip(caches, sources, strict=True):
        _require_same("the cache", cache[:, 0], source.float().clamp(-limit, limit).to(dtype))


def _kv_graph(subject: Subject) -> None:
    """Two writes in a row, of which the second reads the queries that the first rotates."""
    spec = _Kv(rotary_dim=128)
    (room, fused, arguments), (want_room, want_fused, on_cpu) = map(
        spec.build, (subject.device, _CPU)
    )
    slots, graph = arguments["slots"].clone(), torch.cuda.CUDAGraph()
    arguments["slots"].fill_(-1)
    with torch.cuda.graph(graph):
        writes.write_kv(kv_write(**arguments), subject.backend)
        _api.write_kv(**arguments)
    arguments["slots"].copy_(slots)
    graph.replay()
    for _ in range(2):
        eager.write_kv(kv_write(**on_cpu))
    _require_same("the caches", room, want_room)
    _require_same("the projection", fused, want_fused)


def _append(dtype: torch.dtype, paged: bool, ragged: bool, subject: Subject) -> None:
    """Some tokens fall past the table or on a bad page, and some ragged ones have no request."""

    def build(device: torch.device) -> tuple[Tensor, Append]:
        def indices(*values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.int64 if ragged else torch.int32, device=device)

        room = _noise(0, _PAGES, 2, 2, _PAGE, 51, dtype=dtype).to(device)
        k, v = _noise(1, 3, 2, 4, 48, dtype=dtype).to(device).chunk(2, 2)
        q = _noise(2, 3, 3, 5, 48, dtype=_BF16).to(device)
        cos, sin = (
            _noise(3, 12, 2, 20, dtype=_F32 if paged and ragged else dtype).to(device).unbind(1)
        )
        call = Append(*_halves(room, 48, 48), k, v, indices(4, 0, 9), None, None, None, cos, sin)
        if paged:
            call = call._replace(table=indices([3, 1], [_PAGES, 2], [-1, 5]), interleaved=True)
        if ragged:
            k, v, q = (t.flatten(0, 1) for t in (k, v, q))
            bounds = indices(1, 4, 4, 5), indices(0, 2, 3, 9)
            call = call._replace(k=k, v=v, k_bounds=bounds[0], q_bounds=bounds[1])
            call = call._replace(starts=indices(1, 30, 5), q_advances=paged)
        lengths = torch.zeros(3, dtype=torch.int32, device=device)
        return room, call._replace(q=q, rotated_q=torch.zeros_like(q), new_lengths=lengths)

    (room, got), (want_room, call) = build(subject.device), build(_CPU)
    launch = writes.append_launch(got, subject.backend)
    assert launch and call.q is not None and call.cos is not None and call.sin is not None
    launch()
    starts = call.lengths if call.starts is None else call.starts
    rotary = append.Rotary(call.cos, call.sin, call.interleaved, starts)
    tokens = append.Tokens.of(call.k, call.k_bounds)
    slots = append.slots_for(tokens, call.lengths, call.table, call.k_cache, False)
    k = rotary.apply(call.k, tokens, True, False)
    append.Write(call.k_cache, call.v_cache, k, call.v, slots).run()
    q = rotary.apply(call.q, append.Tokens.of(call.q, call.q_bounds), call.q_advances, False)
    lengths = torch.tensor([7, 0, 10] if ragged else [6, 2, 11], dtype=torch.int32, device=_CPU)
    assert got.rotated_q is not None and got.new_lengths is not None
    _require_same("the caches", room, want_room)
    _require_same("q", got.rotated_q, q)
    _require_same("the lengths", got.new_lengths, lengths)


def _drop_in(chunk: int, subject: Subject) -> float:
    """A graph of FlashAttention's call, whose attention reads what its append has just written."""

    def build(device: torch.device) -> tuple[Tensor, Tensor, partial[Any]]:
        caches = _noise(0, 2, 6, 16, 2, 128, dtype=_BF16).to(device)
        q, k, v = _noise(1, 2, 2, 12, 128, dtype=_BF16).to(device).split([8, 2, 2], 2)
        angles = _noise(2, 48, 64, dtype=_F32 if chunk else _BF16)
        cos, sin = (f(angles).to(device) for f in (torch.cos, torch.sin))
        lengths = torch.tensor([31, 5], dtype=torch.int32, device=device)
        table = torch.tensor([[4, 0, 2], [5, 1, 3]], dtype=torch.int32, device=device)
        options: dict[str, Any] = {"attention_chunk": chunk, "return_softmax_lse": True}
        options |= {"causal": True, "page_table": table}
        arguments: tuple[Any, ...] = (q, *caches, k, v, cos, sin, lengths)
        return caches, lengths, partial(flash_attn_with_kvcache, *arguments, **options)

    (caches, lengths, step), (want_caches, _, on_cpu) = build(subject.device), build(_CPU)
    graph = torch.cuda.CUDAGraph()
    lengths -= 3
    with torch.cuda.graph(graph):
        out, lse = step()
    lengths += 3
    graph.replay()
    on_cpu()
    _require_same("the caches", caches, want_caches)
    q, *_, cos, sin, before = on_cpu.args
    q = append.Rotary(cos, sin, True, before).apply(q, append.Tokens.of(q, None), True, False)
    table = on_cpu.keywords["page_table"]
    starts = before // chunk * chunk if chunk else None
    want = reference.decode(q, *want_caches, before + 2, table, seq_starts=starts, return_lse=True)
    return assert_close((out.cpu(), lse.mT.cpu()), want)


def _latent_values(width: int, dtype: torch.dtype) -> Tensor:
    """Rows from tiny to huge; groups of zeros, and at and just past a power of two; inf and NaN."""
    sizes = torch.tensor([1, 1, 1e-6, 3e-3, 9e3, 1, 1], device=_CPU)
    values = _noise(4, 7, width) * sizes[:, None]
    values[0, :128], values[0, 128], values[0, 256] = 0, 448, -450
    values[6, 3], values[6, 300] = math.inf, math.nan
    return values.to(dtype)


def _latents(
    format: str, fp8: str, power_of_two: bool, dtype: torch.dtype, subject: Subject
) -> None:
    packed = PACKED[format]
    values, size = _latent_values(packed.head_dim, dtype), packed.record().token_bytes
    slots = torch.tensor([4, -1, 8, 0, 5, -7, 2], device=_CPU)
    results = []
    for device, backend in ((subject.device, subject.backend), (_CPU, "torch")):
        room = torch.full((3, 3 * size + 5), 7, dtype=torch.uint8, device=device)
        cache = room[:, 1 : 1 + 3 * size].unflatten(1, (3, size))
        tensors = cache, values.to(device), slots.to(device)
        writes.write_latents(LatentWrite(*tensors, format, fp8, power_of_two, None), backend)
        cache = room.cpu()[:, 1 : 1 + 3 * size].unflatten(1, (3, size))
        read = latents.read_latents(cache, slots[slots >= 0], format, fp8, torch.float64)
        # The last token has NaN, so it is compared by value, and then its bytes are made equal.
        latents.write_latents(cache, values[:1], slots[-1:], format=format, fp8=fp8)
        results.append((torch.tensor([], dtype=torch.uint8).set_(cache.untyped_storage()), read))
    (got_bytes, got), (want_bytes, want) = results
    _require_same("the cache's bytes", got_bytes, want_bytes)
    _require_same("the values", got.float(), want.float())
    exact = values[slots >= 0][:-1].double()
    bound = exact.abs() / 15 + exact.abs().amax(-1, True).clamp(min=1e-4) * 2**-15
    require(((got[:-1] - exact).abs() <= bound).all(), "a value is off by more than its rounding")
    require(got[-1, [3, 300]].isnan().all(), "inf or NaN was stored as a number")


def _plain_latents(dtype: torch.dtype, scale: float | None, subject: Subject) -> None:
    values, slots = _latent_values(576, _BF16), torch.tensor([4, -1, 8, 0, 5, -7, 2], device=_CPU)
    want = _noise(5, 9, 1, 580, dtype=dtype)
    room = want.clone().to(subject.device)
    given: Any = scale
    if scale and dtype == torch.float8_e4m3fn:
        given = torch.tensor(scale, dtype=_F32, device=subject.device)
    tensors = room[..., 1:577], values.to(subject.device), slots.int().to(subject.device)
    writes.write_latents(LatentWrite(*tensors, "plain", "e4m3fn", False, given), subject.backend)
    exact = values.float() / torch.full([1], scale or 1.0, dtype=_F32, device=_CPU)
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            want[slot, 0, 1:577] = eager.saturated(exact[token], dtype).to(dtype)
    _require_same("the cache", room, want)


def cases() -> Cases:
    e4m3fn, e4m3fnuz, e5m2 = FP8_DTYPES
    for name, spec in {
        "copy": _Kv(),
        "rotary": _Kv(rotary_dim=128),
        "interleaved-partial": _Kv(_F16, _F16, 5, 72, 264, 20, True, _F32, index=torch.int32),
        "all-float16": _Kv(_F16, _F16, 5, 72, 40, 20, True, _F16, index=torch.int32),
        "wide-rotary": _Kv(_F32, _F32, 1, 320, 16, 300, table=_F16),
        "scaled-bfloat16": _Kv(_F32, scales="heads"),
        "e4m3fn-rotary": _Kv(cache=e4m3fn, rotary_dim=64, scales="whole"),
        "e4m3fnuz-by-head": _Kv(_F16, e4m3fnuz, 6, 64, 64, scales="heads"),
        "e5m2-by-head": _Kv(_F32, e5m2, rotary_dim=128, interleaved=True, scales="heads"),
    }.items():
        yield Case(f"write_kv/bytes/{name}", partial(_kv, spec))
    for dtype in CACHE_DTYPES:
        yield Case(f"write_kv/every-value/{dtype_name(dtype)}", partial(_every_value, dtype))
    for name, options in {
        "paged": (_BF16, True, False),
        "ragged-unpaged": (_BF16, False, True),
        "unpaged-e4m3fn": (e4m3fn, False, False),
        "ragged-paged-e4m3fnuz": (e4m3fnuz, True, True),
        "ragged-unpaged-e5m2": (e5m2, False, True),
    }.items():
        yield Case(f"write_kv/append/{name}", partial(_append, *options), backends=_KERNELS)
    yield Case("write_kv/graphs/in-a-row", _kv_graph, needs_gpu=True)
    yield Case("write_kv/graphs/flash-attn", partial(_drop_in, 0), needs_gpu=True)
    yield Case("write_kv/graphs/flash-attn-chunks", partial(_drop_in, 20), needs_gpu=True)
    for fp8, dtype in zip(E4M3_FLAVOURS, (_BF16, _F16), strict=True):
        for format in ("v4", "v32"):
            run = partial(_latents, format, fp8, False, dtype)
            yield Case(f"write_latents/bytes/{format}-{fp8}", run)
        run = partial(_latents, "v32", fp8, True, _F32)
        yield Case(f"write_latents/bytes/v32-{fp8}-power-of-two", run)
    for dtype in CACHE_DTYPES:
        run = partial(_plain_latents, dtype, 0.37 if dtype in FP8_DTYPES else None)
        yield Case(f"write_latents/bytes/plain-{dtype_name(dtype)}", run)
