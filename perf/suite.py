"""The benchmark's cases. Queries are bf16, and pages are shuffled."""

import re
from dataclasses import dataclass

import torch

import xsplit

from . import PerfError

GQA_PAGE, LATENT_PAGE = 16, 64
_CHAT_MIX = (21000,) * 2 + (7300,) * 5 + (2900,) * 11 + (1100,) * 17 + (190,) * 13
_K = 1024


@dataclass(frozen=True)
class Case:
    name: str
    shape: xsplit.GqaShape | xsplit.MlaShape | xsplit.SparseShape
    lens: tuple[int, ...]  # of each request, or of each row's main list
    q_len: int = 1
    extra: int = 0  # entries of each row's extra list

    @property
    def cache_bytes(self) -> int:
        """What one call must read."""
        keys = sum(self.lens) + self.extra * len(self.lens)
        return keys * self.shape.kv_heads * self.shape.key_bytes

    @property
    def group(self) -> str:
        if isinstance(self.shape, xsplit.GqaShape):
            return "gqa"
        kind = "mla" if isinstance(self.shape, xsplit.MlaShape) else "sparse"
        return f"{kind}, {'64+' if self.shape.heads >= 64 else 'few'} heads"


def _gqa(q_heads: int, kv_heads: int, dim: int = 128, fp8: bool = False) -> xsplit.GqaShape:
    kv_dtype = torch.float8_e4m3fn if fp8 else None
    return xsplit.GqaShape(q_heads, kv_heads, dim, torch.bfloat16, kv_dtype)


def _sparse(format: str, heads: int, rows: int, main: int, extra: int = 0) -> Case:
    name = f"{format}-h{heads}-r{rows}-{main}" + (f"+{extra}" if extra else "")
    return Case(name, xsplit.SparseShape(heads, format), (main,) * rows, extra=extra)


QWEN3, INKLING, LLAMA8 = _gqa(32, 4), _gqa(4, 1), _gqa(32, 8)
_MLA16, _MLA128 = (xsplit.MlaShape(heads, torch.bfloat16) for heads in (16, 128))

SUITE = (
    Case("qwen3-b1-512", QWEN3, (512,)),
    *(Case(f"qwen3-b1-{n}k", QWEN3, (n * _K,)) for n in (2, 4, 16, 128)),
    *(Case(f"inkling-b1-{n}k", INKLING, (n * _K,)) for n in (8, 64)),
    Case("inkling-b1-64k-q2", INKLING, (64 * _K,), q_len=2),
    Case("inkling-b32-64k", INKLING, (64 * _K,) * 32),
    Case("llama70-tp8-b8-8k", _gqa(8, 1), (8 * _K,) * 8),
    *(
        Case(f"llama8-b{b}-{n}k", LLAMA8, (n * _K,) * b)
        for b, n in ((1, 32), (8, 2), (20, 4), (64, 4))
    ),
    Case("llama8-b256-512", LLAMA8, (512,) * 256),
    Case("llama8-one-long", LLAMA8, (100000,) + (700,) * 63),
    Case("llama8-chat-mix", LLAMA8, _CHAT_MIX),
    Case("llama8-b16-8k-q4", LLAMA8, (8 * _K,) * 16, q_len=4),
    Case("gptoss-b8-8k", _gqa(64, 8, 64), (8 * _K,) * 8),
    Case("dim256-b4-32k", _gqa(16, 2, 256), (32 * _K,) * 4),
    Case("mha-b4-4k", _gqa(32, 32), (4 * _K,) * 4),
    *(Case(f"fp8-b{b}-{n}k", _gqa(32, 8, fp8=True), (n * _K,) * b) for b, n in ((1, 32), (32, 8))),
    Case("mla-h16-b1-32k", _MLA16, (32 * _K,)),
    Case("mla-h16-b32-8k", _MLA16, (8 * _K,) * 32),
    Case("mla-h16-chat-mix", _MLA16, _CHAT_MIX),
    *(Case(f"mla-h128-b{b}-8k", _MLA128, (8 * _K,) * b) for b in (1, 32)),
    Case("mla-h128-b64-4k-q2", _MLA128, (4 * _K,) * 64, q_len=2),
    *(_sparse("v4", 8, rows, 80, 32) for rows in (1, 8, 32, 128)),
    *(_sparse("v4", 16, rows, 128, 512) for rows in (1, 64, 384, 768)),
    _sparse("v4", 64, 128, 128, 512),
    _sparse("v32", 16, 32, 2048),
    _sparse("v32", 128, 256, 2048),
)


def select(pattern: str) -> list[Case]:
    """The cases whose name or group matches a regular expression."""
    try:
        matches = re.compile(pattern).search
    except re.error as error:
        raise PerfError(f"{pattern!r} is not a regular expression: {error}") from error
    return [case for case in SUITE if matches(case.name) or matches(case.group)]
