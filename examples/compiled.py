"""A decode step under torch.compile: one graph for every batch size, and CUDA graphs on a GPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

import xsplit


def run(device: str) -> Iterator[tuple[str, Tensor, Tensor]]:
    k_cache, v_cache = torch.randn(2, 256, 16, 2, 128, dtype=torch.bfloat16, device=device)
    for cache in (k_cache, v_cache):
        # Otherwise "reduce-overhead" would copy the cache before each replay.
        torch._dynamo.mark_static_address(cache)
    plan = xsplit.plan(xsplit.GqaShape(8, 2, 128, torch.bfloat16), max_rows=8, device=device)

    @torch.compile(fullgraph=True, dynamic=True, mode="reduce-overhead")
    def step(q: Tensor, seq_lens: Tensor, block_table: Tensor) -> Tensor:
        return xsplit.decode(q, k_cache, v_cache, seq_lens, block_table, plan=plan)

    # A batch size is warmed up on its first call, captured on its second, and then replayed.
    for batch in (3, 3, 3, 3, 5, 5, 5, 3):
        q = torch.randn(batch, 8, 128, dtype=torch.bfloat16, device=device)
        seq_lens = torch.randint(1, 64 * 16, (batch,), device=device)
        block_table = torch.randint(256, (batch, 64), device=device)
        out = step(q, seq_lens, block_table).clone()  # the next replay writes over its result
        expected = xsplit.reference.decode(q, k_cache, v_cache, seq_lens, block_table)
        yield f"lengths {seq_lens.tolist()}", out, expected


if __name__ == "__main__":
    for name, out, expected in run("cuda" if torch.cuda.is_available() else "cpu"):
        print(f"{name}: relative error {(out - expected).norm() / expected.norm():.1e}")
