"""Decode in place from vLLM's cache: `[blocks, Hkv, P, 2 * D]`, K then V in the last axis."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import xsplit

BLOCKS, KV_HEADS, PAGE, DIM, Q_HEADS, LAYERS = 128, 2, 16, 128, 8, 2


def attend(q: Tensor, kv_cache: Tensor, decode: Callable = xsplit.decode, **batch: Any) -> Tensor:
    """One layer's attention. Every step below is a view, whatever the cache's physical order."""
    if kv_cache.dtype == torch.uint8:
        kv_cache = kv_cache.view(torch.float8_e4m3fn)
    k_cache, v_cache = kv_cache.transpose(1, 2).chunk(2, dim=-1)
    return decode(q, k_cache, v_cache, **batch)


def allocate(order: str, dtype: torch.dtype, device: str) -> Tensor:
    """The last layer of a cache stored in `order`: Layers, Blocks, Heads and tokeNs."""
    sizes = {"L": LAYERS, "B": BLOCKS, "H": KV_HEADS, "N": PAGE}
    stored = torch.randn(*(sizes[axis] for axis in order), 2 * DIM, device=device)
    stored.select(order.index("B"), 0).fill_(torch.nan)  # block 0 is padding, and is never read
    stored = stored.to(dtype)
    stored = stored.view(torch.uint8) if dtype.itemsize == 1 else stored
    return stored.permute(*map(order.index, "LBHN"), 4)[-1]


def run(device: str) -> Iterator[tuple[str, Tensor, Tensor]]:
    # Three live requests, one of them verifying drafts, and a padded row with no keys or queries.
    seq_lens = torch.tensor([600, 17, 333, 0], dtype=torch.int32, device=device)
    query_start_loc = torch.tensor([0, 1, 2, 6, 6], dtype=torch.int32, device=device)
    block_table = torch.zeros(4, 40, dtype=torch.int32, device=device)
    block_table[:3] = 1 + torch.randperm(BLOCKS - 1, device=device)[:120].view(3, 40)
    q = torch.randn(6, Q_HEADS, DIM, dtype=torch.bfloat16, device=device)
    batch = {
        "seq_lens": seq_lens,
        "block_table": block_table,
        "cu_seqlens_q": query_start_loc,
        "max_q_len": 4,
    }
    scale = torch.tensor(0.5, device=device)
    for order in ("LBHN", "LBNH", "LHBN", "BLHN", "BLNH", "BHLN"):
        for dtype, scales in (
            (torch.bfloat16, {}),
            (torch.float8_e4m3fn, {"k_scale": scale, "v_scale": scale}),
        ):
            kv_cache = allocate(order, dtype, device)
            out = attend(q, kv_cache, **batch, **scales)
            expected = attend(q, kv_cache, xsplit.reference.decode, **batch, **scales)
            yield f"{order} {dtype}", out, expected


if __name__ == "__main__":
    for name, out, expected in run("cuda" if torch.cuda.is_available() else "cpu"):
        print(f"{name}: relative error {(out - expected).norm() / expected.norm():.1e}")
