"""`merge_states` against its reference, on parts that are stacked and parts that are not."""

import math
from functools import partial

import torch
from torch import Tensor

from .. import reference
from .._problem.states import Parts, flattened
from .._runtime import states
from .._spec.formats import dtype_name
from .compare import Pair, assert_close, assert_same_bits, require
from .subject import Case, Cases, Subject


def _parts(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Pair:
    """Rows `[3, 5]`. Empty parts hold NaN, one row is all empty, and one has huge lses."""
    seeded = torch.Generator().manual_seed(count)
    outs = torch.randn(count, 3, 5, width, generator=seeded, device="cpu")
    lses = 3 * torch.randn(count, 3, 5, generator=seeded, device="cpu")
    lses[:, 0, 1] += 200
    lses[:, 0, 2] = lses[::2, 1, 0] = lses[-1, 2, 4] = -math.inf
    outs[lses == -math.inf] = math.nan
    return outs.to(dtype).to(device), lses.to(device)


def _merge(subject: Subject, outs: Parts, lses: Parts) -> Pair:
    return states.merge_states(flattened(outs, lses), subject.backend)


def _padded(out: Tensor, pad: int) -> Tensor:
    return torch.nn.functional.pad(out, (pad, 0), value=math.nan)[..., pad:]


def _against_reference(count: int, width: int, dtype: torch.dtype, subject: Subject) -> float:
    outs, lses = _parts(count, width, dtype, subject.device)
    got = _merge(subject, outs, lses)
    own_outs = [_padded(out, pad) for pad, out in enumerate(outs)]
    own_lses = [lse.mT.contiguous().mT if i % 2 else lse for i, lse in enumerate(lses)]
    assert_same_bits(_merge(subject, own_outs, own_lses), got, "when the parts are not stacked")
    return assert_close(got, reference.merge_states(outs, lses))


def _nan(subject: Subject) -> None:
    outs, lses = _parts(3, 8, torch.float32, subject.device)
    lses[0, 2, 0] = lses[2, 2, 1] = outs[1, 2, 2] = math.nan
    got, want = _merge(subject, outs, lses), reference.merge_states(outs, lses)
    for name, a, b in zip(("out", "lse"), got, want, strict=True):
        require(torch.equal(a.isnan(), b.isnan()), f"the wrong rows of {name} are NaN")


def _graph(subject: Subject) -> float:
    """The second merge reads what the first writes."""
    outs, lses = _parts(3, 128, torch.float32, subject.device)
    live_outs, live_lses = torch.zeros_like(outs), torch.zeros_like(lses)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = _merge(subject, live_outs[:2], live_lses[:2])
        got = _merge(subject, (out, live_outs[2]), (lse, live_lses[2]))
    live_outs.copy_(outs)
    live_lses.copy_(lses)
    graph.replay()
    return assert_close(got, reference.merge_states(outs, lses))


def cases() -> Cases:
    for count, width, dtype in (
        (1, 64, torch.float16),
        (2, 512, torch.bfloat16),
        (3, 130, torch.float32),
        (8, 128, torch.float16),
        (11, 72, torch.bfloat16),
    ):
        run = partial(_against_reference, count, width, dtype)
        yield Case(f"merge_states/parts/n{count}-d{width}-{dtype_name(dtype)}", run)
    yield Case("merge_states/parts/nan", _nan)
    yield Case("merge_states/graphs/in-a-row", _graph, needs_gpu=True)
