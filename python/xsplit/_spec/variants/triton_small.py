"""The kernels that are not attention: their tiles and their arguments.

Dtypes and widths are values in the struct, so one variant serves all. Strides count bytes.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..abi import Field
from ..cache_formats import BFLOAT16, E4M3FN, E4M3FNUZ, E5M2, FLOAT16, FLOAT32

# A struct's `kind` is a place in this list. The kernels rely on the fp8 types coming last.
KINDS = (BFLOAT16, FLOAT16, FLOAT32, E4M3FN, E4M3FNUZ, E5M2)

KV_HEADS, KV_PAIRS = 4, 64  # a block of write_kv holds this many pairs of dims of this many heads
LATENT_DIMS = 128  # a block of write_latents holds one group of up to this many dims
SMALLEST_AMAX = 1e-4  # of a packed group, so that its multiplier is never 0
MERGE_ROWS, MERGE_DIMS = 4, 128
MERGE_POINTERS = 8  # the most parts that can lie in tensors of their own


class SmallKernel(NamedTuple):
    name: str
    warps: int
    pointers: tuple[Field, ...]
    scalars: tuple[Field, ...]  # widest first, so that none needs padding
    cache: str = ""  # the dtype of a variant that serves only the simplest calls

    @property
    def source(self) -> str:
        return f"{self.name}.py"

    def pack_scalars(self, values: Mapping[str, Any]) -> bytes:
        """A field that `values` lacks is 0, and so is the rest of a short list."""
        packed = b""
        for name, code, length, _ in self.scalars:
            own = values.get(name, ())
            own = own if isinstance(own, Sequence) else [own]
            packed += struct.pack(f"<{length}{code}", *own, *[0] * (length - len(own)))
        return packed + bytes(-len(packed) % 8)


def _fields(code: str, names: str, length: int = 1) -> tuple[Field, ...]:
    return tuple(Field(name, code, length) for name in names.split())


# A list of three is for the keys, the values and the queries.
WRITE_KV = SmallKernel(
    "write_kv",
    4,
    (
        *_fields("Q", "source target scales bounds", 3),
        *_fields("Q", "places positions table cos sin new_lengths"),
    ),
    (
        # Token t lies at (t // row_tokens, t % row_tokens) of its source, and of the queries'
        # target. That is also its request and its offset in it, unless there are `bounds`.
        *_fields("q", "source_row_stride source_token_stride source_head_stride", 3),
        *_fields("q", "target_page_stride target_token_stride target_head_stride", 3),
        *_fields("q", "cos_stride sin_stride sin_offset table_stride"),
        *_fields("i", "first_block tokens row_tokens heads width source_kind target_kind", 3),
        *_fields("i", "scaled scale_stride wide_bounds", 3),
        # A token's position is its request's entry of `positions`, plus `advance` times its offset.
        *_fields("i", "rotated_pairs advance", 3),
        *_fields("i", "rotary_kind rotary_rows interleaved"),
        # With `appends`, `places` has each request's length so far; else each token's slot.
        *_fields("i", "appends batch pages page_size table_width"),
        *_fields("i", "wide_places wide_positions wide_table"),
        *_fields("f", "scale", 3),
    ),
)

# WRITE_KV with two more tensors. Its targets are the codes, whose kind it ignores.
WRITE_NVFP4 = SmallKernel(
    "write_nvfp4",
    WRITE_KV.warps,
    (*WRITE_KV.pointers, *_fields("Q", "block_scales", 2)),
    (
        *_fields("q", "block_page_stride block_token_stride block_head_stride", 2),
        *_fields("q", "block_offset"),  # from `block_scales` to the first of them
        *WRITE_KV.scalars,
    ),
)

# A token is `groups` groups of scaled codes, then a tail. A plain cache has only the tail.
WRITE_LATENTS = SmallKernel(
    "write_latents",
    1,
    _fields("Q", "cache source slots scales"),
    (
        *_fields("q", "source_stride page_stride token_stride scale_offset scale_stride"),
        *_fields("i", "source_kind code_kind tail_kind wide_slots pages page_size width"),
        *_fields("i", "groups group_dims tail_offset power_of_two stores_exponent scaled"),
        *_fields("f", "largest scale"),
    ),
)

# Rows have two axes. Parts that are `stacked` lie a part stride apart, from the first pointer on.
MERGE_STATES = SmallKernel(
    "merge_states",
    4,
    (*_fields("Q", "outs lses", MERGE_POINTERS), *_fields("Q", "out lse")),
    (
        *_fields("q", "out_outer_stride out_inner_stride", MERGE_POINTERS),
        *_fields("q", "lse_outer_stride lse_inner_stride", MERGE_POINTERS),
        *_fields("q", "out_part_stride lse_part_stride"),
        *_fields("i", "parts stacked rows inner_rows width out_kind lse_kind"),
    ),
)

FIND_PREFIXES = SmallKernel(
    "find_prefixes",
    8,
    _fields("Q", "words seq_lens table page_indptr cu_seqlens_q"),
    (
        *_fields("q", "table_stride"),  # in entries
        *_fields("i", "phase batch table_width page_size max_keys max_q_len most_queries"),
        *_fields("i", "least_saved_grains wide_lens wide_table wide_indptr wide_bounds"),
    ),
)

SIMPLE_WRITE_KV = {
    KINDS.index(element): WRITE_KV._replace(cache=element.name) for element in (BFLOAT16, FLOAT16)
}
SMALL_KERNELS = {
    kernel.source: kernel
    for kernel in (WRITE_KV, WRITE_NVFP4, WRITE_LATENTS, MERGE_STATES, FIND_PREFIXES)
}
