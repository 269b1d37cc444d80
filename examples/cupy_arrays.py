"""CuPy arrays in, CuPy arrays out, with no copy, on CuPy's current stream. Needs a GPU."""

from collections.abc import Iterator

import cupy
import numpy
import torch
from torch import Tensor

import xsplit


def run() -> Iterator[tuple[str, Tensor, Tensor]]:
    dice = numpy.random.default_rng(0)
    on_host = (
        dice.standard_normal((2, 8, 128)).astype("float16"),  # q
        dice.standard_normal((128, 16, 2, 128)).astype("float16"),  # k_cache
        dice.standard_normal((128, 16, 2, 128)).astype("float16"),  # v_cache
        numpy.array([1000, 37]),  # seq_lens
        dice.permutation(128).reshape(2, 64),  # block_table
    )
    with cupy.cuda.Stream(non_blocking=True):
        out = xsplit.decode(*map(cupy.asarray, on_host))
        result = out.get()
    expected = xsplit.reference.decode(*map(torch.from_numpy, on_host))
    yield f"{type(out).__module__}.{type(out).__name__}", torch.from_numpy(result), expected


if __name__ == "__main__":
    for name, out, expected in run():
        print(f"{name}: relative error {(out - expected).norm() / expected.norm():.1e}")
