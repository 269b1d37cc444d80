"""The engine plugins' parts that need no engine. tests/engines has the rest."""

import subprocess
import sys
import tomllib
from itertools import accumulate
from pkgutil import resolve_name

import pytest
import torch

import xsplit
from xsplit.integrations import _serving
from xsplit_build import ROOT


def check_calls(q_lens, make_calls, rows=None):
    torch.manual_seed(0)
    starts = [0, *accumulate(q_lens)]
    seq_lens = torch.tensor([q_len and q_len + 7 * i for i, q_len in enumerate(q_lens)])
    table = torch.randperm(len(q_lens) * 4).view(-1, 4)
    q, caches = torch.randn(rows or starts[-1], 2, 16), torch.randn(2, table.numel(), 16, 1, 16)
    step = _serving.Step(starts, torch.tensor(starts), seq_lens, table)
    calls, out = make_calls(step), torch.full_like(q, torch.nan)
    for requests in calls:
        requests.attend(xsplit.decode, q, *caches, out=out)
    wanted = xsplit.reference.decode(
        q, *caches, seq_lens, table, cu_seqlens_q=step.device_starts, max_q_len=max(q_lens)
    )
    torch.testing.assert_close(out[: starts[-1]], wanted[: starts[-1]].float())
    return calls


@pytest.mark.parametrize(
    ("q_lens", "rows", "ragged"),
    [
        ([1, 1, 0, 0], 4, False),
        ([3, 3, 0], 9, False),
        ([1, 0, 1], 3, True),
        ([3, 1, 0], 9, True),
        ([1, 3], 6, True),
        ([1, 1], 4, True),
    ],
)
def test_only_equal_queries_before_padding_go_without_bounds(q_lens, rows, ragged):
    (call,) = check_calls(q_lens, lambda step: [step.leading(len(q_lens), rows)], rows)
    assert (call.cu_seqlens_q is not None) == ragged


@pytest.mark.parametrize("q_lens", [[20], [8, 8], [1, 0, 21, 2, 0], [3, 5, 0, 9]])
def test_pieces_add_up_to_the_step(q_lens, monkeypatch):
    monkeypatch.setattr(_serving, "PIECE_ROWS", 8)
    assert len(check_calls(q_lens, _serving.Step.pieces)) == -(-sum(q_lens) // 8)


def test_releases_match_by_whole_numbers():
    _serving.require_release("vLLM", "0.35.1.dev4", ["0.35"])
    with pytest.raises(xsplit.BackendError, match=r"vLLM 0\.351\.0.*0\.35"):
        _serving.require_release("vLLM", "0.351.0", ["0.35"])


@pytest.mark.slow
def test_the_entry_points_load_without_the_engines():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    targets = [groups[name]["xsplit"] for name in ("vllm.general_plugins", "sglang.srt.plugins")]
    assert all(callable(resolve_name(target)) for target in targets)
    program = f"""
import pkgutil, sys, torch
before = set(sys.modules)
for target in {targets}:
    pkgutil.resolve_name(target)
assert not {{"triton", "transformers", "vllm", "sglang"}} & (set(sys.modules) - before)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
