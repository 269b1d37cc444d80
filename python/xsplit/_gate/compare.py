"""The gate's tolerances, and the comparisons that apply them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]  # out and lse


class GateFailure(AssertionError):
    """A backend gave a wrong result."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise GateFailure(message)


class Tolerance(NamedTuple):
    whole: float  # relative L2 of the whole output
    row: float  # relative L2 of the worst (token, head)
    lse: float  # absolute


TOLERANCES = {
    torch.bfloat16: Tolerance(3.2e-3, 6e-3, 1e-3),
    torch.float16: Tolerance(4e-4, 8e-4, 1e-3),
    torch.float32: Tolerance(1e-5, 2e-5, 1e-4),
}
V32_TOLERANCE = Tolerance(5e-3, 1e-2, 1e-2)
_WHOLE_FROM_ELEMENTS = 1024
_NARROW_BELOW = 64


def assert_close(got: Pair, want: Pair, tolerance: Tolerance | None = None) -> float:
    """Holds a result to its float64 reference. Returns the relative L2 of the whole output."""
    bound = tolerance or TOLERANCES[got[0].dtype]
    (out, lse), (want_out, want_lse) = (t.double() for t in got), want
    require(out.shape == want_out.shape and lse.shape == want_lse.shape, "the shapes differ")
    require(got[1].dtype == torch.float32, f"lse has dtype {got[1].dtype}")
    if not out.numel():
        return 0.0
    errors, sizes = (out - want_out).norm(dim=-1), want_out.norm(dim=-1)
    # A row that should be zero must be exactly zero, and NaN passes nothing.
    rows = (errors / sizes).where(errors != 0, 0).nan_to_num(math.inf, math.inf)
    lses = (lse - want_lse).abs().where(lse != want_lse, 0).nan_to_num(math.inf, math.inf)
    whole = errors.norm() / sizes.norm().clamp(min=1e-300)
    worst_row, worst_lse, total = torch.stack([rows.max(), lses.max(), whole]).tolist()
    row_bound = bound.row * (2 if out.size(-1) < _NARROW_BELOW else 1)
    if worst_row > row_bound or worst_lse > bound.lse:
        name, found, limit = (
            ("out", rows, row_bound) if worst_row > row_bound else ("lse", lses, bound.lse)
        )
        where = [int(i) for i in torch.unravel_index(found.argmax(), found.shape)]
        raise GateFailure(f"{name}{where} is off by {float(found.max()):.2e}; the bound is {limit}")
    require(
        total <= bound.whole or out.numel() < _WHOLE_FROM_ELEMENTS,
        f"out is off by {total:.2e} as a whole; the bound is {bound.whole}",
    )
    return total


def assert_value(got: Tensor, want: Tensor | float, name: str = "out", atol: float = 0.0) -> None:
    """For exact cases: `want`, which is broadcast, rounded to the dtype of `got`."""
    expected = torch.as_tensor(want, dtype=torch.float64).to(got.device, got.dtype).expand_as(got)
    wrong = ~((got == expected) | ((got - expected).abs() <= atol))
    if wrong.any():
        where = tuple(wrong.nonzero()[0].tolist())
        raise GateFailure(
            f"{name}{list(where)} is {got[where].item()}, not {expected[where].item()}"
        )


def assert_same_bits(got: Pair, want: Pair, when: str) -> None:
    for name, a, b in zip(("out", "lse"), got, want, strict=True):
        bits = [t.flatten().contiguous().view(torch.uint8) for t in (a, b)]
        require(torch.equal(*bits), f"{name} has other bits {when}")
