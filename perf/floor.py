"""The read floor: a kernel that only reads a case's bytes, timed like everything else."""

import torch
import triton
import triton.language as tl

from xsplit._runtime.timing import Replay, cold_layers, rotation

_WORDS_AND_WARPS = ((1024, 4), (4096, 4), (8192, 8), (16384, 8))


@triton.jit
def _read_words(words: tl.tensor, largest: tl.tensor, count: tl.constexpr) -> None:
    block = tl.program_id(0)
    own = tl.load(words + block.to(tl.int64) * count + tl.arange(0, count))
    tl.store(largest + block, tl.max(own))


def read_floor(size: int, device: torch.device) -> Replay:
    """The best of several block sizes."""
    widest, narrowest = _WORDS_AND_WARPS[-1][0], _WORDS_AND_WARPS[0][0]
    layers, length = cold_layers(size), -(-size // (4 * widest)) * widest
    words = torch.randint(2**30, (layers, length), dtype=torch.int32, device=device)
    largest = words.new_empty(length // narrowest)

    def captured(count: int, warps: int) -> Replay:
        kernel = _read_words[(length // count,)]
        return rotation(lambda i: kernel(words[i], largest, count, num_warps=warps), layers)

    return min((captured(*config) for config in _WORDS_AND_WARPS), key=Replay.microseconds)
