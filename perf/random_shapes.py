"""Shapes drawn from a seed, so that tuning for the fixed suite cannot pass for speed."""

from random import Random

import torch

import xsplit

from .case import Case, gqa_shape, sparse_case

GROUP = "any shape"
ROUNDS = 6  # each draws two GQA cases, one MLA and one sparse
_MEGABYTES = (2, 400)
_FEWEST_KEYS, _MOST_KEYS = 32, 2**17


def _log_uniform(draw: Random, low: float, high: float) -> float:
    return low * (high / low) ** draw.random()


def _dense(draw: Random, name: str, shape: xsplit.GqaShape | xsplit.MlaShape, q_len: int) -> Case:
    """Half of the batches have equal requests, and the others lengths up to 30 times apart."""
    keys = 1e6 * _log_uniform(draw, *_MEGABYTES) / (shape.kv_heads * shape.key_bytes)
    batch, spread = round(_log_uniform(draw, 1, 200)), draw.choice((1, 30))
    shares = [_log_uniform(draw, 1, spread) for _ in range(batch)]
    lens = [round(keys * share / sum(shares)) for share in shares]
    lens = [min(max(length, _FEWEST_KEYS), _MOST_KEYS) for length in lens]
    return Case(f"{name}-b{batch}-{max(lens)}-q{q_len}", shape, tuple(lens), q_len)


def _gqa(draw: Random) -> Case:
    kv_heads, group = 2 ** draw.randrange(4), draw.choice((2, 4, 5, 6, 7, 8, 12, 16))
    dim, fp8 = draw.choice(((64, False), (128, False), (128, False), (128, True), (256, False)))
    name = f"h{kv_heads * group}:{kv_heads}-d{dim}" + "-fp8" * fp8
    shape = gqa_shape(kv_heads * group, kv_heads, dim, fp8)
    return _dense(draw, name, shape, draw.choice((1, 1, 1, 2, 3, 4, 5, 8)))


def _mla(draw: Random) -> Case:
    heads = draw.choice((8, 16, 20, 32, 64, 128))
    q_len = draw.randint(1, 4 if heads < 64 else 2)
    return _dense(draw, f"mla-h{heads}", xsplit.MlaShape(heads, torch.bfloat16), q_len)


def _sparse(draw: Random) -> Case:
    format, main, extra = draw.choice((("v4", 128, 512), ("v4", 128, 1024), ("v32", 2048, 0)))
    heads, rows = 8 << draw.randrange(5), round(_log_uniform(draw, 1, 300))
    return sparse_case(format, heads, rows, main, extra)


def cases(seed: int) -> list[Case]:
    draw = Random(seed)
    drawn = [make(draw) for make in (_gqa, _gqa, _mla, _sparse) for _ in range(ROUNDS)]
    return [case.within(GROUP, f"any{seed}.{number}") for number, case in enumerate(drawn)]
