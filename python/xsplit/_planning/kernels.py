"""The split kernels that each backend has for a shape, and the choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Self

from .._errors import BackendError
from .._problem.shapes import Shape, group_size, kernel_key
from .._spec.formats import HALF_DTYPES
from .._spec.forms import Form
from .._spec.operators import FEATURES
from .._spec.targets import CPU, TARGETS, DeviceFacts, Target, target_for
from .._spec.variants import triton, variants
from .._spec.variants.variant import Pace, Variant
from .rules import ceil_div

# It shares its arithmetic with the reference, which defines every feature.
TORCH_VARIANT = Variant(
    "torch",
    "torch",
    "",
    threads=1,
    blocks_per_sm=1,
    rows=256,
    tile=64,
    features=tuple(sorted(FEATURES)),
)


@dataclass(frozen=True)
class Kernel:
    """A split kernel as a plan records it; `Variant` and `Folding` explain the fields."""

    name: str
    rows: int
    tile: int
    blocks: int  # how many the whole device holds at once
    family: str
    gap: int = 0
    blocks_per_sm: int = 1
    spread_bytes: int = 0
    spread_cost: float = field(default=0, compare=False)  # these two change no result
    finish_cost: float = field(default=0, compare=False)
    pace: Pace | None = None
    least_rows: int = 0
    runs_ahead: bool = False
    runs_beside: bool = False  # the kernel of groups and the private one can work at once

    @classmethod
    def of(cls, variant: Variant, sm_count: int, runs_beside: bool = False) -> Self:
        return cls(
            name=variant.name,
            rows=variant.rows,
            tile=variant.tile,
            blocks=variant.blocks_per_sm * sm_count,
            family=variant.family or variant.name,
            gap=variant.gap,
            blocks_per_sm=variant.blocks_per_sm,
            spread_bytes=variant.spread_bytes,
            spread_cost=variant.folding.spread_cost if variant.folding else 0,
            finish_cost=variant.folding.finish_cost if variant.folding else 0,
            pace=variant.pace,
            least_rows=variant.least_rows or variant.rows // 2 + 1,
            runs_ahead=variant.runs_ahead,
            runs_beside=runs_beside,
        )

    @property
    def folds(self) -> bool:
        return self.spread_bytes > 0


def target_of(facts: DeviceFacts) -> Target:
    """The limits and costs to plan with, also for a device that has no wheel."""
    # Triton's interpreter takes tilings that use no instruction of one vendor's own.
    return TARGETS["gfx942"] if facts.arch == CPU.arch else triton.target_of(facts.arch)


@cache
def native_variants(target: Target) -> dict[str, Variant]:
    """By name."""
    return {variant.name: variant for variant in variants(target, target.backend)}


def split_variants(backend: str, target: Target, shape: Shape) -> Sequence[Variant]:
    """Fewest rows first. Raises BackendError if there is none."""
    key = kernel_key(shape)
    if backend == "torch":
        return [TORCH_VARIANT]
    if backend == "triton":
        if shape.dtype not in HALF_DTYPES:
            raise BackendError(f"it needs bfloat16 or float16 queries, and these are {shape.dtype}")
        if not (compiled := triton.split_variants(target, key)):
            raise BackendError(f"it has no kernel for a {key.cache} cache")
        return compiled
    own = native_variants(target).values()
    serving = [v for v in own if key in v.serves and v.form is Form.GENERAL]
    if not serving:
        raise BackendError(
            f"{target.wheel} has no {key.operator} kernel for {key.dtype} queries on a "
            f"{key.cache} cache with widths {key.head_dim}/{key.value_dim}"
        )
    return sorted(serving, key=lambda variant: variant.rows)


def split_kernels(
    backend: str, facts: DeviceFacts, shape: Shape, target: Target | None = None
) -> tuple[Kernel, ...]:
    """From the table of variants alone: neither the device nor its wheel need be present."""
    if backend in ("cuda", "hip") and target is None:
        target = target_for(facts.arch)
        if target is None or target.backend != backend:
            raise BackendError(f"xsplit has no {backend} kernels for {facts.arch}")
    # The torch backend runs its teams in turn, so a GPU's worth of them would only add launches.
    sm_count = CPU.sm_count * shape.kv_heads if backend == "torch" else facts.sm_count
    target = target or target_of(facts)
    beside = backend == "cuda" and target.overlaps
    return tuple(Kernel.of(v, sm_count, beside) for v in split_variants(backend, target, shape))


def _best_fit(kernels: Sequence[Kernel], rows: int) -> Kernel:
    """The tallest kernel that suits `rows`."""
    return next((k for k in reversed(kernels) if rows >= k.least_rows), kernels[0])


def choose_kernel(kernels: Sequence[Kernel], shape: Shape, q_len: int) -> Kernel:
    return _best_fit(kernels, group_size(shape) * q_len)


def family_of(kernels: Sequence[Kernel], kernel: Kernel) -> list[Kernel]:
    """Those that give a row the same bits as `kernel`."""
    return [other for other in kernels if other.family == kernel.family]


def row_tiles(kernel: Kernel, shape: Shape, q_len: int = 1) -> int:
    """The blocks that one KV head of one request takes."""
    return ceil_div(group_size(shape) * q_len, kernel.rows)


def resident_teams(kernel: Kernel, shape: Shape, q_len: int = 1) -> int:
    return max(1, kernel.blocks // (shape.kv_heads * row_tiles(kernel, shape, q_len)))
