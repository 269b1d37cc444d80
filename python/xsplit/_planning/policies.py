"""The kernel and the schedule that each policy gives a request. No other request changes them."""

from collections.abc import Sequence
from typing import NamedTuple

from .._problem.checks.scalars import MAX_SPLITS
from .._problem.shapes import MlaShape, Shape, SparseShape, group_size
from .folding import prefer_folding
from .kernels import Kernel, choose_kernel, family_of, resident_teams
from .latent_rules import TALL_ROWS, latent_chunk, lone_chunks
from .rules import Balanced, Positional, Schedule, SplitConfig, ceil_div

POLICIES = ("tuned", "pin", "per_token")

# Fixed splits need scratch for every chunk of every row, so this caps their count.
_SCRATCH_PER_TOKEN = 4 << 20
_EVEN_KEYS = 2**21  # the chunks at fixed positions reach this far; the last one takes all the rest
_USUAL_LIST = 2048  # entries, which should lie in chunks of one length
_MANY_ROWS = 16
_NARROW_DIMS = 128  # the kernels of wider heads take longer to begin a split
# A pipeline of warpgroups takes about as long to start as to read this many tiles. So a small batch
# waits under twice as long for such a chunk as it must.
_PIPELINED_TILES = 16
# With no more of either, a tall kernel's partial results are small enough for shorter chunks.
_HALF_ROWS, _HALF_DIMS = 32, 64
# Many short requests of small keys would spend as long on their merge as on their keys.
_SMALL_KEY_BYTES, _SMALL_KEYS_CHUNK = 256, 384


def _keys_per_partial(shape: Shape, q_len: int = 1) -> int:
    """How many keys take as many bytes as the partial result of one split."""
    return ceil_div(group_size(shape) * q_len * shape.value_dim * 4, shape.key_bytes)


def kernels_for(
    policy: str, rule: Schedule | None, kernels: Sequence[Kernel]
) -> tuple[Kernel, ...]:
    """Of a backend's kernels. An invariant policy's own rule takes those that fold."""
    if policy == "tuned" or rule:
        return tuple(kernel for kernel in kernels if not kernel.folds)
    return prefer_folding(kernels)


def is_wide(shape: Shape) -> bool:
    return shape.operator == "decode" and shape.head_dim > _NARROW_DIMS


def _chunk(policy: str, shape: Shape, kernel: Kernel, q_len: int) -> int:
    """A fixed chunk is paid for in full batches too, so it must dwarf its partial result."""
    if kernel.folds:
        return latent_chunk(shape, kernel, q_len)
    if kernel.runs_ahead:
        small = group_size(shape) * q_len <= _HALF_ROWS or shape.value_dim <= _HALF_DIMS
        return (_PIPELINED_TILES >> (small and policy == "pin")) * kernel.tile
    costly = isinstance(shape, MlaShape) or group_size(shape) * q_len > _MANY_ROWS
    least = 512 if policy == "pin" and costly else 256 if policy == "pin" or is_wide(shape) else 128
    keys = 1 << (max(least, 4 * _keys_per_partial(shape, q_len)) - 1).bit_length()
    return max(keys, _SMALL_KEYS_CHUNK) if shape.key_bytes <= _SMALL_KEY_BYTES else keys


def _positional(chunk: int, wanted: int, most: int) -> Positional:
    """The most chunks a level, up to `wanted`, with which `most` chunks reach far enough."""

    def levels(level_chunks: int) -> int:
        return ceil_div(_EVEN_KEYS, chunk * level_chunks).bit_length()

    width = next((n for n in range(min(wanted, MAX_SPLITS), 1, -1) if n * levels(n) <= most), 1)
    return Positional(chunk, width, width * levels(width))


def schedule_for(policy: str, shape: Shape, kernels: Sequence[Kernel], q_len: int = 1) -> Schedule:
    kernel = choose_kernel(kernels, shape, q_len)
    if policy == "tuned":
        # A second tile is soon read, but a split of many rows must outweigh its partial result.
        keys = _keys_per_partial(shape)
        return Balanced(keys if keys > 2 * kernel.tile else kernel.tile)
    chunk = min(_chunk(policy, shape, kernel, q_len), 2**16)
    teams = max(2, resident_teams(kernel, shape, q_len))
    most = max(8, _SCRATCH_PER_TOKEN // (shape.q_heads * shape.value_dim * 4))
    # Index lists are often padded, so their width must not move a split even under "pin".
    if isinstance(shape, SparseShape):
        level_chunks = max(4, _USUAL_LIST // chunk) if kernel.folds else min(2, max(1, most // 16))
        return Positional(chunk, level_chunks, 8 * level_chunks)
    if kernel.folds:
        # Spreading has room for a short line only, so a long request must fill the GPU by itself.
        wanted = lone_chunks(teams)
        if policy == "per_token":
            return _positional(chunk, wanted, 8 * wanted)
        most = max(most, wanted)
    if policy == "per_token":
        return _positional(chunk, teams // 2, most)
    return SplitConfig(chunk, min(teams, most, MAX_SPLITS))


class Band(NamedTuple):
    """The requests with at least `first_q_len` queries, and too few for the next band."""

    first_q_len: int
    kernels: Sequence[Kernel]
    schedule: Schedule


def bands_for(
    policy: str, shape: Shape, kernels: Sequence[Kernel], schedule: Schedule, own_rule: bool
) -> list[Band]:
    """Under "pin" a request's own count of queries picks its family of kernels, and its chunks.

    "per_token" promises the same bits for any count, so there the heads alone pick it.
    """
    if policy == "tuned":
        return [Band(0, kernels, schedule)]
    bands = [Band(0, family_of(kernels, choose_kernel(kernels, shape, 1)), schedule)]
    if policy == "pin" and not isinstance(shape, SparseShape):
        for q_len in range(2, kernels[-1].rows // group_size(shape) + 2):
            kernel = choose_kernel(kernels, shape, q_len)
            outgrows = group_size(shape) * (q_len - 1) <= _HALF_ROWS < group_size(shape) * q_len
            other_family = kernel not in bands[-1].kernels
            if other_family or (outgrows and kernel.rows >= TALL_ROWS):
                rule = schedule if own_rule else schedule_for(policy, shape, kernels, q_len)
                if other_family or rule != bands[-1].schedule:
                    bands.append(Band(q_len, family_of(kernels, kernel), rule))
    return bands
