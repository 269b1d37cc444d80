"""A layer's whole step: from a projection's output, rotate, append and attend."""

from collections.abc import Callable
from typing import Any

import torch

import xsplit
from xsplit._runtime.timing import Timer, rotation

from .case import Case
from .workload import Contender, Workload

_ROTARY_BASE = 1e6


class Step(Workload):
    """Its calls attend to what `write` stores, which is the same at every step."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        shape, batch, q_len = case.shape, len(case.lens), case.max_q_len
        heads = (shape.q_heads, shape.kv_heads, shape.kv_heads)
        self._source = self._normal(batch * q_len * sum(heads), shape.head_dim)
        self._projected = torch.empty_like(self._source)
        # Each part is contiguous, as some rivals need q to be.
        parts = self._projected.split([batch * q_len * n for n in heads])
        self.q, self._k, self._v = (part.view(batch, q_len, -1, shape.head_dim) for part in parts)
        self.calls = [call.changed(q=self.q) for call in self.calls]
        self._pages, self._before = self.calls[0]["block_table"], self.calls[0]["seq_lens"] - q_len
        positions = self._before[:, None] + torch.arange(q_len, device=self.device)
        pages = self._pages.gather(1, positions // self.page)
        self._positions = positions.flatten()
        self._slots = (pages * self.page + positions % self.page).flatten()
        speeds = _ROTARY_BASE ** -(torch.arange(0, shape.head_dim, 2) / shape.head_dim)
        angles = torch.outer(torch.arange(max(case.lens)), speeds).to(self.device)
        self._cos, self._sin = angles.cos().bfloat16(), angles.sin().bfloat16()
        self._rotary = xsplit.Rotary(torch.cat([self._cos, self._sin], 1))
        for layer in range(self.layers):
            self.write(layer)
        _ = self.expected  # is kept from now, while q is rotated

    def _project(self) -> None:
        """Stands for the projection: an ordinary kernel, which no launch overlaps."""
        torch.neg(self._source, out=self._projected)

    def write(self, layer: int) -> None:
        self._project()
        q, k, v = (part.flatten(0, 1) for part in (self.q, self._k, self._v))
        caches, positions = self.paged[layer % self.layers], self._positions
        xsplit.write_kv(*caches, k, v, self._slots, rotary=self._rotary, positions=positions, q=q)

    def capture(self, attend: Callable[[int], object], layers: int) -> Timer:
        def step(layer: int) -> None:
            self.write(layer)
            attend(layer)

        return rotation(step, layers)

    def _appending(self, function: Callable[..., Any], caches: Any, **options: Any) -> Contender:
        options |= {"k": self._k, "v": self._v, "rotary_cos": self._cos, "rotary_sin": self._sin}
        options |= {"cache_seqlens": self._before, "causal": True, "rotary_interleaved": False}

        def run(layer: int) -> Any:
            self._project()
            return function(self.q, *caches[layer], **options)

        return run

    def drop_in(self, num_splits: int | None) -> Contender:
        function = xsplit.compat.flash_attn_with_kvcache
        return self._appending(
            function, self.paged, block_table=self._pages, num_splits=num_splits or 0
        )

    def flash_attention_3(self) -> Contender:
        """With its own append and rotation, on an unpaged copy. The lengths must be equal."""
        import fa3_fwd_interface as fa3

        caches = [[t.unflatten(0, (len(self.q), -1)) for t in pair] for pair in self.unpaged]
        return self._appending(fa3.flash_attn_with_kvcache, caches)
