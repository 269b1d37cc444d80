"""Times calls as they run in an engine, where a projection comes before each.

It empties L2, and no launch of attention overlaps it. Its own time is taken off.
"""

from collections.abc import Callable

import torch
from torch.nn.functional import linear

from xsplit._runtime.timing import Capture, Timer, rotation

from . import PerfError

_TOKENS, _HIDDEN, _OUTPUTS = 8, 4096, 14336  # the up-projection of an 8B model, 117 MB


class _Difference:
    def __init__(self, both: Timer, alone: Timer) -> None:
        self._both, self._alone = both, alone

    def microseconds(self) -> float:
        """The two are timed back to back, so that drift in the clocks cancels."""
        us = self._both.microseconds() - self._alone.microseconds()
        if us <= 0:
            raise PerfError("its time is lost in the noise of the projection's")
        return us


def after_projections(device: torch.device) -> Capture:
    x, weights = (
        torch.randn(rows, _HIDDEN, dtype=torch.bfloat16, device=device)
        for rows in (_TOKENS, _OUTPUTS)
    )
    # By the count of layers: a graph's launch is shared among its calls, so theirs must be as many.
    alone: dict[int, Timer] = {}

    def capture(call: Callable[[int], object], layers: int) -> Timer:
        if layers not in alone:
            alone[layers] = rotation(lambda _: linear(x, weights), layers)
        both = rotation(lambda layer: (linear(x, weights), call(layer)), layers)
        return _Difference(both, alone[layers])

    return capture
