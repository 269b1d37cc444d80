"""The backend under test, and the cases that are put to it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _api
from .._planning.plan import Plan, layout_for
from .._planning.policies import POLICIES
from .._runtime import dispatch, plans
from .._runtime.trace import CallRecord, trace
from .compare import GateFailure, Pair, Tolerance, assert_close, assert_same_bits, require
from .inputs import Call

Setting = dict[str, Any]
EVERY_POLICY: tuple[Setting, ...] = tuple({"policy": policy} for policy in POLICIES)
EVERY_SETTING = EVERY_POLICY + tuple({"policy": "tuned", "num_splits": n} for n in (1, 2, 7, 256))
_NEVER_PAYS = 1e9
_WIDEST_RING_BYTES = 128 << 10
_FENCE = 8  # elements on each side of a row of out


class Outcome(NamedTuple):
    out: Tensor
    lse: Tensor
    splits: list[int]  # of each query token that a request owns
    spread: bool  # whether a folding kernel spread its tiles

    @property
    def pair(self) -> Pair:
        return self.out, self.lse


class FencedOut:
    """An `out` of NaN for a call, with more NaN on both sides of each row."""

    def __init__(self, call: Call) -> None:
        problem, given = call.checked()
        width = problem.shape.value_dim + 2 * _FENCE
        self._room = given.q.new_full((*given.q.shape[:-1], width), math.nan)
        self.inside = self._room[..., _FENCE:-_FENCE]

    def require_intact(self) -> None:
        fences = torch.stack([self._room[..., :_FENCE], self._room[..., -_FENCE:]])
        require(fences.isnan().all(), "bytes around out were overwritten")


@dataclass(frozen=True)
class Subject:
    backend: str
    device: torch.device
    settings: tuple[Setting, ...] = EVERY_SETTING  # each exact and random case runs under all
    heights: tuple[int, ...] = ()  # if any, its plans keep only the kernels of these rows

    def briefly(self) -> "Subject":
        """Under fewer forced split counts, for cases that are many and not about splitting."""
        kept = (s for s in self.settings if s.get("num_splits") not in (2, 256))
        return replace(self, settings=tuple(kept))

    def plan(
        self, call: Call, max_rows: int | None = None, crowded: bool = False, **setting: Any
    ) -> Plan:
        """A plan that just fits the call, on scratch that is full of NaN.

        A `crowded` one runs as it would in a full batch: on the tall kernel, and never spread.
        """
        problem, _ = call.checked()
        made = plans.plan(
            problem.shape,
            max_rows=max_rows or max(1, problem.tokens),
            max_seq_len=max(1, problem.max_keys + problem.max_extra_keys),
            device=self.device,
            backend=self.backend,
            **setting,
        )
        if self.heights:
            made = replace(made, kernels=tuple(k for k in made.kernels if k.rows in self.heights))
        if crowded:
            first = made._kernel_for(1 if problem.ragged else problem.max_q_len)
            tall = [
                kernel
                for kernel in made.kernels
                if kernel.rows >= first.rows or kernel.family != first.family
            ]
            made = replace(made, kernels=tuple(replace(k, spread_cost=_NEVER_PAYS) for k in tall))
        dirty = torch.full([made.scratch_bytes], 0xFF, dtype=torch.uint8, device=self.device)
        return made.with_scratch(dirty)

    def launch(self, call: Call, **common: Any) -> tuple[Pair, CallRecord]:
        """One call, seen to run on this backend. It does not synchronise."""
        with trace() as records:
            operator = getattr(_api, call.operator)
            result = operator(**call.arguments, return_lse=True, backend=self.backend, **common)
        served = [record.backend for record in records]
        require(served == [self.backend], f"it was served by {served}, not {self.backend!r}")
        return result, records[0]

    def run(self, call: Call, **setting: Any) -> Outcome:
        """One call into a fenced `out` of NaN. Its splits must be those that the host predicts."""
        problem, _ = call.checked()
        plan, fenced = self.plan(call, **setting), FencedOut(call)
        (out, lse), record = self.launch(call, plan=plan, out=fenced.inside)
        fenced.require_intact()

        layout = layout_for(plan, problem)
        requests = call.requests()
        passes = [each for each in layout.passes(problem, requests) if each.tokens]
        passes.sort(key=lambda each: each.tokens.start)
        predicted = [len(each.splits) for each in passes for _ in each.tokens]
        recorded = record.splits()
        made = [recorded[token] for request in requests for token in request.tokens]
        require(
            made == predicted, f"it made {made[:16]} splits; the schedule says {predicted[:16]}"
        )
        if may_spread := [each for each in passes if each.route.spread_limit]:
            assert plan.scratch is not None
            places = plan.scratch[layout.scratch.place_offset :][: 4 * problem.batch]
            seen = (places.view(torch.int32) >= 0).tolist()
            agree = all(seen[each.request] == bool(each.spread) for each in may_spread)
            require(agree, "it did not spread the tiles that the schedule says")
        return Outcome(out, lse, made, any(each.spread for each in passes))

    def require_same_when_crowded(self, call: Call, outcome: Outcome, **setting: Any) -> None:
        """Spreading a call's tiles must change no bit."""
        if outcome.spread:
            crowded = self.run(call, crowded=True, **setting)
            require(not crowded.spread, "a crowded call was spread")
            assert_same_bits(crowded.pair, outcome.pair, "when its tiles are not spread")

    def under_each_setting(self, call: Call, check: Callable[[Outcome], object]) -> None:
        for setting in self.settings:
            try:
                outcome = self.run(call, **setting)
                check(outcome)
                self.require_same_when_crowded(call, outcome, **setting)
            except GateFailure as failure:
                raise GateFailure(f"with {setting}: {failure}") from failure

    def against_reference(self, call: Call, tolerance: Tolerance | None = None) -> float:
        """The largest relative error under any setting."""
        want, bounds, errors = call.reference(), tolerance or call.tolerance, []
        self.under_each_setting(
            call, lambda got: errors.append(assert_close(got.pair, want, bounds))
        )
        return max(errors)


@dataclass(frozen=True)
class Case:
    name: str  # "operator/kind/detail"
    run: Callable[[Subject], float | None]  # returns the error, where it measures one
    size: int = 0  # keys times KV heads of its largest call
    backends: tuple[str, ...] | None = None  # that must serve it; None is all
    needs_gpu: bool = False
    widest: bool = False  # it has 16-bit keys and values of width 512

    def skip_reason(self, subject: Subject) -> str | None:
        if self.backends and subject.backend not in self.backends:
            return f"only for {' and '.join(self.backends)}"
        if self.needs_gpu and subject.device.type != "cuda":
            return "needs a GPU"
        if self.needs_gpu and subject.backend == "torch":
            return "only for compiled kernels"
        if self.widest and subject.backend == "cuda":
            target = dispatch.backend_on(subject.backend, subject.device).target
            if target.block_shared_bytes < _WIDEST_RING_BYTES:
                return "its keys do not fit this GPU's shared memory"
        return None


Cases = Iterator[Case]
PORTABLE = ("triton", "torch")
NOT_ON_HIP = (*PORTABLE, "cuda")
