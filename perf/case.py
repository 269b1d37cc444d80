"""What is timed: a shape and a batch. Queries are bf16, and pages are shuffled."""

from dataclasses import dataclass, replace

import torch

import xsplit

STEP, DROP_IN = "step", "step, drop-in"  # the groups that also rotate and append


@dataclass(frozen=True)
class Case:
    name: str
    shape: xsplit.GqaShape | xsplit.MlaShape | xsplit.SparseShape
    lens: tuple[int, ...]  # of each request, or of each row's main list
    q_len: int | tuple[int, ...] = 1  # a tuple makes it an engine's batch, with ragged queries
    extra: int = 0  # entries of each row's extra list
    family: str = ""  # its group, if the shape does not decide that
    # A tree of shared prefixes, from the roots down: each level's nodes, and the keys of one.
    shared: tuple[tuple[int, int], ...] = ()

    @property
    def from_engine(self) -> bool:
        return isinstance(self.q_len, tuple)

    @property
    def q_lens(self) -> tuple[int, ...]:
        return self.q_len if isinstance(self.q_len, tuple) else (self.q_len,) * len(self.lens)

    @property
    def max_q_len(self) -> int:
        return max(self.q_lens)

    @property
    def cache_bytes(self) -> int:
        """What one call must read."""
        keys = sum(self.lens) + self.extra * len(self.lens)
        keys -= sum((len(self.lens) - nodes) * own for nodes, own in self.shared)
        return keys * self.shape.kv_heads * self.shape.key_bytes

    @property
    def has_rivals(self) -> bool:
        """The rivals are not wired to NVFP4, fp8 latents or DeepSeek-V4.1's records."""
        if isinstance(self.shape, xsplit.GqaShape):
            return self.shape.cache != "nvfp4"
        return self.shape.cache in ("bfloat16", "v4", "v32")

    @property
    def group(self) -> str:
        if self.family or isinstance(self.shape, xsplit.GqaShape):
            return self.family or "gqa"
        kind = "mla" if isinstance(self.shape, xsplit.MlaShape) else "sparse"
        return f"{kind}, {'64+' if self.shape.heads >= 64 else 'few'} heads"

    def within(self, group: str, prefix: str) -> "Case":
        return replace(self, name=f"{prefix}-{self.name}", family=group)


def gqa_shape(q_heads: int, kv_heads: int, dim: int = 128, fp8: bool = False) -> xsplit.GqaShape:
    kv_dtype = torch.float8_e4m3fn if fp8 else None
    return xsplit.GqaShape(q_heads, kv_heads, dim, torch.bfloat16, kv_dtype)


def sparse_case(format: str, heads: int, rows: int, main: int, extra: int = 0) -> Case:
    name = f"{format}-h{heads}-r{rows}-{main}" + (f"+{extra}" if extra else "")
    return Case(name, xsplit.SparseShape(heads, format), (main,) * rows, extra=extra)


def tree_case(
    name: str, shape: xsplit.GqaShape | xsplit.MlaShape, *levels: tuple[int, int]
) -> Case:
    """The last of the `levels` is the requests' own. Those before it must fill their pages."""
    length = sum(keys for _, keys in levels)
    return Case(name, shape, (length,) * levels[-1][0], shared=levels[:-1])


def engine_case(
    name: str, shape: xsplit.GqaShape | xsplit.MlaShape, *runs: tuple[int, int, int]
) -> Case:
    """Each run is a count of requests, their keys and their queries."""
    requests = [(keys, queries) for count, keys, queries in runs for _ in range(count)]
    lens, q_lens = zip(*requests, strict=True)
    return Case(name, shape, lens, q_lens)
