"""SGLang's KV pools, behind the calls that differ between its releases."""

from typing import Any

from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor

from .._serving import refuse, refuse_present

# Subclasses pack or place their tokens otherwise.
_PLAIN_POOLS = (memory_pool.MHATokenToKVPool, memory_pool.MLATokenToKVPool)


class Cache:
    def __init__(self, runner: Any) -> None:
        self.pool = pool = runner.token_to_kv_pool
        self.page_size: int = runner.page_size
        self._runner_ids = getattr(runner, "runner_ids", None)
        self._router = getattr(pool, "layer_router", None)
        # A pool of their own keeps window layers' tokens, under other slots.
        self.has_window_pool = type(pool) is SWAKVPool
        for part in (pool.full_kv_pool, pool.swa_kv_pool) if self.has_window_pool else (pool,):
            if type(part) not in _PLAIN_POOLS:
                refuse(f"SGLang's {type(part).__name__}")
            refuse_present(
                {
                    "a block-scaled cache": getattr(part, "is_quantized_kv_cache", False),
                    "unified memory": self._runner_ids and self._runner_ids.is_translating,
                }
            )

    def in_window_pool(self, layer: Any) -> bool:
        return self.has_window_pool and self.pool.layers_mapping[layer.layer_id][1]

    def window_slots(self, slots: Tensor) -> Tensor:
        return self.pool.translate_loc_from_full_to_swa(slots)

    def width(self, layer: Any) -> int:
        return self.read(layer)[0].shape[-1]

    def read(self, layer: Any) -> tuple[Tensor, Tensor]:
        """The layer's keys and values, `[pages, P, Hkv, D]`."""
        if self._router is None:
            keys, values = self.pool.get_kv_buffer(layer.layer_id)
        else:
            stored = self._router.read(layer.layer_id)
            keys, values = stored.key(), stored.value()
        if keys.dim() != 3:
            refuse(f"a cache laid out as {tuple(keys.shape)}, and not as [slots, heads, width]")
        pages = (-1, self.page_size)
        return keys.unflatten(0, pages), values.unflatten(0, pages)

    def write(
        self, layer: Any, batch: Any, window_slots: Tensor | None, k: Tensor, v: Tensor
    ) -> None:
        scales = (layer.k_scale, layer.v_scale) if self.is_scaled(layer) else ()
        if self._router is None:
            where = memory_pool.KVWriteLoc(batch.out_cache_loc, window_slots)
            self.pool.set_kv_buffer(layer, where, k, v, *scales)
        else:
            windows = memory_pool.window_write_locs(self._runner_ids, window_slots)
            where = memory_pool.KVWriteLoc.for_batch(batch, window_locs=windows)
            self._router.layer(layer.layer_id).store(layer, where, k, v, *scales)

    def is_scaled(self, layer: Any) -> bool:
        """SGLang's latent pool casts its tokens, and takes no scale."""
        takes_scales = type(self.pool) is not memory_pool.MLATokenToKVPool
        return takes_scales and layer.k_scale is not None and self.pool.dtype.itemsize == 1
