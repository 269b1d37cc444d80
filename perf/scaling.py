"""Studies of batches at the ends of the range: long queries, many requests, long requests."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import xsplit
from xsplit._gate import Call
from xsplit._planning.policies import POLICIES
from xsplit._runtime.timing import call_microseconds

from . import gpu
from .case import Case, engine_case, gqa_shape
from .isolation import Attempt, Job, Record
from .suite import LLAMA8, MLA16, MLA128, QWEN3
from .workload import Workload

Study = Iterator[tuple[str, Job]]  # each job gives figures by name

_DECODES, _DECODE_KEYS = 63, 2048
_CHUNKS = (256, 512, 1024, 4096)
_BATCHES, _TINY_KEYS = (10_000, 32_768, 32_769, 100_000), 32
_LONG_KEYS = 2**20
_PLANNED_ROWS = 8192
_NEW_BATCHES = 100


def _requests(call: Call, case: Case, chosen: slice) -> Call:
    """Some requests of an engine's batch, as a call of their own."""
    first, q_lens = sum(case.q_lens[: chosen.start]), case.q_lens[chosen]
    return call.changed(
        q=call["q"][first : first + sum(q_lens)],
        seq_lens=call["seq_lens"][chosen],
        block_table=call["block_table"][chosen],
        cu_seqlens_q=call["cu_seqlens_q"][chosen.start : chosen.stop + 1] - first,
        max_q_len=max(q_lens),
    )


def _together_and_apart(case: Case, policy: str, _: Attempt) -> Record:
    w = Workload(case)
    parts = (slice(0, _DECODES), slice(_DECODES, _DECODES + 1))
    halves = [[_requests(call, case, part) for part in parts] for call in w.calls]

    def in_two_calls(layer: int) -> object:
        return [xsplit.decode(**call.arguments, policy=policy) for call in halves[layer]]

    together = call_microseconds(w.xsplit(policy=policy), w.layers)
    apart = call_microseconds(in_two_calls, w.layers)
    ratio = round(together / apart, 2)
    return {"together": round(together, 1), "apart": round(apart, 1), "ratio": ratio}


def together_and_apart() -> Study:
    for chunk in _CHUNKS:
        runs = (_DECODES, _DECODE_KEYS, 1), (1, _DECODE_KEYS + chunk, chunk)
        for policy in ("tuned", "pin"):
            case = engine_case("", LLAMA8, *runs)
            yield f"{chunk}, {policy}", partial(_together_and_apart, case, policy)


def _by_policy(case: Case, factor: float, attempt: Attempt) -> Record:
    w = Workload(case)
    steps = {p: partial(call_microseconds, w.xsplit(policy=p), w.layers) for p in POLICIES}
    return {p: round(us * factor, 1) for p, step in steps.items() if (us := attempt(p, step))}


def large_batches() -> Study:
    """Nanoseconds a request."""
    for batch in _BATCHES:
        case = Case("", gqa_shape(8, 1), (_TINY_KEYS,) * batch)
        yield str(batch), partial(_by_policy, case, 1e3 / batch)


def long_request() -> Study:
    for name, shape in (("qwen3", QWEN3), ("mla-h16", MLA16), ("mla-h128", MLA128)):
        yield name, partial(_by_policy, Case("", shape, (_LONG_KEYS,)), 1)


def _scratch(shape: xsplit.GqaShape | xsplit.MlaShape, _: Attempt) -> Record:
    plan = partial(
        xsplit.plan, shape, max_rows=_PLANNED_ROWS, max_seq_len=_LONG_KEYS, device=gpu.current()
    )
    return {policy: round(plan(policy=policy).scratch_bytes / 2**20) for policy in POLICIES}


def scratch() -> Study:
    """MiB."""
    for name, shape in (("llama8", LLAMA8), ("mla-h16", MLA16), ("mla-h128", MLA128)):
        yield name, partial(_scratch, shape)


def _new_sizes(shape: xsplit.GqaShape | xsplit.MlaShape, _: Attempt) -> Record:
    """The host's time for a call, in the median of many sizes."""
    case = engine_case("", shape, (_NEW_BATCHES, _DECODE_KEYS, 1))
    whole = Workload(case).calls[0]
    attend, table = getattr(xsplit, whole.operator), whole["block_table"]
    batches = [_requests(whole, case, slice(0, batch)) for batch in range(1, _NEW_BATCHES)]
    widths = [whole.changed(block_table=table[:, :-cut]) for cut in range(1, _NEW_BATCHES)]

    def median(calls: list[Call], max_rows: int, wait: Callable[[], object]) -> float:
        plan = xsplit.plan(shape, max_rows=max_rows, device=gpu.current())
        attend(**whole.arguments, plan=plan)
        samples = []
        for call in calls:
            wait()
            began = time.perf_counter()
            attend(**call.arguments, plan=plan)
            samples.append(time.perf_counter() - began)
        return round(1e6 * statistics.median(samples), 1)

    columns = {
        "new batch size": (batches, lambda: None),
        "new table width": (widths, lambda: None),
        "known sizes": ([whole] * len(batches), lambda: None),
        "new batch size, after a wait": (batches, gpu.wait),
    }
    # Each has a plan of another capacity, to which all sizes are new.
    own = enumerate(columns.items(), _NEW_BATCHES)
    return {name: median(calls, max_rows, wait) for max_rows, (name, (calls, wait)) in own}


def new_batch_size() -> Study:
    for name, shape in (("llama8", LLAMA8), ("mla-h16", MLA16), ("mla-h128", MLA128)):
        yield name, partial(_new_sizes, shape)


STUDIES = (together_and_apart, large_batches, long_request, scratch, new_batch_size)
