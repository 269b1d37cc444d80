"""The writers of NVFP4 and of DeepSeek-V4.1's records, against a search for the nearest code."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._eager.writes import rotated
from .._problem.writes import LatentWrite, Rotary, kv_write
from .._runtime import writes
from .compare import require
from .subject import Case, Cases, Subject

_CPU, _E4M3FN = torch.device("cpu"), torch.float8_e4m3fn
_PAGES, _PAGE, _SLOTS = 3, 4, (7, -1, 11, 0, 5)
_UNTOUCHED = 0xA5
# The even codes first, so that the first of two nearest is the even one.
_SIZES, _CODES = (0, 1, 2, 4, 0.5, 1.5, 3, 6), (0, 2, 4, 6, 1, 3, 5, 7)


def _values(*shape: int) -> Tensor:
    """Tokens from tiny to saturating. The first has zeros, every tie, infinity and NaN."""
    random = torch.Generator().manual_seed(0)
    values = torch.randn(len(_SLOTS), *shape, generator=random, device=_CPU)
    values *= values.new_tensor([1, 1, 1e-3, 2e3, 1]).view(-1, *[1] * len(shape))
    ties = values.new_tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    first = values[0].view(-1)
    first[:16], first[16:32], first[40], first[50] = torch.cat([ties, -ties]), 0, math.inf, math.nan
    return values.bfloat16()


def _nvfp4(values: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    groups = values.float().unflatten(-1, (-1, 16))
    scales = (groups.abs().amax(-1) / 6 / scale).clamp(2**-9, 448).abs().to(_E4M3FN)
    ratios = (groups / (scales.float() * scale)[..., None]).flatten(-2).nan_to_num(0).double()
    nearest = (ratios.abs().clamp(max=6)[..., None] - ratios.new_tensor(_SIZES)).abs().argmin(-1)
    codes = nearest.new_tensor(_CODES)[nearest] + 8 * ratios.signbit()
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), scales.view(torch.uint8)


def _v41(values: Tensor) -> tuple[Tensor, Tensor]:
    groups = values.double().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1).clamp(min=1e-4) / 448).log2().ceil()
    codes = (groups / exponents.exp2()[..., None]).flatten(-2).to(_E4M3FN)
    return codes.view(torch.uint8), (exponents + 127).to(torch.uint8)


def _place(plane: Tensor, rows: Tensor) -> None:
    for slot, row in zip(_SLOTS, rows, strict=True):
        if slot >= 0:
            plane[divmod(slot, _PAGE)] = row


def _room(page_bytes: int, device: torch.device) -> Tensor:
    return torch.full((_PAGES, page_bytes + 3), _UNTOUCHED, dtype=torch.uint8, device=device)


def _require_bytes(got: Tensor, want: Tensor) -> None:
    for page, byte in (got.cpu() != want).nonzero()[:1].tolist():
        require(False, f"byte {byte} of page {page} is {got[page, byte]}, not {want[page, byte]}")


def _planes(room: Tensor, heads: int, widths: tuple[int, int]) -> list[Tensor]:
    """vLLM's page, head-major, from an odd byte on."""
    sizes = [heads * _PAGE * width // dims for width in widths for dims in (2, 16)]
    parts = room[:, 1 : 1 + sum(sizes)].split(sizes, 1)
    return [part.unflatten(1, (heads, _PAGE, -1)).transpose(1, 2) for part in parts]


def _write_kv(
    heads: int, widths: tuple[int, int], rotary_dim: int, interleaved: bool, subject: Subject
) -> None:
    device, page_bytes = subject.device, heads * _PAGE * sum(widths) * 9 // 16
    room, want = _room(page_bytes, device), _room(page_bytes, _CPU)
    k_codes, k_scales, v_codes, v_scales = _planes(room, heads, widths)
    k, v = (_values(heads, width) for width in widths)
    k_scale = v_scale = k.new_ones((), dtype=torch.float32)
    options: dict[str, Any] = {"k": k.to(device), "v": v.to(device)}
    if rotary_dim:
        table = torch.arange(9 * rotary_dim, device=_CPU).view(9, -1).cos()
        positions, q = torch.tensor([3, 0, 8, 1, 6], device=_CPU), k.flip(0).nan_to_num(1, 1)
        k_scale, v_scale = torch.linspace(0.3, 2, heads, device=_CPU)[:, None], v_scale * 0.75
        options |= {"k_scale": k_scale[:, 0].to(device), "v_scale": 0.75, "q": q.clone().to(device)}
        options |= {
            "rotary": Rotary(table.to(device), interleaved),
            "positions": positions.to(device),
        }
        cos, sin = table[positions, None].chunk(2, -1)
        k, q = (rotated(each, cos, sin, interleaved) for each in (k, q))
    options["k_block_scales"], options["v_block_scales"] = (
        k_scales.view(_E4M3FN),
        v_scales.view(_E4M3FN),
    )
    slots = torch.tensor(_SLOTS, device=device)
    writes.write_kv(kv_write(k_codes, v_codes, slots=slots, **options), subject.backend)
    rows = _nvfp4(k, k_scale) + _nvfp4(v, v_scale)
    for plane, own in zip(_planes(want, heads, widths), rows, strict=True):
        _place(plane, own)
    _require_bytes(room, want)
    if rotary_dim:
        require(torch.equal(options["q"].cpu(), q.bfloat16()), "q was not rotated like the keys")


def _write_latents(format: str, subject: Subject) -> None:
    values = _values(512) if format == "v41_fp4" else _values(512).nan_to_num(1, 1)
    one = values.new_ones((), dtype=torch.float32)
    rows = torch.cat(_nvfp4(values, one) if format == "v41_fp4" else _v41(values), 1)
    room, want = (_room(_PAGE * rows.size(1), device) for device in (subject.device, _CPU))
    cache, wanted = (each[:, 1:-2].unflatten(1, (_PAGE, -1)) for each in (room, want))
    tensors = cache, values.to(subject.device), torch.tensor(_SLOTS, device=subject.device).int()
    writes.write_latents(LatentWrite(*tensors, format, "e4m3fn", False, None), subject.backend)
    _place(wanted, rows)
    _require_bytes(room, want)


def cases() -> Cases:
    for name, options in {
        "copy": (2, (128, 128), 0, False),
        "rotary": (5, (192, 48), 184, False),
        "interleaved": (1, (80, 272), 20, True),
    }.items():
        yield Case(f"write_kv/narrow/nvfp4-{name}", partial(_write_kv, *options))
    for format in ("v41", "v41_fp4"):
        yield Case(f"write_latents/narrow/{format}", partial(_write_latents, format))
