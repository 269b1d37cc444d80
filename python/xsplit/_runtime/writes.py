"""Runs the calls that write a cache: each is one launch, or else its torch form."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from .._eager import latents as eager_latents
from .._eager import writes as eager_writes
from .._errors import ArgumentError
from .._planning import small as launches
from .._planning.choices import wants_value_checks
from .._problem import writes
from .._problem.checks.overlap import Footprint, overlap
from .._problem.writes import Append, KvWrite, LatentWrite
from .small import bind, prepare


class _Prepared:
    """Everything about a checked write but its data. It holds no tensor."""

    def __init__(
        self, call: Any, written: set[str], launch: launches.SmallLaunch | None, backend: str | None
    ) -> None:
        tensors = {name: t for name, t in call._asdict().items() if isinstance(t, Tensor)}
        device = call[0].device
        self.checks_values = wants_value_checks() or device.type == "cpu"
        self.run = bind(launch, [*tensors], device, backend)
        self._names, self._footprints = [*tensors], [*map(Footprint.of, tensors.values())]
        self._pairs = [
            (i, j) for (i, a), (j, b) in combinations(enumerate(tensors), 2) if written & {a, b}
        ]

    # Each layer of a model comes with the same addresses at every step.
    @lru_cache(maxsize=4096)  # noqa: B019
    def clash(self, *addresses: int) -> str | None:
        """Names two tensors that share memory, of which one is written."""
        for i, j in self._pairs:
            a, b, distance = self._footprints[i], self._footprints[j], addresses[j] - addresses[i]
            if -b.span < distance < a.span and overlap(a, b, distance):
                return f"{self._names[i]} overlaps {self._names[j]}"
        return None


def _prepare_kv(write: KvWrite, backend: str | None) -> _Prepared:
    writes.check_kv_write(write)
    return _Prepared(write, {*writes.KV_CACHES, "q"}, launches.write_kv(write), backend)


def write_kv(write: KvWrite, backend: str | None = None) -> None:
    prepared, addresses = prepare(_prepare_kv, write, backend)
    if clash := prepared.clash(*addresses):
        raise ArgumentError(f"{clash}; pass separate memory")
    if prepared.checks_values:
        writes.check_positions(write)
    if prepared.run:
        prepared.run(addresses)
    else:
        eager_writes.write_kv(write)


def _prepare_latents(write: LatentWrite, backend: str | None) -> _Prepared:
    write = writes.checked_latent_write(write)
    return _Prepared(write, {"cache"}, launches.write_latents(write), backend)


def write_latents(write: LatentWrite, backend: str | None = None) -> None:
    prepared, addresses = prepare(_prepare_latents, write, backend)
    if prepared.checks_values:
        writes.check_latent_slots(write)
    # The torch form reads all before it writes, so it can also move tokens within a cache.
    if prepared.run and not prepared.clash(*addresses):
        prepared.run(addresses)
    else:
        with torch.no_grad():
            eager_latents.store_latents(writes.checked_latent_write(write))


def _prepare_append(call: Append, backend: str | None) -> _Prepared:
    return _Prepared(call, {"k_cache", "v_cache"}, launches.append(call), backend)


def append_launch(call: Append, backend: str | None = None) -> Callable[[], None] | None:
    """The launch, not yet made, or None if the caller must use torch operations."""
    prepared, addresses = prepare(_prepare_append, call, backend)
    if not prepared.run or prepared.clash(*addresses):
        return None
    # The call holds the tensors, some of which may be copies that nothing else keeps.
    return partial(lambda run, _call: run(addresses), prepared.run, call)
