"""Runs a FlashAttention call, once it is in `decode`'s terms, as calls of `decode`."""

import torch
from torch import Tensor

from .. import _api
from .._eager.append import Tokens
from .._problem.arguments import DECODE
from .._problem.call_checks.values import check_values
from .._runtime.call import rehearse
from ._local import Call, Local, restate

_PER_HEAD = ("alibi_slopes", "k_scale", "v_scale")


def _varies(values: Tensor | None) -> bool:
    return values is not None and values.dim() == 2


def _for_request(call: Call, b: int) -> Call:
    own = {name: call[name][b] for name in _PER_HEAD if _varies(call[name])}
    rows = ["seq_lens", "seq_starts", "block_table"]
    if call["block_table"] is None:
        rows += ["k_cache", "v_cache"]
    if call["cu_seqlens_q"] is None:
        rows.append("q")
    else:
        own["cu_seqlens_q"] = call["cu_seqlens_q"][b : b + 2]
    return call | own | {name: call[name][b : b + 1] for name in rows if call[name] is not None}


def _by_request(call: Call) -> list[Call]:
    """`decode` takes slopes and scales by head, so those given by request need a call each."""
    if not any(_varies(call[name]) for name in _PER_HEAD):
        return [call]
    requests = [_for_request(call, b) for b in range(len(call["seq_lens"]))]
    return requests or [call | dict.fromkeys(_PER_HEAD)]


def _join(results: list[Tensor], call: Call) -> Tensor:
    """The outs or lses of `_by_request`'s calls, as one."""
    if len(results) == 1:
        return results[0]
    if call["cu_seqlens_q"] is None:
        return torch.cat(results)
    request = Tokens.of(call["q"], call["cu_seqlens_q"]).request
    return torch.stack(results)[request, torch.arange(len(request), device=request.device)]


class Attention:
    """Making one writes nothing, and reads nothing from the cache."""

    def __init__(self, call: Call, local: Local, num_splits: int | None, return_lse: bool) -> None:
        self.call, self.local = call, local
        self.num_splits, self.return_lse = num_splits, return_lse
        self.requests = _by_request(call)
        self.restated = [restate(own, local) for own in self.requests]

    def _check(self, call: Call, checks_values: bool) -> None:
        options = {"return_lse": self.return_lse, "num_splits": self.num_splits}
        problem, given = rehearse(DECODE, call | options)
        if checks_values:
            check_values(problem, given)

    def check_regrouped_lengths(self) -> None:
        """Regrouping would hide bad lengths or query bounds from `decode`, or rename their rows."""
        if self.local.regroups(self.call):
            # With every key hidden no page is checked: those before a chunk may have been freed.
            call = self.call | dict.fromkeys(_PER_HEAD) | {"seq_starts": self.call["seq_lens"]}
            self._check(call, checks_values=True)

    def rehearse(self, checks_values: bool) -> None:
        """Raises whatever `run` would."""
        for call, _ in self.restated:
            self._check(call, checks_values)

    def run(self) -> tuple[Tensor, Tensor | None]:
        outs, lses = [], []
        for own, (call, lse_shift) in zip(self.requests, self.restated, strict=True):
            out = _api.decode(**call, num_splits=self.num_splits, return_lse=self.return_lse)
            rows = own["q"].shape[:-1]
            if self.return_lse:
                out, lse = out
                lses.append((lse if lse_shift is None else lse + lse_shift).view(rows))
            outs.append(out.view(*rows, out.size(-1)))
        return _join(outs, self.call), _join(lses, self.call) if lses else None
