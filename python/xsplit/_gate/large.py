"""Calls of thousands of rows. Each is many copies of a small batch, whose reference is quick."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .._planning.policies import POLICIES
from .batches import ragged
from .compare import GateFailure, Pair, assert_close, assert_same_bits
from .inputs import Call, Dense, Mla, Sparse, Spec
from .subject import Case, Cases, Subject

# A prime, so that a wrong index seldom lands on another copy of the same request.
_REQUESTS = 37
_FOR_EACH_REQUEST = ("q", "seq_lens", "block_table", "seq_starts", "rel_bias")


def _tiled(tensor: Tensor, copies: int) -> Tensor:
    return tensor.repeat(copies, *[1] * (tensor.dim() - 1))


def _copied(call: Call, copies: int) -> Call:
    """The copies share their pages."""
    names = [name for name in _FOR_EACH_REQUEST if name in call.arguments]
    changes = {name: _tiled(call[name], copies) for name in names}
    if "cu_seqlens_q" in call.arguments:
        bounds = call["cu_seqlens_q"]
        ends = bounds.diff().repeat(copies).cumsum(0, dtype=bounds.dtype)
        changes["cu_seqlens_q"] = torch.cat([bounds[:1], ends])
    if call.operator != "sparse_decode":
        return call.changed(**changes)
    main = call["main"]
    lists = {"indices": _tiled(main.indices, copies), "lengths": _tiled(main.lengths, copies)}
    return call.changed(main=replace(main, **lists), **changes)


def copies_agree(spec: Spec, copies: int, subject: Subject) -> float:
    """Under an invariant policy, each copy must also have the bits of the small batch."""

    def tiled(pair: Pair) -> Pair:
        return _tiled(pair[0], copies), _tiled(pair[1], copies)

    small = spec.build(subject.device)
    large, want, errors = _copied(small, copies), tiled(small.reference()), []
    for policy in POLICIES:
        out = large["q"].new_full(want[0].shape, math.nan)
        got, _ = subject.launch(large, plan=subject.plan(large, policy=policy), out=out)
        try:
            errors.append(assert_close(got, want, small.tolerance))
        except GateFailure as failure:
            raise GateFailure(f"with {policy}: {failure}") from failure
        if policy != "tuned":
            alone, _ = subject.launch(small, policy=policy)
            assert_same_bits(got, tiled(alone), f"in a large batch, with {policy}")
    return max(errors)


def specs() -> list[tuple[str, Spec, int]]:
    """Each with its name and its least count of requests."""
    lens = (5000, *((97 * i) % 700 for i in range(1, _REQUESTS)))
    tiny = tuple((7 * i) % 40 for i in range(_REQUESTS))
    queries = tuple(150 if i == 7 else (1, 1, 4, 0, 1)[i % 5] for i in range(_REQUESTS))
    mix = tuple(zip(lens, queries, strict=True))
    tiny_mix = tuple((keys, b % 3) for b, keys in enumerate(tiny))
    wide = {"page": 256, "table_keys": 2**20}
    options = {"window": 400, "sinks": True, "bias_extent": 33, "starts": tiny}
    return [
        ("mixed-1100-requests", ragged(Dense, mix), 1100),
        ("mixed-1100-requests", ragged(Mla, mix), 1100),
        ("mixed-options-1100-requests", ragged(Dense, mix, **options), 1100),
        ("wide-table", Dense(lens, 32, 8, q_len=2, page=256, table_keys=2**20), 4096),
        ("wide-table-mixed", ragged(Dense, mix, q_heads=32, kv_heads=8, **wide), 1500),
        ("wide-table-h16", ragged(Mla, mix, **wide), 1500),
        ("wide-table-h128", Mla(lens, 128, page=256, table_keys=2**20), 1100),
        ("wide-lists", Sparse(lens, spare_width=3000), 8192),
        ("70000-requests", Dense(tiny, 4, 1, 64), 70000),
        ("70000-requests", Mla(tiny, 2, page=16), 70000),
        ("70000-requests", Sparse(tiny, heads=2), 70000),
        ("70000-ragged-requests", ragged(Dense, tiny_mix, dim=64, table_keys=1024), 70000),
    ]


def cases() -> Cases:
    for name, spec, requests in specs():
        copies = -(-requests // _REQUESTS)
        run = partial(copies_agree, spec, copies)
        yield Case(f"{spec.operator}/large/{name}", run, spec.size * copies, needs_gpu=True)
