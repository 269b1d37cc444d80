"""The forms of a CUDA split kernel: each is compiled for one kind of call, with the same bits.

A launch brings only the first 40 KB or so of a kernel's code near the SMs. Running the rest costs
microseconds, and the general form is twice that size. The others leave out what their calls lack.
"""

from enum import StrEnum


class Form(StrEnum):
    """All but the first need a call with nothing rare, and a line of under `LONG_LINE` tiles."""

    GENERAL = "general"
    PLAIN = "plain"  # balanced, or unsplit
    FIXED = "fixed"  # as plain, under a fixed rule
    PASSES = "passes"  # its queries are cut, or it takes only some requests or tokens
    PRIVATE = "private"  # these two are the roles of a call with prefixes
    GROUPED = "grouped"
    FP4 = "fp4"  # as plain, with a cache of `FP4_FLAGS`


LONG_LINE = 2**30
# Engines pass ragged queries, flat tables and int64 lengths in every call, so those are not rare.
# A table of split counts is rare too.
RARE_OPERANDS = (
    *("seq_starts", "draft_mask", "rel_bias", "alibi_slopes"),
    *("main_indptr", "extra_indptr"),
)
RARE_SCALARS = ("bias_extent", "softcap")
RARE_FLAGS = (
    *("unaligned", "main_fnuz", "extra_fnuz"),
    *("block_table_int64", "main_indices_int64", "extra_indices_int64"),
)
FP4_FLAGS = ("main_fp4", "extra_fp4")
