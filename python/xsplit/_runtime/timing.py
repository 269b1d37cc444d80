"""Times GPU work by replaying a graph, so that launch gaps on the host do not count."""

import statistics
from collections.abc import Callable
from typing import Protocol

import torch

COLD_BYTES = 256 << 20  # several times any L2
_FEWEST_CALLS = 16
_MOST_LAYERS = 256
_FEWEST_REPLAYS, _MOST_REPLAYS = 4, 12
_ENOUGH_MICROSECONDS = 30_000  # long graphs vary less, and need fewer replays


class Timer(Protocol):
    def microseconds(self) -> float: ...


Capture = Callable[[Callable[[int], object], int], Timer]  # of a call, and its count of layers


def cold_layers(layer_bytes: int) -> int:
    """How many copies of a cache to rotate over, so that each call finds L2 cold."""
    return max(2, min(_MOST_LAYERS, -(-COLD_BYTES // layer_bytes)))


class Replay:
    """A graph of `work`, which makes `calls` calls and must have run before."""

    def __init__(self, work: Callable[[], object], calls: int = 1) -> None:
        # Holding the work keeps alive the tensors that the graph reads.
        self._work, self._calls = work, calls
        self._graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph(), which empties the allocator at every capture.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin()
            try:
                work()
            finally:
                self._graph.capture_end()
        torch.cuda.synchronize()

    def microseconds(self) -> float:
        """Of one call, in the median replay. The first quarter of the replays only warm up."""
        samples: list[float] = []
        while len(samples) < _MOST_REPLAYS:
            begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            begin.record()
            self._graph.replay()
            end.record()
            end.synchronize()
            samples.append(1e3 * begin.elapsed_time(end))
            if len(samples) >= _FEWEST_REPLAYS and sum(samples[1:]) > _ENOUGH_MICROSECONDS:
                break
        return statistics.median(samples[len(samples) // 4 :]) / self._calls


def rotation(call: Callable[[int], object], layers: int) -> Replay:
    """A graph of `call(layer)` that goes round the layers."""
    calls = layers * -(-_FEWEST_CALLS // layers)
    call(0), call(1)

    def work() -> None:
        for i in range(calls):
            call(i % layers)

    return Replay(work, calls)


def call_microseconds(call: Callable[[int], object], layers: int) -> float:
    return rotation(call, layers).microseconds()
