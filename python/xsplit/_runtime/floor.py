"""The read floor: a kernel that only reads a case's bytes, timed like everything else."""

import torch
import triton
import triton.language as tl

from .timing import Capture, Timer, cold_layers

_WORDS_AND_WARPS = ((1024, 4), (4096, 4), (8192, 8), (16384, 8))


@triton.jit
def _read_words(words: tl.tensor, largest: tl.tensor, count: tl.constexpr) -> None:
    block = tl.program_id(0)
    own = tl.load(words + block.to(tl.int64) * count + tl.arange(0, count))
    tl.store(largest + block, tl.max(own))


def read_floor(size: int, device: torch.device, capture: Capture) -> Timer:
    """The best of several block sizes."""
    widest, narrowest = _WORDS_AND_WARPS[-1][0], _WORDS_AND_WARPS[0][0]
    layers, length = cold_layers(size), -(-size // (4 * widest)) * widest
    words = torch.randint(2**30, (layers, length), dtype=torch.int32, device=device)
    largest = words.new_empty(length // narrowest)

    def captured(count: int, warps: int) -> Timer:
        kernel = _read_words[(length // count,)]
        return capture(lambda i: kernel(words[i], largest, count, num_warps=warps), layers)

    timers = (captured(*config) for config in _WORDS_AND_WARPS)
    return min(timers, key=lambda timer: timer.microseconds())
