"""Shared prefixes: they change time and rounding, and never meaning."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from .. import _api
from .._planning.groups import Sharing, grouped_passes
from .._planning.plan import layout_for
from .._problem.prefixes import Prefixes
from .._problem.shapes import SparseShape
from .._runtime.trace import CallRecord
from .._spec.formats import FP8_DTYPES, HALF_DTYPES, dtype_name
from .compare import Pair, assert_close, assert_value, require
from .exact_dense import ramp
from .forests import TABLE_KEYS, Forest, search
from .inputs import Call, Dense, Mla
from .random_cases import FP16, INT64
from .subject import Case, Cases, FencedOut, Subject

_RAGGED = (1, 4, 0, 1, 2, 1, 40, 1, 1, 16, 3, 1)
_SEEDS = 6


def _attend(subject: Subject, call: Call, found: Prefixes) -> tuple[Pair, CallRecord]:
    """Into fenced memory, on scratch that is full of NaN and just large enough."""
    call = call.changed(prefixes=found)
    plan = subject.plan(call)
    size = max(plan.scratch_bytes, layout_for(plan, call.checked()[0]).scratch.size)
    room = torch.full([size + 256], 0xFF, dtype=torch.uint8, device=subject.device)
    out = FencedOut(call)
    result, record = subject.launch(call, plan=plan.with_scratch(room[:size]), out=out.inside)
    out.require_intact()
    require((room[size:] == 0xFF).all(), "bytes after scratch were overwritten")
    return result, record


def _shared(subject: Subject, call: Call) -> tuple[Pair, int]:
    """The result, and the keys that it read once. Its groups and splits must be the host's."""
    found = search(subject, call)
    result, record = _attend(subject, call, found)
    problem, _ = call.changed(prefixes=found).checked()
    sharing = Sharing.read(found._words, problem.batch)
    in_torch = search(replace(subject, backend="torch"), call)
    require(sharing == Sharing.read(in_torch._words, problem.batch), "it found other groups")
    if not (layout := layout_for(subject.plan(call), problem)).groups or not sharing.groups:
        return result, 0
    requests, predicted = call.requests(), [0] * problem.tokens
    for index, own, _, splits, _ in grouped_passes(problem, layout, requests, sharing):
        members = sharing.groups[index - problem.batch].tokens if index >= problem.batch else None
        for token in own:
            predicted[members[token] if members else token] += len(splits)
    recorded = record.splits()
    wrong = [t for request in requests for t in request.tokens if recorded[t] != predicted[t]]
    require(not wrong, f"tokens {wrong[:8]} have other splits than the schedule says")
    return result, record.shared_keys()


def _each_key_once(forest: Forest, shared_keys: int, subject: Subject) -> None:
    """With q = 0 the lse counts a query's keys, and the output is the mean of their positions."""
    call = forest.build(subject.device)
    (out, lse), shared = _shared(subject, call)
    require(shared == shared_keys, f"{shared} keys were read once, and not {shared_keys}")
    lens = zip(forest.spec.lens, forest.spec.q_lens, strict=True)
    seen = torch.tensor([n - q_len + 1 + i for n, q_len in lens for i in range(q_len)])[:, None]
    assert_value(out.flatten(0, -3), (seen[..., None] - 1) / 2)
    assert_value(lse.flatten(0, -2), seen.double().log(), "lse", atol=1e-4)


def _exact(kind: type[Dense]) -> Iterator[tuple[str, Forest, int]]:
    base = replace(ramp(kind), q_heads=4)
    yield "one-prompt", Forest.nested(base, (1, 512), (5, 37)), 512
    yield "nested", Forest.nested(base, (2, 256), (2, 384), (3, 9)).shuffled(), 2 * 256 + 4 * 384
    deep = Forest.nested(base, (1, 192), (2, 192), (2, 192), (2, 192), (4, 1))
    yield "deeper-than-the-levels", deep.shuffled(), (1 + 2 + 4) * 192
    yield "page-1", Forest.nested(replace(base, page=1), (1, 333), (4, 5)), 320
    yield "page-200", Forest.nested(replace(base, page=200), (1, 600), (3, 5)), 576
    # The last page is one request's own, and the others' new tokens lie in shared ones.
    within = Forest(
        replace(base, lens=(700, 641, 644, 690), q_len=3), ((1, 0, 700), (2, 0, 700), (3, 0, 700))
    )
    yield "new-tokens-in-shared-pages", within, 576
    yield "nothing-shared", Forest.nested(base, (3, 300), (1, 9)), 0


def with_shared_keys(forest: Forest, shares: bool, subject: Subject) -> float:
    call = forest.build(subject.device)
    result, shared = _shared(subject, call)
    require(shared or not shares, "no key was shared")
    return assert_close(result, call.reference(), call.tolerance)


def _options(kind: type[Dense]) -> Iterator[tuple[str, Dense, bool]]:
    base, unowned = kind((), q_heads=4), {"leading_tokens": 2, "spare_tokens": 5}
    yield "drafts", replace(base, q_len=3, dtype=FP16), True
    yield "not-causal", replace(base, q_len=2, causal=False), True
    yield "ragged", replace(base, q_len=_RAGGED, **unowned), True  # type: ignore[arg-type]
    yield "flat-table-page-1", replace(base, table="flat", page=1, index_dtype=INT64), True
    yield "unaligned-page-7", replace(base, layout="unaligned", page=7), True
    if kind is Mla:
        yield from ((f"h{heads}", Mla((), heads), heads < 16) for heads in (7, 16, 32, 128))
        return
    yield "sinks-softcap", replace(base, sinks=True, softcap=2.5, scales="heads"), True
    for cache, (dim, group) in product((*HALF_DTYPES, *FP8_DTYPES), ((64, 1), (128, 5), (256, 8))):
        dtype = FP16 if cache == FP16 else base.dtype
        spec = Dense((), 2 * group, 2, dim, dtype=dtype, kv_dtype=cache)
        yield f"{dtype_name(cache)}-d{dim}", spec, True
    by_position: dict[str, dict[str, Any]] = {
        "alibi": {"alibi": True},
        "rel-bias": {"bias_extent": 200},
        "left-padding": {"starts": (0,) * len(_RAGGED)},
        "window": {"window": 5000},
    }
    yield from ((name, replace(base, **fields), False) for name, fields in by_position.items())


def _same_page_after_different_ones(subject: Subject) -> float:
    """The search looks only at some pages, and must then compare them all."""
    call = Forest.nested(Dense(()), (1, 1024), (6, 30)).build(subject.device)
    table = call["block_table"]
    table[4, 21], table[5, 1] = table[0, 3], table[0, 9]
    result, shared = _shared(subject, call)
    require(shared >= 1024, "the others' prefix was not shared")
    return assert_close(result, call.reference())


def _stale(kind: type[Dense], subject: Subject) -> float:
    """It stays right while requests only grow, and stays in bounds whatever happens."""
    spec = kind((), q_heads=4, q_len=_RAGGED)
    call = Forest.nested(spec, (2, 256), (2, 384), (3, 90)).build(subject.device)
    want, lengths = call.reference(), call["seq_lens"]
    found = search(subject, call.changed(seq_lens=lengths - 30))
    result, record = _attend(subject, call, found)
    require(record.shared_keys(), "no key was shared")
    error = assert_close(result, want)
    bounds, table = call["cu_seqlens_q"], call["block_table"]
    for changes in (
        {"seq_lens": lengths // 9},
        {"block_table": table.flip(1)},
        {"cu_seqlens_q": bounds.flip(0)},
        {"q": call["q"][:5]},
    ):
        _attend(subject, call.changed(**changes), found)
    draw = random.Random(0)
    for values in ([-(2**31), 2**31 - 1], [*range(-2, 800)]):
        found._words.copy_(torch.tensor(draw.choices(values, k=len(found._words))))
        found._words[0] = len(_RAGGED)
        _attend(subject, call, found)
    return error


def _one_graph(kind: type[Dense], subject: Subject) -> float:
    """Requests join, leave and fork between replays of one graph, which also holds the search."""
    requests, longest, draw = 24, 6000, random.Random(0)
    spec = kind((longest,) * requests, q_heads=4, q_len=(2,) * requests, table_keys=TABLE_KEYS)
    call = spec.build(subject.device)
    problem, given = call.checked()
    table, own_pages = call["block_table"], call["block_table"].clone()
    page = given.k.size(1)
    assert not isinstance(problem.shape, SparseShape)
    find = partial(
        _api.find_prefixes, problem.shape, call["seq_lens"], table,
        page_size=page, cu_seqlens_q=call["cu_seqlens_q"], max_q_len=2,
    )  # fmt: skip
    found, graph = find(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result, record = subject.launch(call.changed(prefixes=find(out=found)))
    errors, shared = [], []
    for forking in (0, 1, 0.9, 0.1, 1, 0, 0.7):
        table.copy_(own_pages)
        live = [draw.random() < 0.9 for _ in range(requests)]
        for request in range(1, requests):
            if draw.random() < forking:
                pages = draw.choice([4096, draw.randint(3000, longest)]) // page
                table[request, :pages] = table[draw.randrange(request), :pages]
        call["seq_lens"].copy_(torch.tensor([on * draw.randint(4200, longest) for on in live]))
        call["cu_seqlens_q"][1:] = torch.tensor([on * draw.randint(1, 2) for on in live]).cumsum(0)
        for tensor in result:
            tensor.fill_(math.nan)
        graph.replay()
        errors.append(assert_close(result, call.reference()))
        shared.append(record.shared_keys())
    require(not shared[0] and shared[1], f"the replays shared {shared} keys")
    return max(errors)


def cases() -> Cases:
    for kind in (Dense, Mla):
        start = f"{kind(()).operator}/prefixes"
        for name, forest, keys in _exact(kind):
            yield Case(f"{start}/{name}", partial(_each_key_once, forest, keys), forest.spec.size)
        forests = [
            (name, Forest.nested(spec, (1, 256), (3, 256), (4, 50)).shuffled(), shares)
            for name, spec, shares in _options(kind)
        ]
        for seed in range(_SEEDS):
            q_len = (None, 2, (_RAGGED * 6)[: 12 + 11 * seed])[seed % 3]
            spec = kind((), q_heads=4, q_len=q_len, page=(16, 64, 3)[seed // 2])
            forests.append(
                (f"tree-{seed}", Forest.drawn(spec, seed, 12 + 11 * seed, 900).shuffled(), True)
            )
        for name, levels in (
            ("more-requests-than-are-searched", ((11, 256), (100, 3))),
            # Without groups such short requests would stay whole, several to a team.
            ("more-requests-than-teams", ((1, 128), (300, 5))),
        ):
            forests.append((name, Forest.nested(kind((), q_heads=4), *levels).shuffled(), True))
        for name, forest, shares in forests:
            yield Case(
                f"{start}/{name}", partial(with_shared_keys, forest, shares), forest.spec.size
            )
        yield Case(f"{start}/stale", partial(_stale, kind), 20000, needs_gpu=True)
        yield Case(f"{start}/one-graph", partial(_one_graph, kind), 300000, needs_gpu=True)
    yield Case(
        "decode/prefixes/same-page-after-different-ones", _same_page_after_different_ones, 13000
    )
