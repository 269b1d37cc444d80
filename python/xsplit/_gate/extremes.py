"""Valid numbers at the ends of their range, and tables that name no page, on every kernel."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, product

import torch
from torch import Tensor

from .._spec.formats import FP8_DTYPES, HALF_DTYPES, dtype_name
from .compare import TOLERANCES, assert_close
from .exact_dense import expect
from .inputs import Call, Dense, Mla, Sparse, Spec
from .subject import Case, Cases, Outcome, Subject

BF16, FP16 = torch.bfloat16, torch.float16
# One count of rows a KV head for each height of kernel.
_DECODE_ROWS = (5, 16, 27, 60, 120)
_LATENT_ROWS = (5, 16, 27, 64)
_WIDTHS = (64, 128, 256)
_LENS = (300, 0, 9)
_UNDERFLOW_KEYS = 32768 + 1
_UNDERFLOW_SETTINGS = ({"policy": "tuned", "num_splits": 1}, {"policy": "pin"})
Formats = list[tuple[torch.dtype, torch.dtype]]  # of q and of the cache
_FP8_FORMATS: Formats = list(zip(cycle((BF16, FP16)), FP8_DTYPES, strict=False))
_EVERY_FORMAT: Formats = [(BF16, BF16), (FP16, FP16), *_FP8_FORMATS[:2]]


def _decode_kernels(formats: Formats) -> Iterator[tuple[str, Dense]]:
    """Every height at every width, and the formats in turn."""
    for (rows, dim), (dtype, cache) in zip(
        product(_DECODE_ROWS, _WIDTHS), cycle(formats), strict=False
    ):
        spec = Dense(_LENS, rows, 1, dim, dtype=dtype, kv_dtype=cache)
        yield f"{dtype_name(cache)}-d{dim}-g{rows}", spec


def _mla_kernels(*dtypes: torch.dtype) -> Iterator[tuple[str, Dense]]:
    for dtype, heads in product(dtypes, _LATENT_ROWS):
        yield f"{dtype_name(dtype)}-h{heads}", Mla(_LENS, heads, dtype=dtype)


def _sparse_kernels() -> Iterator[tuple[str, Sparse]]:
    for format, heads in product(("v4", "v32", "plain"), _LATENT_ROWS):
        yield f"{format}-h{heads}", Sparse(_LENS, None, heads, format)


def _huge_sinks(spec: Spec, subject: Subject) -> None:
    """They take all the weight, so their heads give 0, beside heads with ordinary sinks."""
    call = spec.build(subject.device)
    heads = call["q"].size(-2)
    sinks = torch.tensor([math.inf, 3e38, 1, -math.inf] * heads, device=subject.device)[:heads]
    call = call.changed(sinks=sinks)
    want = call.reference()

    def check(got: Outcome) -> None:
        # No absolute bound is as wide as one float32 step of 3e38.
        rounded = (want[1] > 1e38) & torch.isclose(got.lse.double(), want[1], rtol=1e-6)
        assert_close((got.out, want[1].float().where(rounded, got.lse)), want, call.tolerance)

    subject.briefly().under_each_setting(call, check)


def _huge_softcap(spec: Dense, subject: Subject) -> float:
    return subject.briefly().against_reference(spec.build(subject.device))


def _noise(seed: int, *grid: Tensor) -> Tensor:
    shape, device = torch.broadcast_shapes(*(axis.shape for axis in grid)), grid[0].device
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)


def _tiny_weights(spec: Dense, subject: Subject) -> float:
    """The first key is an attention sink: its value is 0, and it scores 18 above the others.

    Their weights, 1.5e-8, are below float16's least number, yet they make up the whole output.
    """
    last, scored_from = spec.dim - 1, spec.dim - 32

    def q(t: Tensor, h: Tensor, d: Tensor) -> Tensor:
        return torch.where(d == last, 12, _noise(0, t, h, d) / 2 * (d >= scored_from))

    def values(t: Tensor, h: Tensor, d: Tensor) -> Tensor:
        return (32 + 16 * _noise(1, t, h, d)) * (t > 0)  # large enough for a float16 output

    def keys(t: Tensor, h: Tensor, d: Tensor) -> Tensor:
        scored = torch.where(d == last, 12 * (t == 0), _noise(2, t, h, d) * (t > 0))
        return scored.where(d >= scored_from, values(t, h, d))  # a latent key holds its value

    call = replace(spec, q=q, keys=keys, values=values).build(subject.device).changed(scale=1 / 8)
    return replace(subject, settings=_UNDERFLOW_SETTINGS).against_reference(call)


def _peaked_v32(heads: int, subject: Subject) -> float:
    """Multipliers that are powers of two lose nothing in bfloat16, so its own bounds hold."""
    call = Sparse((600, 33), None, heads, "v32").build(subject.device)
    multipliers = call["main"].cache[..., 512:528].view(torch.int32)
    multipliers &= -(2**23)
    call = call.changed(scale=0.6)  # the scores' deviation is then 10
    return subject.briefly().against_reference(call, TOLERANCES[BF16])


def _no_pages(spec: Spec, subject: Subject) -> None:
    call = spec.build(subject.device)
    if isinstance(spec, Sparse):
        call = call.changed(main=replace(call["main"], cache=call["main"].cache[:0]))
    else:
        caches = [name for name in call.arguments if name.endswith("_cache")]
        call = call.changed(**{n: call[n].new_empty(0, *call[n].shape[1:]) for n in caches})
    expect(subject.briefly(), call, 0, -math.inf)


def _with_foreign_pages(call: Call, page: int, flat: bool) -> Call:
    """Puts ids from outside the cache in each row: one at its start, then a long run of them."""
    table = call["block_table"]
    pages = len(call["k_cache" if call.operator == "decode" else "kv_cache"])
    # The last of an int64 table would name a real page if it were cut to 32 bits.
    ids = [-1, pages, -(2**31), 2**32 + 1 if table.dtype == torch.int64 else 2**31 - 1]
    count = 320 // page
    foreign = table.new_tensor(ids * count)[:count].expand(len(table), -1)
    table = torch.cat([foreign[:, :1], table[:, :1], foreign[:, 1:], table[:, 1:]], 1)
    lens = call["seq_lens"] + count * page
    lens[1] = page  # a request with no other keys
    call = call.changed(block_table=table, seq_lens=lens)
    if flat:
        bounds = torch.arange(len(table) + 1, device=table.device) * table.size(1)
        return call.changed(block_table=table.flatten(), page_indptr=bounds.to(table.dtype))
    return call


def _foreign_pages(spec: Dense, flat: bool, subject: Subject) -> float:
    """Their keys are hidden, so the result is that of the table without them."""
    call = spec.build(subject.device)
    want, errors = call.reference(), []
    subject.briefly().under_each_setting(
        _with_foreign_pages(call, spec.page, flat),
        lambda got: errors.append(assert_close(got.pair, want)),
    )
    return max(errors)


def _case(
    spec: Spec, name: str, run: Callable[[Subject], float | None], needs_gpu: bool = False
) -> Case:
    return Case(f"{spec.operator}/extreme/{name}", run, spec.size, needs_gpu=needs_gpu)


def _number_cases() -> Cases:
    with_sinks: list[tuple[str, Spec]] = [*_decode_kernels(_EVERY_FORMAT), *_sparse_kernels()]
    for name, spec in with_sinks:
        yield _case(spec, f"huge-sinks-{name}", partial(_huge_sinks, spec))
    for name, dense in _decode_kernels(_EVERY_FORMAT[::-1]):
        capped = replace(dense, softcap=1e38)
        yield _case(capped, f"softcap-1e38-{name}", partial(_huge_softcap, capped))
    for cap in (1e10, 1e25, 3e38):
        capped = Dense(_LENS, dtype=FP16, softcap=cap)
        yield _case(capped, f"softcap-{cap:.0e}".replace("+", ""), partial(_huge_softcap, capped))
    for name, dense in (*_decode_kernels([(FP16, FP16), *_FP8_FORMATS]), *_mla_kernels(FP16)):
        long = replace(dense, lens=(_UNDERFLOW_KEYS,))
        yield _case(long, f"tiny-weights-{name}", partial(_tiny_weights, long))
    for heads in (*_LATENT_ROWS, 128):
        yield Case(f"sparse_decode/extreme/peaked-v32-h{heads}", partial(_peaked_v32, heads), 633)


def _page_cases() -> Cases:
    """A dense call on the CPU checks its table, and raises."""
    for name, sparse in _sparse_kernels():
        yield _case(sparse, f"no-pages-{name}", partial(_no_pages, sparse))
    tables = cycle(product((16, 1, 64), (torch.int32, torch.int64)))
    kernels = (*_decode_kernels(_EVERY_FORMAT), *_mla_kernels(*HALF_DTYPES))
    for number, (name, dense) in enumerate(kernels):
        empty = replace(dense, lens=(1024,))
        yield _case(empty, f"no-pages-{name}", partial(_no_pages, empty), needs_gpu=True)
        page, index_dtype = next(tables)
        spec = replace(dense, lens=(300, 0, 70), page=page, index_dtype=index_dtype)
        run = partial(_foreign_pages, spec, number % 5 == 0)
        yield _case(spec, f"foreign-pages-{name}", run, needs_gpu=True)


def cases() -> Cases:
    yield from _number_cases()
    yield from _page_cases()
