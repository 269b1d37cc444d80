"""What the vLLM and SGLang plugins share: refusals, the start-up check and a step's calls."""

import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from logging import Logger
from typing import Any, NoReturn

import torch
from torch import Tensor

import xsplit

ANY_RELEASE = "XSPLIT_ANY_ENGINE_RELEASE"
SHARE_PREFIXES = "XSPLIT_SHARE_PREFIXES"
# Under `per_token` scratch grows with the query tokens, so a prefill is cut into calls this long.
PIECE_ROWS = 256


def refuse(what: str, remedy: str = "Choose another attention backend.") -> NoReturn:
    raise xsplit.BackendError(f"xsplit does not serve {what}. {remedy}")


def refuse_present(features: dict[str, Any]) -> None:
    """Refuses, by their names, the features whose value is true."""
    if present := [name for name, value in features.items() if value]:
        refuse(" or ".join(present))


def require_release(engine: str, version: str, known: Sequence[str]) -> None:
    """Engines change cache layouts and metadata between releases, often with no error to show."""
    is_known = any(re.match(rf"{re.escape(release)}\b", version) for release in known)
    if not is_known and os.environ.get(ANY_RELEASE) != "1":
        refuse(
            f"{engine} {version}",
            f"It knows {' and '.join(known)}. Set {ANY_RELEASE}=1 to try, and check the outputs.",
        )


def policy_for(batch_invariant: bool) -> str | None:
    # `pin` would not do: where a prompt is cut into chunks depends on the rest of the batch.
    return "per_token" if batch_invariant else None


@cache
def announce(log: Logger, shape: Any, policy: str | None, device: str, prefill: str) -> Any:
    """Logs which backend serves `shape`, and gives its plan. Raises if none can."""
    plan = xsplit.plan(shape, max_rows=PIECE_ROWS, policy=policy, device=device)
    if plan.backend == "torch" and device != "cpu":
        refuse(f"{shape} in an engine, as only its slow torch backend takes that on this GPU")
    log.info(
        "xsplit %s serves %s on its %s backend, policy %s; prefill runs on %s",
        xsplit.__version__, shape, plan.backend, plan.policy, prefill,
    )  # fmt: skip
    return plan


@dataclass(frozen=True)
class Requests:
    """The requests of one call. Without `cu_seqlens_q`, each has `max_q_len` queries."""

    rows: slice
    seq_lens: Tensor
    block_table: Tensor
    max_q_len: int
    cu_seqlens_q: Tensor | None = None
    prefixes: dict[Any, xsplit.Prefixes] = field(default_factory=dict)  # by the layers' shape

    def attend(
        self, operator: Callable[..., Any], q: Tensor, *caches: Tensor, out: Tensor, **options: Any
    ) -> Any:
        """Fills these requests' rows of `out`. It and `q` hold the whole step, `[T, H, D]`."""
        q, out = q[self.rows], out[self.rows]
        if self.cu_seqlens_q is not None:
            options.update(cu_seqlens_q=self.cu_seqlens_q, max_q_len=self.max_q_len)
        elif self.max_q_len > 1 or options.get("draft_mask") is not None:
            q, out = (rows.unflatten(0, (-1, self.max_q_len)) for rows in (q, out))
        return operator(q, *caches, self.seq_lens, self.block_table, out=out, **options)


class PrefixFinder:
    """Finds what a step's requests share, once for all layers of a shape."""

    def __init__(self, plans: Iterable[Any], page_size: int, engine_caches_prefixes: bool) -> None:
        """`plans` are those of the layers that can use it, which have no window and no ALiBi."""
        switch = os.environ.get(SHARE_PREFIXES, "1")
        if switch not in ("0", "1"):
            raise xsplit.ArgumentError(f"{SHARE_PREFIXES} must be 0 or 1, got {switch!r}")
        on = engine_caches_prefixes and switch == "1"
        self._shapes = {plan.shape for plan in plans if on and plan.policy == "tuned"}
        self._page_size = page_size
        # A graph reads the result that it was captured with, so later steps refill that.
        self._results: dict[tuple[Any, int, int], xsplit.Prefixes] = {}

    def __call__(self, requests: Requests) -> Requests:
        """Only equal queries are replayed in graphs."""
        batch, found = len(requests.seq_lens), {}
        for shape in self._shapes if batch > 1 else ():
            key, may_replay = (shape, batch, requests.max_q_len), requests.cu_seqlens_q is None
            found[shape] = xsplit.find_prefixes(
                shape,
                requests.seq_lens,
                requests.block_table,
                page_size=self._page_size,
                cu_seqlens_q=requests.cu_seqlens_q,
                max_q_len=requests.max_q_len,
                out=self._results.get(key) if may_replay else None,
            )
            if may_replay:
                self._results[key] = found[shape]
        return replace(requests, prefixes=found)


@dataclass(frozen=True)
class Step:
    """An engine's batch. Request i owns rows `starts[i]` up to `starts[i + 1]`."""

    starts: list[int]
    device_starts: Tensor
    seq_lens: Tensor
    block_table: Tensor

    def longest_query(self, first: int, last: int) -> int:
        return max((self.starts[i + 1] - self.starts[i] for i in range(first, last)), default=0)

    def leading(self, requests: int, rows: int) -> Requests:
        """The first `requests` as one call. It holds only views, so a graph can replay it.

        `rows` counts padding too. Equal queries need no `cu_seqlens_q`, and run faster without.
        """
        q_len = max(self.longest_query(0, requests), 1)
        live = self.starts[requests]
        equal = (
            rows == requests * q_len
            and live % q_len == 0
            and all(self.starts[i] == min(i * q_len, live) for i in range(requests))
        )
        return Requests(
            slice(0, rows),
            self.seq_lens[:requests],
            self.block_table[:requests],
            q_len,
            None if equal else self.device_starts[: requests + 1],
        )

    def pieces(self, first_row: int = 0) -> list[Requests]:
        """The rows from `first_row` on, as calls of at most PIECE_ROWS. Not for graphs."""
        total = self.starts[-1]
        return [
            self._piece(start, min(start + PIECE_ROWS, total))
            for start in range(first_row, total, PIECE_ROWS)
        ]

    def _piece(self, start: int, stop: int) -> Requests:
        first, last = bisect_right(self.starts, start) - 1, bisect_left(self.starts, stop)
        bounds = self.device_starts[first : last + 1]
        # A request that goes on past the piece ends, for this call, where the piece does.
        later = torch.clamp(bounds[1:] - stop, min=0)
        return Requests(
            slice(start, stop),
            self.seq_lens[first:last] - later,
            self.block_table[first:last],
            min(self.longest_query(first, last), stop - start),
            bounds.clamp(start, stop) - start,
        )
