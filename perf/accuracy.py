"""What each cache format costs in accuracy on a real model's activations. It needs no GPU."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import xsplit
from xsplit import reference
from xsplit._spec.formats import LATENT_VALUE_DIM, PACKED_FORMATS
from xsplit_build.markdown import filled, table

from . import HERE, real_input
from .summary import Rows

PAGE = HERE.parent / "docs" / "caches.md"
_E4M3FN = torch.float8_e4m3fn
# Gives attention's output in float64 from q, k, v and the lengths, by way of one cache format.
Route = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def _paged(dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor, seq_lens: Tensor) -> Tensor:
    """One page for all requests. A narrow cache has the scales that just fit its tensors."""
    nvfp4 = dtype == torch.uint8
    options: dict[str, Any] = {}
    caches = k.new_zeros(2, 1, *k.shape[:2], k.size(2) // (1 + nvfp4), dtype=dtype)
    for name, values in (("k", k), ("v", v)) if dtype.itemsize == 1 else ():
        largest = 6 * torch.finfo(_E4M3FN).max if nvfp4 else torch.finfo(dtype).max
        options[f"{name}_scale"] = values.abs().max().float() / largest
        if nvfp4:
            blocks = (1, *k.shape[:2], k.size(2) // 16)
            options[f"{name}_block_scales"] = k.new_zeros(blocks, dtype=_E4M3FN)
    xsplit.write_kv(caches[0], caches[1], k, v, torch.arange(len(k)), **options)
    return reference.decode(q, *caches, seq_lens, seq_lens.new_zeros(len(q), 1), **options)


def _latent(format: str, q: Tensor, k: Tensor, v: Tensor, seq_lens: Tensor) -> Tensor:
    """A token's keys and values side by side stand in for a latent; a head reads its own dims."""
    sizes, (kv_heads, width) = PACKED_FORMATS[format], k.shape[1:]
    own = torch.arange(q.size(1)) // (q.size(1) // kv_heads)
    dims = (own[:, None] * width + torch.arange(width)).expand_as(q)
    latents = torch.cat([k, v], 1).flatten(1)
    assert latents.size(1) <= min(LATENT_VALUE_DIM, sizes.fp8_dims)
    latents = torch.nn.functional.pad(latents, (0, sizes.head_dim - latents.size(1)))
    cache, slots = (
        k.new_zeros(1, len(k), sizes.token_bytes, dtype=torch.uint8),
        torch.arange(len(k)),
    )
    xsplit.write_latents(cache, latents, slots, format=format)
    listed = xsplit.SparseKV(cache, slots.repeat(len(q), 1), format=format, lengths=seq_lens)
    wide_q = q.new_zeros(*q.shape[:2], sizes.head_dim).scatter(2, dims, q)
    out = reference.sparse_decode(wide_q, listed, scale=width**-0.5)
    return out.gather(2, dims + kv_heads * width)


_ROUTES: dict[str, Route] = {
    "float8_e4m3fn": partial(_paged, _E4M3FN),
    "float8_e5m2": partial(_paged, torch.float8_e5m2),
    "NVFP4": partial(_paged, torch.uint8),
    **{f'`"{format}"`': partial(_latent, format) for format in PACKED_FORMATS},
}


def rows(layers: dict[int, list[Tensor]], seq_lens: Tensor) -> Rows:
    """The relative L2 of attention's output against that on a bfloat16 cache."""
    exact = [_paged(torch.bfloat16, q, k, v, seq_lens) for q, k, v in layers.values()]
    lines = [["Cache", *(f"layer {layer}" for layer in layers)]]
    for name, route in _ROUTES.items():
        pairs = zip((route(q, k, v, seq_lens) for q, k, v in layers.values()), exact, strict=True)
        lines.append([name, *(f"{(got - want).norm() / want.norm():.1%}" for got, want in pairs)])
    return lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--update", action="store_true", help="also rewrite the table in the docs")


def run(args: argparse.Namespace) -> int:
    if not real_input.TENSORS.exists():
        real_input.capture(real_input.TENSORS)
    saved = torch.load(real_input.TENSORS, map_location="cpu")
    source = f"Activations of {real_input.MODEL}, at up to {int(saved['seq_lens'].max())} tokens."
    text = f"{source}\n\n{table(rows(saved['layers'], saved['seq_lens']))}"
    print(text)
    if args.update:
        PAGE.write_text(filled(PAGE.read_text("utf-8"), {"accuracy": text}), "utf-8")
    return 0
