"""A small engine loop: requests come and go, and verify drafts, on one plan and a few CUDA graphs.

Random numbers stand in for the model. Without a GPU the same steps run eagerly.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

import xsplit

SHAPE = xsplit.GqaShape(q_heads=8, kv_heads=2, head_dim=128, dtype=torch.bfloat16)
MAX_SEQS, DRAFT_TOKENS, PAGE, MAX_PAGES = 4, 3, 16, 64
MAX_ROWS = MAX_SEQS * (1 + DRAFT_TOKENS)
GRAPH_ROWS = (4, 8, MAX_ROWS)


@dataclass
class Request:
    length: int
    stop_at: int
    pages: list[int] = field(default_factory=list)


class Engine:
    def __init__(self, device: str) -> None:
        self.plan = xsplit.plan(
            SHAPE, max_rows=MAX_ROWS, max_seq_len=MAX_PAGES * PAGE, device=device
        )
        self.free_pages = list(range(1, 1 + MAX_SEQS * MAX_PAGES))  # page 0 takes padded writes
        floats = partial(torch.randn, dtype=SHAPE.dtype, device=device)
        integers = partial(torch.zeros, dtype=torch.int32, device=device)
        # The cache starts random, as if every prompt had been prefilled.
        self.cache = floats(2, 1 + len(self.free_pages), PAGE, SHAPE.kv_heads, SHAPE.head_dim)
        # A graph reads these addresses on every replay, so steps refill them in place.
        self.q = floats(MAX_ROWS, SHAPE.q_heads, SHAPE.head_dim)
        self.new_kv = floats(2, MAX_ROWS, SHAPE.kv_heads, SHAPE.head_dim)
        self.out = torch.empty_like(self.q)
        self.slots, self.cu_seqlens_q = integers(MAX_ROWS), integers(MAX_SEQS + 1)
        self.seq_lens, self.block_table = integers(MAX_SEQS), integers(MAX_SEQS, MAX_PAGES)
        self.steps = {rows: self._capture(rows) for rows in GRAPH_ROWS}

    def attend(self, decode: Callable[..., Tensor], rows: int, **options: object) -> Tensor:
        return decode(
            self.q[:rows], *self.cache, self.seq_lens, self.block_table,
            cu_seqlens_q=self.cu_seqlens_q, max_q_len=1 + DRAFT_TOKENS, **options,
        )  # fmt: skip

    def _layer(self, rows: int) -> None:
        self.cache.flatten(1, 2)[:, self.slots[:rows]] = self.new_kv[:, :rows]
        self.attend(xsplit.decode, rows, out=self.out[:rows], plan=self.plan)

    def _capture(self, rows: int) -> Callable[[], None]:
        if not self.q.is_cuda:
            return partial(self._layer, rows)
        # Every length is still 0. Splits follow the live lengths, so one graph serves them all.
        self._layer(rows)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._layer(rows)
        return graph.replay

    def step(self, running: list[Request], q_lens: list[int]) -> Tensor:
        """Appends `q_lens` tokens to the requests, and gives their attention."""
        slots = []
        for request, q_len in zip(running, q_lens, strict=True):
            request.length += q_len
            while len(request.pages) * PAGE < request.length:
                request.pages.append(self.free_pages.pop())
            new = range(request.length - q_len, request.length)
            slots += [request.pages[at // PAGE] * PAGE + at % PAGE for at in new]
        idle = [0] * (MAX_SEQS - len(running))  # an idle row has no keys and no queries
        _refill(self.slots, slots)
        _refill(self.seq_lens, [request.length for request in running])
        _refill(self.cu_seqlens_q, list(accumulate(q_lens + idle, initial=0)))
        for row, request in enumerate(running):
            _refill(self.block_table[row], request.pages)
        self.q.normal_()
        self.new_kv.normal_()
        self.steps[min(rows for rows in GRAPH_ROWS if rows >= len(slots))]()
        return self.out[: len(slots)]


def _refill(buffer: Tensor, values: list[int]) -> None:
    buffer.copy_(torch.tensor(values + [0] * (len(buffer) - len(values))))


def run(device: str) -> Iterator[tuple[str, Tensor, Tensor]]:
    dice, engine = random.Random(0), Engine(device)
    waiting = [Request(n, n + dice.randint(3, 12)) for n in (900, 5, 300, 64, 700, 15, 1000)]
    running: list[Request] = []
    while waiting or running:
        while waiting and len(running) < MAX_SEQS:
            running.append(waiting.pop())
        q_lens = [1 + dice.randint(0, DRAFT_TOKENS) for _ in running]
        out = engine.step(running, q_lens)
        name = f"lengths {[request.length for request in running]}, queries {q_lens}"
        yield name, out.clone(), engine.attend(xsplit.reference.decode, len(out))
        for request, q_len in zip(running, q_lens, strict=True):
            request.length -= dice.randrange(q_len)  # rejected drafts are simply written over
            if request.length >= request.stop_at:
                engine.free_pages += request.pages
        running = [request for request in running if request.length < request.stop_at]


if __name__ == "__main__":
    for name, out, expected in run("cuda" if torch.cuda.is_available() else "cpu"):
        print(f"{name}: relative error {(out - expected).norm() / expected.norm():.1e}")
