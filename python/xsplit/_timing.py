"""Times GPU work by replaying a graph, so that launch gaps on the host do not count."""

import statistics
from collections.abc import Callable

import torch

COLD_BYTES = 256 << 20  # several times any L2
_FEWEST_CALLS = 16
_MOST_LAYERS = 256
_WARM_REPLAYS, _TIMED_REPLAYS = 3, 9


def cold_layers(layer_bytes: int) -> int:
    """How many copies of a cache to rotate over, so that each call finds L2 cold."""
    return max(2, min(_MOST_LAYERS, -(-COLD_BYTES // layer_bytes)))


def replay_microseconds(work: Callable[[], object]) -> float:
    """The median time of a graph of `work`, which must have run before."""
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph(), which collects garbage and empties the allocator at every capture.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    samples = []
    for _ in range(_WARM_REPLAYS + _TIMED_REPLAYS):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(1e3 * begin.elapsed_time(end))
    return statistics.median(samples[_WARM_REPLAYS:])


def call_microseconds(call: Callable[[int], object], layers: int) -> float:
    """The time of one `call(layer)`, in a graph that rotates over the layers."""
    calls = layers * -(-_FEWEST_CALLS // layers)
    call(0), call(1)

    def work() -> None:
        for i in range(calls):
            call(i % layers)

    return replay_microseconds(work) / calls
