"""The benchmark's cases."""

import re

import torch

import xsplit

from . import PerfError, random_shapes
from .case import DROP_IN, STEP, Case, engine_case, gqa_shape, sparse_case, tree_case

_CHAT_MIX = (21000,) * 2 + (7300,) * 5 + (2900,) * 11 + (1100,) * 17 + (190,) * 13
_K = 1024

QWEN3, INKLING, LLAMA8 = gqa_shape(32, 4), gqa_shape(4, 1), gqa_shape(32, 8)
MLA16, MLA128 = (xsplit.MlaShape(heads, torch.bfloat16) for heads in (16, 128))

_PLAIN = (
    Case("qwen3-b1-512", QWEN3, (512,)),
    *(Case(f"qwen3-b1-{n}k", QWEN3, (n * _K,)) for n in (2, 4, 16, 128)),
    *(Case(f"inkling-b1-{n}k", INKLING, (n * _K,)) for n in (8, 64)),
    Case("inkling-b1-64k-q2", INKLING, (64 * _K,), q_len=2),
    Case("inkling-b32-64k", INKLING, (64 * _K,) * 32),
    Case("llama70-tp8-b8-8k", gqa_shape(8, 1), (8 * _K,) * 8),
    *(
        Case(f"llama8-b{b}-{n}k", LLAMA8, (n * _K,) * b)
        for b, n in ((1, 32), (8, 2), (20, 4), (64, 4))
    ),
    Case("llama8-b256-512", LLAMA8, (512,) * 256),
    Case("llama8-one-long", LLAMA8, (100000,) + (700,) * 63),
    Case("llama8-chat-mix", LLAMA8, _CHAT_MIX),
    Case("llama8-b16-8k-q4", LLAMA8, (8 * _K,) * 16, q_len=4),
    Case("gptoss-b8-8k", gqa_shape(64, 8, 64), (8 * _K,) * 8),
    Case("dim256-b4-32k", gqa_shape(16, 2, 256), (32 * _K,) * 4),
    Case("mha-b4-4k", gqa_shape(32, 32), (4 * _K,) * 4),
    *(
        Case(f"fp8-b{b}-{n}k", gqa_shape(32, 8, fp8=True), (n * _K,) * b)
        for b, n in ((1, 32), (32, 8))
    ),
    Case("mla-h16-b1-32k", MLA16, (32 * _K,)),
    Case("mla-h16-b32-8k", MLA16, (8 * _K,) * 32),
    Case("mla-h16-chat-mix", MLA16, _CHAT_MIX),
    *(Case(f"mla-h128-b{b}-8k", MLA128, (8 * _K,) * b) for b in (1, 32)),
    Case("mla-h128-b64-4k-q2", MLA128, (4 * _K,) * 64, q_len=2),
    *(sparse_case("v4", 8, rows, 80, 32) for rows in (1, 8, 32, 128)),
    *(sparse_case("v4", 16, rows, 128, 512) for rows in (1, 64, 384, 768)),
    sparse_case("v4", 64, 128, 128, 512),
    sparse_case("v32", 16, 32, 2048),
    sparse_case("v32", 128, 256, 2048),
)
_ENGINE = (
    engine_case("b1-2k", QWEN3, (1, 2 * _K, 1)),
    engine_case("b1-32k", LLAMA8, (1, 32 * _K, 1)),
    engine_case("b8-400", LLAMA8, (8, 400, 1)),
    engine_case("b64-1k", LLAMA8, (64, _K, 1)),
    engine_case("chat-mix", QWEN3, *((1, keys, 1) for keys in _CHAT_MIX)),
    engine_case("drafts", QWEN3, (12, 7000, 1), (4, 16000, 8), (10, 2500, 4), (6, 600, 2)),
    engine_case("chunk-512", LLAMA8, (63, 1500, 1), (1, 2 * _K, 512)),
    engine_case("long-and-chunk", LLAMA8, (1, 50000, 1), (9, 3000, 1), (1, 3000, 200)),
)
_MANY_ROWS = (
    Case("64-b24-6k-q4", gqa_shape(64, 4), (6 * _K,) * 24, q_len=4),
    Case("64-b4-16k-q8", QWEN3, (16 * _K,) * 4, q_len=8),
    Case("128-b16-8k-q16", QWEN3, (8 * _K,) * 16, q_len=16),
    Case("32-d256-b12-8k-q4", gqa_shape(16, 2, 256), (8 * _K,) * 12, q_len=4),
    Case("64-fp8-b48-4k-q4", gqa_shape(64, 4, fp8=True), (4 * _K,) * 48, q_len=4),
)
_LATENT_ROWS = (
    Case("h32-b24-6k", xsplit.MlaShape(32, torch.bfloat16), (6 * _K,) * 24),
    Case("h16-b32-4k-q2", MLA16, (4 * _K,) * 32, q_len=2),
    Case("h16-b8-12k-q4", MLA16, (12 * _K,) * 8, q_len=4),
    Case("h64-b48-2k", xsplit.MlaShape(64, torch.bfloat16), (2 * _K,) * 48),
    sparse_case("v4", 32, 48, 128, 512),
    sparse_case("v32", 128, 4, 2048),
)
_STEPS = (
    Case("qwen3-b1-512", QWEN3, (512,)),
    Case("qwen3-b1-4k", QWEN3, (4 * _K,)),
    Case("llama8-b16-1k", LLAMA8, (_K,) * 16),
    Case("llama8-b4-2k-q4", LLAMA8, (2 * _K,) * 4, q_len=4),
)
_TREES = (
    tree_case("one-prompt", LLAMA8, (1, 6 * _K), (48, 400)),
    tree_case("rollouts", QWEN3, (12, 2 * _K), (96, 800)),
    tree_case("agents", LLAMA8, (1, _K), (6, 5 * _K), (72, 250)),
    tree_case("fp8", gqa_shape(32, 8, fp8=True), (3, 6 * _K), (60, 600)),
    tree_case("mla-h16", MLA16, (1, 12 * _K), (40, 700)),
)
_FP8 = torch.float8_e4m3fn
_NVFP4 = xsplit.GqaShape(32, 8, 128, torch.bfloat16, torch.uint8)
_MLA8 = xsplit.MlaShape(16, torch.bfloat16, _FP8)
# Each has a case above with the same lengths and a wider cache.
_NARROW = (
    Case("nvfp4-b1-32k", _NVFP4, (32 * _K,)),
    Case("nvfp4-b32-8k", _NVFP4, (8 * _K,) * 32),
    Case("mla-fp8-h16-b1-32k", _MLA8, (32 * _K,)),
    Case("mla-fp8-h16-b32-8k", _MLA8, (8 * _K,) * 32),
    *(sparse_case(format, 16, 384, 128, 512) for format in ("v41", "v41_fp4")),
)
_WIDE = tuple(
    Case(
        f"d{dim}{name}-b16-16k",
        xsplit.GqaShape(heads, 4, dim, torch.bfloat16, cache, value_dim),
        (16 * _K,) * 16,
    )
    for heads, dim, value_dim in ((32, 512, 512), (64, 192, 128))
    for name, cache in (("", None), ("-fp8", _FP8))
)
SUITE = (
    *_PLAIN,
    *(case.within("engine batches", "engine") for case in _ENGINE),
    *(case.within("many rows", "rows") for case in _MANY_ROWS),
    *(case.within("latent, 17 to 64 rows", "mid") for case in _LATENT_ROWS),
    *(case.within("shared prefixes", "shared") for case in _TREES),
    *(case.within(STEP, "step") for case in _STEPS),
    *(case.within(DROP_IN, "drop-in") for case in _STEPS),
    *(case.within("narrow caches", "narrow") for case in _NARROW),
    *(case.within("other widths", "wide") for case in _WIDE),
)
DEFAULT_SEED = 0


def select(pattern: str, seed: int = DEFAULT_SEED) -> list[Case]:
    """Of the suite and the seed's shapes, those whose name or group matches."""
    try:
        matches = re.compile(pattern).search
    except re.error as error:
        raise PerfError(f"{pattern!r} is not a regular expression: {error}") from error
    cases = (*SUITE, *random_shapes.cases(seed))
    return [case for case in cases if matches(case.name) or matches(case.group)]
