"""The `torch` backend: the kernels' schedule and merge, in plain torch on any device."""

from functools import partial

import torch
from torch import Tensor

from ..._eager.attention import Batch, Request, attend
from ..._eager.merge import merge_states
from ..._planning.groups import Sharing, grouped_passes
from ..._planning.kernels import TORCH_VARIANT, Kernel, split_kernels, target_of
from ..._planning.launch import Launch
from ..._planning.layout import Layout
from ..._planning.rules import Balanced
from ..._planning.schedule import Queries, Split
from ..._problem.problem import Operands, Problem
from ..._problem.shapes import Shape
from ..._spec.prefixes import PARTS
from ..._spec.targets import DeviceFacts
from .base import Backend, Runner

_TILE = TORCH_VARIANT.tile
_Results = tuple[Tensor, Tensor, Tensor]  # out, lse, and the records of the splits


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, facts: DeviceFacts) -> None:
        self._facts = facts
        self.target = target_of(facts)

    def kernels(self, shape: Shape) -> tuple[Kernel, ...]:
        return split_kernels(self.name, self._facts, shape)

    def describe(self, shape: Shape) -> str:
        return f"plain torch on {self._facts.name}"

    def prepare(self, problem: Problem, launch: Launch) -> Runner:
        return partial(_run, problem, launch.layout)


def _keys(tiles: range) -> range:
    return range(tiles.start * _TILE, tiles.stop * _TILE)


def _split_and_merge(
    batch: Batch, request: Request, tokens: range, splits: list[Split]
) -> tuple[Tensor, Tensor]:
    parts = []
    for split in splits:
        keys = _keys(split.tiles), _keys(split.extra_tiles)
        logits, values = batch.logits_and_values(request, tokens, *keys)
        # Empty splits are left out, so that they cannot change the order of the sum.
        if len(values):
            parts.append(attend(logits, values))
    outs, lses = zip(*parts or [attend(logits, values)], strict=True)
    return batch.finish(*merge_states(torch.stack(outs), torch.stack(lses)))


def _attend_apart(batch: Batch, layout: Layout) -> _Results:
    problem = batch.problem
    outs, lses = batch.finish(*batch.empty_state())
    records = torch.zeros(problem.tokens, 2, dtype=torch.int32, device="cpu")
    requests = [Queries(request.tokens, request.extent) for request in batch.requests]
    for index, own, route, splits, _ in layout.passes(problem, requests):
        request = batch.requests[index]
        # Token by token under the invariant policies: a product's rounding follows its shape.
        step = len(own) if isinstance(route.schedule, Balanced) else 1
        for first in own[:: max(1, step)]:
            rows = slice(first, first + step)
            tokens = range(first, first + step)
            outs[rows], lses[rows] = _split_and_merge(batch, request, tokens, splits)
            records[rows, 0], records[rows, 1] = splits[0].number, splits[-1].number + 1
    return outs, lses, records


def _attend_in_groups(batch: Batch, layout: Layout, sharing: Sharing) -> _Results:
    """Its records count all of a token's splits in the private part's."""
    problem, (outs, lses) = batch.problem, batch.empty_state()
    records = torch.zeros(PARTS * problem.tokens, 2, dtype=torch.int32, device="cpu")
    requests = [Queries(request.tokens, request.extent) for request in batch.requests]
    for index, own, _, splits, _ in grouped_passes(problem, layout, requests, sharing):
        for split in splits:
            first, stop, rows = split.tiles.start * _TILE, split.tiles.stop * _TILE, [*own]
            if index < problem.batch:
                keys = range(max(first, sharing.private_from[index]), stop)
                found = batch.logits_and_values(batch.requests[index], own, keys, range(0))
            else:
                owner, _, members = sharing.groups[index - problem.batch]
                rows = [min(max(members[i], 0), problem.tokens - 1) for i in own]
                found = batch.shared_logits_and_values(owner, rows, range(first, stop))
            parts = zip((outs[rows], lses[rows]), attend(*found), strict=True)
            outs[rows], lses[rows] = merge_states(*map(torch.stack, parts))
            records[rows, 1] += 1
    return *batch.finish(outs, lses), records


def _run(
    problem: Problem,
    layout: Layout,
    operands: Operands,
    addresses: list[int],
    out: Tensor,
    lse: Tensor | None,
    scratch: Tensor | None,
) -> None:
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        # float64, because a caller's matmul precision setting may turn float32 into tf32 or bf16.
        batch = Batch(problem, operands, torch.float64)
        if layout.groups and (sharing := Sharing.read(operands.prefixes, problem.batch)).groups:
            outs, lses, records = _attend_in_groups(batch, layout, sharing)
        else:
            outs, lses, records = _attend_apart(batch, layout)
        out.copy_(outs.view(out.shape))
        if lse is not None:
            lse.copy_(lses.view(lse.shape))
        if scratch is not None:
            raw = records.view(torch.uint8).flatten()
            scratch.view(-1).view(torch.uint8)[: len(raw)] = raw
