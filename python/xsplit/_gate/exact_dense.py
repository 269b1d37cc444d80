"""Faults that decode kernels are prone to, each as a small input with a known result.

Random data hides masking errors. In a ramp, q is 0 and value t is t, so the output is the mean of
the visible positions, and an off-by-one shows as 0.5.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from .._errors import CapacityError
from .._spec.formats import FP8_DTYPES, dtype_name
from .compare import GateFailure, assert_close, assert_same_bits, assert_value, require
from .inputs import Call, Dense, Mla
from .subject import NOT_ON_HIP, PORTABLE, Case, Cases, Outcome, Subject

FAR_ELEMENTS = 2**31


def zero(*_: Tensor) -> float:
    return 0.0


def one(*_: Tensor) -> float:
    return 1.0


def ramp(kind: type[Dense], *lens: int, **fields: Any) -> Dense:
    content = {"keys" if kind is Mla else "values": lambda t, h, d: t}
    heads = {} if kind is Mla else {"q_heads": 4, "kv_heads": 1}
    return kind(lens, **{"dtype": torch.float16, "q": zero, **heads, **content, **fields})


def _flat(*lens: int, **fields: Any) -> Dense:
    return ramp(Dense, *lens, **{"values": one, **fields})


def expect(
    subject: Subject, call: Call, out: Any, lse: Any = None, atol: float = 0.0, axis: int = 0
) -> None:
    """A list gives one value for each index of `axis`."""

    def along(values: Any, like: Tensor) -> Tensor:
        found = torch.tensor(values, dtype=torch.float64)
        return found.view(-1, *[1] * (like.dim() - 1 - axis)) if found.dim() == 1 else found

    def check(got: Outcome) -> None:
        assert_value(got.out, along(out, got.out), atol=atol)
        if lse is not None:
            assert_value(got.lse, along(lse, got.lse), "lse", 1e-4)

    subject.under_each_setting(call, check)


def _known(
    name: str,
    spec: Dense,
    out: Any,
    change: Callable[[Call], Call] = lambda call: call,
    **how: Any,
) -> Case:
    def run(subject: Subject) -> None:
        expect(subject, change(spec.build(subject.device)), out, **how)

    return Case(f"{spec.operator}/exact/{name}", run, spec.size)


def moved_far(cache: Tensor) -> Tensor:
    """The same pages, all but the first at or past element 2**31 of their view."""
    stride = -(-FAR_ELEMENTS // 576) * 576
    room = cache.new_empty(stride * (len(cache) - 1) + cache.stride(0))
    return room.as_strided(cache.shape, (stride, *cache.stride()[1:])).copy_(cache)


def _far(call: Call) -> Call:
    if call.operator == "mla_decode":
        return call.changed(kv_cache=moved_far(call["kv_cache"]))
    both = moved_far(torch.cat([call["k_cache"], call["v_cache"]], -1))
    return call.changed(**dict(zip(("k_cache", "v_cache"), both.chunk(2, -1), strict=True)))


def _with(**tensors: Any) -> Callable[[Call], Call]:
    def change(call: Call) -> Call:
        device = call["q"].device
        moved = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in tensors.items()}
        return call.changed(**moved)

    return change


def _views(subject: Subject) -> None:
    spec = Dense((300, 45), q_len=2)
    plain = spec.build(subject.device)
    fused = torch.cat([plain["q"]] * 3, -2)[..., spec.q_heads : 2 * spec.q_heads, :]
    skewed = torch.nn.functional.pad(plain["q"], (1, 0))[..., 1:]
    for setting in subject.settings:
        want = subject.run(plain, **setting).pair
        for layout, q in (("packed", fused), ("head-major", skewed)):
            view = replace(spec, layout=layout).build(subject.device).changed(q=q)
            assert_same_bits(subject.run(view, **setting).pair, want, f"for a {layout} cache")


def _every_fp8_byte(dtype: torch.dtype, subject: Subject) -> None:
    """One key a request, so out is its value. NaN must stay NaN."""
    call = _flat(1, 1, kv_dtype=dtype, dtype=torch.bfloat16, table="none").build(subject.device)
    values = torch.arange(256, dtype=torch.uint8).view(2, 1, 1, 128).view(dtype)
    want = values.float()[:, 0].to(subject.device)

    def check(got: Outcome) -> None:
        finite = want.isfinite().expand_as(got.out)
        require(torch.equal(got.out.isfinite(), finite), "the wrong bytes are read as NaN or inf")
        assert_value(got.out.where(finite, 0), want.where(finite, 0))

    subject.under_each_setting(call.changed(v_cache=values.to(subject.device)), check)


def _capacity_counts_tokens(subject: Subject) -> None:
    call = ramp(Dense, *[5] * 33, q_len=2).build(subject.device)
    out = torch.ones_like(call["q"])
    try:
        subject.launch(call, plan=subject.plan(call, max_rows=64), out=out)
    except CapacityError as error:
        require("66" in str(error), f"the error does not name the capacity needed: {error}")
        assert_value(out, 1)
    else:
        raise GateFailure("66 rows ran on a plan for 64")


def _dirty_scratch(subject: Subject) -> None:
    calls = [Dense(lens, table_keys=640).build(subject.device) for lens in ((600,), (9, 333, 0))]
    plan = subject.plan(calls[1])
    firsts = [subject.launch(call, plan=plan)[0] for call in calls]
    for call, first in zip(calls, firsts, strict=True):
        assert_close(first, call.reference())
    repeats = 1000 if subject.device.type == "cuda" else 10
    results = [subject.launch(calls[i % 2], plan=plan)[0] for i in range(repeats)]
    for i, result in enumerate(results):
        assert_same_bits(result, firsts[i % 2], f"in call {i} on used scratch")


def _paging_cases(kind: type[Dense]) -> Cases:
    padded = ramp(kind, 13, 0, 0, table_keys=131072)
    yield _known("padded-rows", padded, [6, 0, 0], lse=[math.log(13), -math.inf, -math.inf])
    drafts = [126 + i / 2 for i in range(8)]
    yield _known("draft-row-misses-a-split", ramp(kind, 260, q_len=8), drafts, axis=1)
    yield _known("more-queries-than-keys", ramp(kind, 2, q_len=4), [0, 0, 0, 0.5], axis=1)
    yield _known("page-tail", ramp(kind, 13, page=16), 6)
    for page in (1, 3, 48, 544):
        yield _known(f"page-size-{page}", ramp(kind, 1000, page=page), 499.5)
    yield _known("far-page", ramp(kind, 13, page=16), 6, _far)
    yield _known("log-base", ramp(kind, 1024), 511.5, lse=math.log(1024))
    ragged = ramp(kind, 10, 50, 21, q_len=(2, 0, 1), spare_tokens=2)
    yield _known("ragged-queries", ragged, [4, 4.5, 10, 0, 0])


def _needle(heads: int, position: int) -> Dense:
    """One key's score is so far above the others' that out is its value."""

    def keys(t: Tensor, h: Tensor, d: Tensor) -> Tensor:
        return torch.where(d == 575, (t == position) * 100.0, t)

    return Mla((1000,), heads, dtype=torch.float16, q=lambda t, h, d: (d == 575) * 100.0, keys=keys)


def _option_cases() -> Cases:
    for window in (1, 64, 100, 999, 1000, 1001):
        seen = [(pos + max(0, pos - window + 1)) / 2 for pos in (998, 999)]
        yield _known(f"window-{window}", ramp(Dense, 1000, q_len=2, window=window), seen, axis=1)
    yield _known("left-padding", ramp(Dense, 300, 9, 9, starts=(131, 9, 0)), [215, 0, 4])
    yield _known("not-causal", ramp(Dense, 65, q_len=3, causal=False), 32)
    tree = torch.tensor([[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]]).bool()
    one_hot = _flat(4, q_len=4, values=lambda t, h, d: t == d)
    shares = torch.nn.functional.pad(tree / tree.sum(-1, keepdim=True), (0, 124))[:, :, None]
    yield _known("tree-mask", one_hot, shares.tolist(), _with(draft_mask=tree))
    sinks = _with(sinks=torch.tensor([math.log(1000)] * 3 + [-math.inf]))
    yield _known("sink-once", _flat(1000), [0.5, 0.5, 0.5, 1], sinks, axis=1)
    yield _known("sink-alone", _flat(0), 0, sinks, lse=[math.log(1000)] * 3 + [-math.inf], axis=1)
    # A large bias at one distance picks that key out; the extent ends just before the next.
    bias = _with(rel_bias=(torch.arange(70) == 69).float().expand(1, 2, 4, 70) * 40)
    yield _known("rel-bias-distance", ramp(Dense, 200, q_len=2), [129, 130], bias, axis=1)
    slopes = _with(alibi_slopes=torch.full([4], 40.0))
    nearest = ramp(Dense, 200, q_len=2, causal=False)
    yield _known("alibi-distance", nearest, [198, 199], slopes, axis=1)


def _fp8_cases() -> Cases:
    fp8 = torch.float8_e4m3fn
    stored = ramp(Dense, 2, kv_dtype=fp8, q=lambda t, h, d: d == 0, keys=lambda t, h, d: 4 * t)
    half_sigmoid = 0.5 / (1 + math.exp(-1))
    for name, scales in (("numbers", (0.25, 0.5)), ("tensors", torch.tensor([[0.25], [0.5]]))):
        scaled = _with(scale=1.0, k_scale=scales[0], v_scale=scales[1])
        yield _known(f"fp8-scales-{name}", stored, half_sigmoid, scaled, atol=3e-4)
    for dtype in FP8_DTYPES:
        yield Case(
            f"decode/exact/every-{dtype_name(dtype)}-byte", partial(_every_fp8_byte, dtype), 2
        )
    yield _known("long-sum", _flat(131072, kv_dtype=fp8), 1)
    # A bfloat16 query far outside float16's range, which the scale brings back.
    for name, size in (("huge", 2.0**40), ("tiny", 2.0**-40)):
        spec = replace(stored, dtype=torch.bfloat16, q=lambda t, h, d, s=size: (d == 0) * s)  # type: ignore[misc]
        scaled = _with(scale=0.25 / size, v_scale=0.5)
        yield _known(f"fp8-{name}-query", spec, half_sigmoid, scaled, atol=2e-3)


def cases() -> Cases:
    yield from _paging_cases(Dense)
    yield from _paging_cases(Mla)
    for rows, position in product((16, 64), (70, 900)):
        yield _known(f"needle-at-{position}-h{rows}", _needle(rows, position), position)
    yield from _option_cases()
    yield from _fp8_cases()
    for q_heads, kv_heads in ((28, 4), (40, 8), (71, 1)):
        spec = _flat(70, q_heads=q_heads, kv_heads=kv_heads, values=lambda t, h, d: h + 1)
        heads = [h // (q_heads // kv_heads) + 1 for h in range(q_heads)]
        yield _known(f"group-{q_heads}-{kv_heads}", spec, heads, axis=1)
    for dim, value_dim in ((64, 64), (256, 256), (80, 80), (96, 96), (512, 512), (192, 128)):
        spec = _flat(300, dim=dim, value_dim=value_dim, values=lambda t, h, d: d)
        backends = None if dim in (64, 256) else NOT_ON_HIP if dim in (192, 512) else PORTABLE
        case = _known(f"width-{dim}-{value_dim}", spec, list(range(value_dim)), axis=2)
        yield replace(case, backends=backends, widest=dim == 512)
    yield Case("decode/exact/views", _views, 690)
    yield Case("decode/exact/capacity-counts-tokens", _capacity_counts_tokens)
    yield Case("decode/exact/dirty-scratch", _dirty_scratch, 12000)
