"""The read floor: a kernel that only reads a case's bytes, timed like everything else."""

import torch
import triton
import triton.language as tl

from xsplit._timing import call_microseconds, cold_layers

_WORDS_AND_WARPS = ((1024, 4), (4096, 4), (8192, 8), (16384, 8))


@triton.jit
def _sum_words(words: tl.tensor, sums: tl.tensor, count: tl.constexpr) -> None:
    block = tl.program_id(0)
    own = tl.load(words + block.to(tl.int64) * count + tl.arange(0, count))
    tl.store(sums + block, tl.sum(own))


def floor_microseconds(size: int) -> float:
    """The best of several block sizes."""
    widest, narrowest = _WORDS_AND_WARPS[-1][0], _WORDS_AND_WARPS[0][0]
    layers, length = cold_layers(size), -(-size // (4 * widest)) * widest
    words = torch.randint(2**30, (layers, length), dtype=torch.int32, device="cuda")
    sums = words.new_empty(length // narrowest)

    def timed(count: int, warps: int) -> float:
        kernel = _sum_words[(length // count,)]
        return call_microseconds(lambda i: kernel(words[i], sums, count, num_warps=warps), layers)

    return min(timed(*config) for config in _WORDS_AND_WARPS)
