"""How many blocks of a CUDA kernel share an SM."""

from ...targets import KIB, Target


def blocks_per_sm(target: Target) -> int:
    """Two where they fit, so that one block's loads cover the other's change of split."""
    return 2 if target.sm_shared_bytes > 200 * KIB else 1
