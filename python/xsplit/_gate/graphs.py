"""Graphs, streams and threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .._eager.latents import SparseKV
from .._runtime.trace import CallRecord
from .compare import Pair, assert_close, assert_same_bits, assert_value, require
from .exact_dense import FAR_ELEMENTS, ramp
from .inputs import Call, Dense, Mla, Sparse, Spec
from .subject import EVERY_POLICY, Case, Cases, Subject

_CAPTURED_ROWS = (8, 256, 384, 512, 768)
_DRAFTS = 4
_SLOW_CYCLES = 20_000_000
# A graph's replays, each as its first token and its requests' (keys, queries).
_MIX_KEYS, _MIX_REQUESTS, _MIX_CHUNK = 3000, 40, 300
_MIXES: tuple[tuple[int, tuple[tuple[int, int], ...]], ...] = (
    (0, tuple((1 + 73 * b, 1) for b in range(_MIX_REQUESTS))),
    (0, ((500, 1),) * 20 + ((_MIX_KEYS, _MIX_CHUNK),) + ((90, 1),) * 19),
    (7, tuple((9 + 61 * b, b % 9) for b in range(_MIX_REQUESTS))),
    (0, ((130, 130), (_MIX_KEYS, 1), (700, 200))),
    (0, ()),
    (2, ((_MIX_KEYS, 1),)),
)


def _capture(subject: Subject, call: Call, **common: Any) -> tuple[Callable[[], Pair], CallRecord]:
    """With no warm-up: a first call must be safe to capture."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result, record = subject.launch(call, **common)

    def replay(owner_of_scratch: object = common.get("plan")) -> Pair:
        for tensor in result:
            tensor.fill_(torch.nan)
        graph.replay()
        return result

    return replay, record


def _live_lengths(kind: type[Dense], subject: Subject) -> None:
    steps = ramp(kind, 1000, table_keys=131072).build(subject.device)
    noise = kind((100000,), table_keys=131072).build(subject.device)
    want = noise.reference()
    for setting in subject.settings:
        for call in (steps, noise):
            call["seq_lens"].fill_(1)
        replay, _ = _capture(subject, steps, **setting)
        for length, mean in ((1000, 499.5), (5, 2), (0, 0)):
            steps["seq_lens"].fill_(length)
            assert_value(replay()[0], mean)
        replay, record = _capture(subject, noise, **setting)
        noise["seq_lens"].fill_(100000)
        assert_close(replay(), want)
        require(
            record.splits()[0] > 1 or setting.get("num_splits") == 1, "the replay did not split"
        )
        assert_same_bits(replay(), subject.launch(noise, **setting)[0], "in a graph")


def changing_mixes(kind: type[Dense], device: torch.device) -> tuple[Call, list[dict[str, Tensor]]]:
    """A call with room for every mix, and the contents of its tensors in each."""
    q_lens = (_MIX_CHUNK,) + (1,) * (_MIX_REQUESTS - 1)
    call = kind((_MIX_KEYS,) * _MIX_REQUESTS, q_len=q_lens, table_keys=2**17).build(device)
    contents = []
    for first, requests in _MIXES:
        idle = [(0, 0)] * (_MIX_REQUESTS - len(requests))
        lens, queries = zip(*requests, *idle, strict=True)
        values = {"seq_lens": lens, "cu_seqlens_q": list(accumulate(queries, initial=first))}
        contents.append({name: call[name].new_tensor(own) for name, own in values.items()})
    return call, contents


def _one_graph_many_mixes(kind: type[Dense], subject: Subject) -> float:
    call, mixes = changing_mixes(kind, subject.device)
    plans = [subject.plan(call, **setting) for setting in EVERY_POLICY]
    replays = [_capture(subject, call, plan=plan)[0] for plan in plans]
    errors = []
    for mix in mixes:
        for name, content in mix.items():
            call[name].copy_(content)
        want = call.reference()
        errors += [assert_close(replay(), want) for replay in replays]
    return max(errors)


def _spread_far(cache: Tensor) -> tuple[Tensor, int]:
    """A cache whose last pages, past element 2**31, are these; and how many come before them."""
    before = FAR_ELEMENTS // cache.stride(0) + 1
    room = torch.empty_strided(
        (before + len(cache), *cache.shape[1:]),
        cache.stride(),
        dtype=cache.dtype,
        device=cache.device,
    )
    room[before:] = cache
    return room, before


def _at_far_pages(call: Call) -> Call:
    if call.operator == "sparse_decode":
        main = call["main"]
        cache, before = _spread_far(main.cache)
        indices = main.indices + before * cache.size(1)
        return call.changed(main=replace(main, cache=cache, indices=indices))
    moved = {name: _spread_far(t) for name, t in call.arguments.items() if name.endswith("_cache")}
    before = next(iter(moved.values()))[1]
    caches = {name: cache for name, (cache, _) in moved.items()}
    return call.changed(block_table=call["block_table"] + before, **caches)


def _first_rows(call: Call, rows: int) -> Call:
    if call.operator == "sparse_decode":
        main: SparseKV = call["main"]
        assert main.lengths is not None
        head = replace(main, indices=main.indices[:rows], lengths=main.lengths[:rows])
        return call.changed(q=call["q"][:rows], main=head)
    names = ("q", "seq_lens", "block_table")
    return call.changed(**{name: call[name][: rows // _DRAFTS] for name in names})


def _one_plan_many_graphs(spec: Spec, subject: Subject) -> float:
    whole = _at_far_pages(spec.build(subject.device))
    lengths = whole["main"].lengths if isinstance(spec, Sparse) else whole["seq_lens"]
    full, errors, replays = lengths.clone(), [], []
    # The graphs write to the plans' scratch, so the plans must outlive them.
    plans = [subject.plan(whole, policy=policy) for policy in ("tuned", "pin")]
    for plan in plans:
        for rows in _CAPTURED_ROWS:
            replays.append(_capture(subject, _first_rows(whole, rows), plan=plan)[0])
    for divisor, order in ((1, replays[::2] + replays[1::2]), (3, replays[::-1])):
        lengths.copy_(full // divisor)
        results, want = [replay() for replay in order], whole.reference()
        for out, lse in results:
            own = want[0][: len(out)], want[1][: len(out)]
            errors.append(assert_close((out, lse), own, whole.tolerance))
    return max(errors)


def _written_tensors(call: Call) -> list[Tensor]:
    if call.operator == "sparse_decode":
        return [call["q"], call["main"].cache, call["main"].lengths]
    return [tensor for tensor in call.arguments.values() if isinstance(tensor, Tensor)]


def _streams(spec: Spec, subject: Subject) -> None:
    """Each stream's inputs only arrive behind a slow kernel on that stream."""
    calls = [spec.build(subject.device) for _ in range(2)]
    calls[1]["q"].neg_()
    wanted = [call.reference() for call in calls]
    subject.launch(calls[0])
    late = [[(t, t.clone()) for t in _written_tensors(call)] for call in calls]
    for tensor, _ in late[0] + late[1]:
        tensor.zero_()
    torch.cuda.synchronize(subject.device)
    results = []
    for call, copies in zip(calls, late, strict=True):
        with torch.cuda.stream(torch.cuda.Stream(subject.device)):
            torch.cuda._sleep(_SLOW_CYCLES)
            for tensor, content in copies:
                # An arithmetic kernel, since a plain copy may not be one.
                torch.add(content, 0, out=tensor)
            results.append(subject.launch(call)[0])
    torch.cuda.synchronize(subject.device)
    for result, want in zip(results, wanted, strict=True):
        assert_close(result, want, calls[0].tolerance)


def _threads(subject: Subject) -> None:
    base = Dense((900, 40)).build(subject.device)
    calls = [base.changed(q=base["q"].roll(shift, 1)) for shift in range(4)]
    shared = subject.plan(base).with_scratch(None)
    wanted = [subject.launch(call)[0] for call in calls]
    torch.cuda.synchronize(subject.device)

    def work(call: Call) -> list[Pair]:
        with torch.cuda.stream(torch.cuda.Stream(subject.device)):
            return [subject.launch(call, plan=shared if i % 2 else None)[0] for i in range(100)]

    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(work, calls))
    torch.cuda.synchronize(subject.device)
    for own, want in zip(results, wanted, strict=True):
        for result in own:
            assert_same_bits(result, want, "when threads call at once")


def cases() -> Cases:
    def case(operator: str, name: str, run: Callable[[Subject], float | None]) -> Case:
        return Case(f"{operator}/graphs/{name}", run, 200000, needs_gpu=True)

    yield case("decode", "live-lengths", partial(_live_lengths, Dense))
    yield case("mla_decode", "live-lengths", partial(_live_lengths, Mla))
    yield case("decode", "one-graph-many-mixes", partial(_one_graph_many_mixes, Dense))
    yield case("mla_decode", "one-graph-many-mixes", partial(_one_graph_many_mixes, Mla))
    yield case("decode", "threads", _threads)
    lens = tuple(2500 if i % 97 == 0 else 12 + (61 * i) % 500 for i in range(_CAPTURED_ROWS[-1]))
    requests = lens[: len(lens) // _DRAFTS]
    for spec in (Dense(requests, q_len=_DRAFTS), Mla(requests, q_len=_DRAFTS), Sparse(lens)):
        yield case(spec.operator, "one-plan-many-graphs", partial(_one_plan_many_graphs, spec))
    for spec in (Dense((3000, 40)), Mla((3000, 40)), Sparse((900, 40))):
        yield case(spec.operator, "streams", partial(_streams, spec))
