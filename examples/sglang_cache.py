"""Decode in place from SGLang's token pools, which are caches with one token a page."""

from collections.abc import Iterator

import torch
from torch import Tensor

import xsplit

SLOTS, KV_HEADS, DIM, Q_HEADS = 2048, 2, 128, 16


def run(device: str) -> Iterator[tuple[str, Tensor, Tensor]]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    # The last row is padding, which SGLang gives one token.
    kv_indptr = torch.tensor([0, 900, 905, 1500, 1501], dtype=torch.int32, device=device)
    kv_indices = torch.randperm(SLOTS, device=device)[:1501]
    seq_lens = kv_indptr.diff()

    k_buffer, v_buffer = random(SLOTS, KV_HEADS, DIM), random(SLOTS, KV_HEADS, DIM)
    inputs = (random(4, Q_HEADS, DIM), k_buffer[:, None], v_buffer[:, None], seq_lens, kv_indices)
    out = xsplit.decode(*inputs, page_indptr=kv_indptr)
    yield "grouped heads", out, xsplit.reference.decode(*inputs, page_indptr=kv_indptr)

    # The latent pool, [slots, 1, 576], already has the shape [pages, P, 576].
    inputs = (random(4, Q_HEADS, 576), random(SLOTS, 1, 576), seq_lens, kv_indices)
    out = xsplit.mla_decode(*inputs, page_indptr=kv_indptr)
    yield "latent", out, xsplit.reference.mla_decode(*inputs, page_indptr=kv_indptr)


if __name__ == "__main__":
    for name, out, expected in run("cuda" if torch.cuda.is_available() else "cpu"):
        print(f"{name}: relative error {(out - expected).norm() / expected.norm():.1e}")
