"""The bit-for-bit promises of the `pin` and `per_token` policies. Each case must really split."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate, product

import torch

from .compare import Pair, assert_close, assert_same_bits, require
from .inputs import Call, Dense, Mla, Sparse, Spec
from .subject import Case, Cases, Outcome, Subject

_OWN_SEED = 7
_BATCHES = (2, 33, 256)
_SURELY_SPLIT_QUERIES = 8  # more rows may fill the device without splits
_MOST_STEPS = 8
_FP8 = torch.float8_e4m3fn


def _require_split(outcome: Outcome, token: int = 0) -> None:
    divided = outcome.splits[token] > 1 or outcome.spread
    require(divided, "the request was not split, so this shows nothing")


def _among_others(spec: Spec, batch: int) -> tuple[Spec, slice]:
    """`spec`'s one request amid others, on other pages and a wider table; and its tokens."""
    place = batch * 2 // 3

    def mixed(own: int, others: list[int]) -> tuple[int, ...]:
        return (*others[:place], own, *others[place + 1 :])

    lens = [5000 if i == 0 else (53 * i) % 160 for i in range(batch)]
    seeds = mixed(_OWN_SEED, list(range(100, 100 + batch)))
    if isinstance(spec, Sparse):
        extra = spec.extra and mixed(spec.extra[0], lens[::-1])
        crowd = replace(spec, main=mixed(spec.main[0], lens), extra=extra, seeds=seeds)
        return crowd, slice(place, place + 1)
    own = spec.q_lens[0]
    q_lens = mixed(own, [(i + 5) % 6 for i in range(batch)]) if batch == 33 else (own,) * batch
    first = [0, *accumulate(q_lens)][place]
    dense = replace(
        spec,
        lens=mixed(spec.lens[0], lens),
        q_len=q_lens if batch == 33 else spec.q_len,
        page=48 if batch == 2 else spec.page,
        seeds=seeds,
    )
    return dense, slice(first, first + own)


def _tokens(outcome: Outcome, tokens: slice) -> Pair:
    return outcome.out.flatten(0, -3)[tokens], outcome.lse.flatten(0, -2)[tokens]


def batch_mates(spec: Spec, policy: str, subject: Subject) -> float:
    call = replace(spec, seeds=(_OWN_SEED,)).build(subject.device)
    alone = subject.run(call, policy=policy)
    _require_split(alone)
    unplanned, _ = subject.launch(call, policy=policy)
    assert_same_bits(unplanned, alone.pair, "without a plan")
    roomy, _ = subject.launch(call, plan=subject.plan(call, max_rows=64, policy=policy))
    assert_same_bits(roomy, alone.pair, "on a larger plan")
    subject.require_same_when_crowded(call, alone, policy=policy)
    for batch in _BATCHES:
        crowd, tokens = _among_others(spec, batch)
        together = subject.run(crowd.build(subject.device), policy=policy)
        assert_same_bits(_tokens(together, tokens), alone.pair, f"in a batch of {batch}")
    return assert_close(alone.pair, call.reference(), call.tolerance)


def _beside_a_chunk(spec: Dense, policy: str, subject: Subject) -> float:
    """A long query in the batch may change which kernels run, but not a request's bits."""
    own = (spec.lens[0], spec.q_lens[0])
    call = replace(spec, seeds=(_OWN_SEED,)).build(subject.device)
    alone = subject.run(call, policy=policy)
    if own[1] <= _SURELY_SPLIT_QUERIES:
        _require_split(alone)
    for name, before, after in (
        ("in a ragged call of its own", (), ()),
        ("among decodes", ((70, 1), (300, 1)), ((9, 1),)),
        ("beside a long chunk", ((70, 1), (200, 150)), ((0, 0), (90, 3))),
    ):
        lens, q_lens = zip(*before, own, *after, strict=True)
        seeds = (*range(len(before)), _OWN_SEED, *range(len(after)))
        crowd = replace(spec, lens=lens, q_len=q_lens, seeds=seeds).build(subject.device)
        first = sum(q_lens[: len(before)])
        together = _tokens(subject.run(crowd, policy=policy), slice(first, first + own[1]))
        assert_same_bits(together, alone.pair, name)
    return assert_close(alone.pair, call.reference())


def _padding(spec: Sparse, policy: str, subject: Subject) -> None:
    """Padding may turn one split into several, of which all but one are empty."""
    tight = subject.run(spec.build(subject.device), policy=policy)
    wide = subject.run(replace(spec, spare_width=3000).build(subject.device), policy=policy)
    _require_split(wide)
    assert_same_bits(wide.pair, tight.pair, "when the lists are padded with -1")


def _single_step(call: Call, query: int) -> Call:
    drafts = call["q"].size(1)
    per_query = [name for name in ("q", "rel_bias") if name in call.arguments]
    return call.changed(
        seq_lens=call["seq_lens"] - (drafts - 1 - query),
        **{name: call[name][:, query] for name in per_query},
    )


def drafts_equal_steps(spec: Dense, subject: Subject) -> float:
    call = spec.build(subject.device)
    verified = subject.run(call, policy="per_token")
    _require_split(verified, -1)
    drafts = spec.q_lens[0]
    for query in range(drafts - 1, -1, -math.ceil(drafts / _MOST_STEPS)):
        step = subject.run(_single_step(call, query), policy="per_token")
        own = verified.out[:, query], verified.lse[:, query]
        assert_same_bits(own, step.pair, f"for draft {query} than for its single step")
    return assert_close(verified.pair, call.reference())


def _long_query_cases() -> Cases:
    requests = {
        "g4": Dense((1100,)),
        "fp8-g6": Dense((1300,), 6, 1, 64, kv_dtype=_FP8, sinks=True, window=1100),
        "h16": Mla((4500,)),
    }
    lengths = {"pin": (1, 4, 8, 16, 100), "per_token": (1, 16)}
    for (name, base), policy in product(requests.items(), lengths):
        for q_len in lengths[policy]:
            run = partial(_beside_a_chunk, replace(base, q_len=q_len), policy)
            detail = f"{policy}-beside-a-chunk-{name}-q{q_len}"
            yield Case(f"{base.operator}/invariance/{detail}", run, 150 * base.size)
    for name, base in requests.items():
        run = partial(drafts_equal_steps, replace(base, q_len=100))
        yield Case(f"{base.operator}/invariance/100-drafts-{name}", run, 100 * base.size)


def cases() -> Cases:
    yield from _long_query_cases()
    requests: dict[str, Spec] = {
        "bf16": Dense((3000,)),
        "fp8-drafts": Dense((3000,), q_len=2, kv_dtype=_FP8, scales="heads", sinks=True),
        "h16": Mla((3000,)),
        "h128": Mla((4500,), 128),
        "v4-h16": Sparse((128,), (1500,), lists="padded", sinks=True),
        "v32-h64": Sparse((2048,), None, 64, "v32"),
        "v4-h128": Sparse((128,), (2200,), 128, fp8=("e4m3fn", "e4m3fnuz"), aligned=False),
        "plain-h40": Sparse((2100,), (70,), 40, "plain", 576, lists="flat", skipped=0.1),
    }
    for policy in ("pin", "per_token"):
        for name, spec in requests.items():
            run = partial(batch_mates, spec, policy)
            yield Case(f"{spec.operator}/invariance/{policy}-{name}", run, 30000 + spec.size)
        for heads in (8, 64):
            short = Sparse((40,), (20,), heads, lists="padded", sinks=True)
            run_padded = partial(_padding, short, policy)
            yield Case(f"sparse_decode/invariance/{policy}-padding-h{heads}", run_padded, 6060)
    # The drafts straddle powers of two, where tiles, chunks and levels end.
    lens = (67, 131, 259, 515, 1027, 2051)
    drafts: dict[str, Dense] = {
        "bf16": Dense(lens, q_len=8, sinks=True),
        "fp8": Dense(lens, q_len=4, kv_dtype=_FP8, dim=64, scales="numbers"),
        "window": Dense((131, 643, 1155, 2563), q_len=6, window=512, softcap=20.0),
        "biases": Dense(lens, 4, 1, 256, q_len=5, bias_extent=100, alibi=True),
        "h16": Mla((*lens, 4099), q_len=6),
        "h3": Mla((*lens, 4099), 3, q_len=4),
        "h64": Mla(lens, 64, q_len=4),
    }
    for name, dense in drafts.items():
        run_steps = partial(drafts_equal_steps, dense)
        yield Case(f"{dense.operator}/invariance/drafts-{name}", run_steps, 4 * dense.size)
