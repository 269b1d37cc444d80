"""The schedule that each policy uses. It depends on the shape and the device, never on a call."""

from collections.abc import Sequence

from .._problem.checks.scalars import MAX_SPLITS
from .._problem.shapes import MlaShape, Shape, SparseShape, group_size
from .folding import folded_chunk, prefer_folding
from .kernels import Kernel, choose_kernel, resident_teams
from .rules import Balanced, Positional, Schedule, SplitConfig, ceil_div

POLICIES = ("tuned", "pin", "per_token")

# Fixed splits need scratch for every chunk of every row, so this caps their count.
_SCRATCH_PER_TOKEN = 2 << 20
_LEVELS = 8


def _keys_per_partial(shape: Shape) -> int:
    """How many keys take as many bytes as the partial result of one split."""
    return ceil_div(group_size(shape) * shape.value_dim * 4, shape.key_bytes)


def kernels_for(
    policy: str, rule: Schedule | None, kernels: Sequence[Kernel]
) -> tuple[Kernel, ...]:
    """Of a backend's kernels. An invariant policy's own rule takes those that fold."""
    if policy == "tuned" or rule:
        return tuple(kernel for kernel in kernels if not kernel.folds)
    return prefer_folding(kernels)


def _chunk(policy: str, shape: Shape, kernel: Kernel) -> int:
    """A fixed chunk is paid for in full batches too, so it must dwarf its partial result."""
    if kernel.folds:
        return folded_chunk(shape, kernel)
    least = 512 if policy == "pin" and isinstance(shape, MlaShape) else 128
    return 1 << (max(least, 4 * _keys_per_partial(shape)) - 1).bit_length()


def schedule_for(policy: str, shape: Shape, kernels: Sequence[Kernel]) -> Schedule:
    kernel = choose_kernel(kernels, shape, 1, invariant=True)
    if policy == "tuned":
        # A second tile is soon read, but a split of many rows must outweigh its partial result.
        keys = _keys_per_partial(shape)
        return Balanced(keys if keys > 2 * kernel.tile else kernel.tile)
    chunk = _chunk(policy, shape, kernel)
    teams = max(2, resident_teams(kernel, shape))
    affordable = _SCRATCH_PER_TOKEN // (shape.q_heads * shape.value_dim * 4)
    most = max(_LEVELS, min(MAX_SPLITS, affordable))
    # Index lists are often padded, so their width must not move a split even under "pin".
    if isinstance(shape, SparseShape):
        level_chunks = min(4 if kernel.folds else 2, most // _LEVELS)
    elif policy == "per_token":
        level_chunks = min(teams // 2, most // _LEVELS)
    else:
        return SplitConfig(chunk, min(teams, most))
    return Positional(min(chunk, 2**16), level_chunks, level_chunks * _LEVELS)
