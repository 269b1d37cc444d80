"""The one argument struct that every kernel takes. The C header is generated from it.

Strides count elements of their tensor. An absent tensor is a null pointer.
"""

import struct
from collections.abc import Mapping
from enum import IntEnum
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from . import cache_formats, forms, prefixes
from .operators import OPERANDS, Holds, kernel_settings, operands_holding

MAX_STEPS = 8
UNSPREAD_KEYS = 128  # a request of no more ends sooner than a finisher would add its tiles up
ENTRY = "xsplit_kernel"  # the symbol of every native kernel


class Mode(IntEnum):
    """Where splits fall; `_planning/schedule.py` defines each."""

    BALANCED = 0
    CHUNKED = 1
    POSITIONAL = 2


class Role(IntEnum):
    """What a split kernel reads. A call with prefixes launches one of each of the last two."""

    UNSHARED = 0
    PRIVATE = 1  # whole requests, where the batch turns out to have no groups
    GROUPED = 2


class Field(NamedTuple):
    name: str
    code: str  # as the struct module spells it
    length: int = 1
    stride_of: str = ""  # the tensor whose alignment this stride shares


def _fields(code: str, *names: str) -> tuple[Field, ...]:
    return tuple(Field(name, code) for name in " ".join(names).split())


def _strides(tensor: str, axes: str) -> tuple[Field, ...]:
    return tuple(Field(f"{tensor}_{axis}_stride", "q", stride_of=tensor) for axis in axes.split())


# `k` is also the cache of mla_decode and the main cache of sparse_decode.
POINTERS = _fields("Q", *(operand.name for operand in OPERANDS), "out lse scratch")

# Bit i of `Args.flags` is FLAGS[i].
INDEX_TENSORS = operands_holding(Holds.INDICES)
FLOAT_TENSORS = operands_holding(Holds.FLOATS)
CACHES = operands_holding(Holds.CACHE)
BLOCK_SCALES = operands_holding(Holds.BLOCK_SCALES)
FLAGS = (
    *(f"{name}_int64" for name in INDEX_TENSORS),
    *(f"{name}_float32" for name in FLOAT_TENSORS),
    "q_bfloat16",  # also out's dtype; else float16
    *kernel_settings(bool),
    "main_fnuz",
    "extra_fnuz",
    # Some cache pointer or stride is no multiple of 16 bytes, or one of block scales no multiple
    # of the greatest power of two, up to 16, that divides their row.
    "unaligned",
    "main_fp4",  # the cache is "v41_fp4"
    "extra_fp4",
)
assert len(FLAGS) < 32, "`Args.flags` is one int"

SCALARS = (
    # Query token t (of `tokens`) lies at (t // batch_tokens) * batch_stride
    # + (t % batch_tokens) * token_stride in q, out and rel_bias. lse is dense [tokens, q_heads].
    # q and out always have 16-byte aligned pointers and strides.
    *_strides("q", "batch token head"),
    *_strides("out", "batch token head"),
    *_fields("q", "bias_batch_stride bias_token_stride bias_head_stride"),
    *_strides("k", "page token head"),
    *_strides("v", "page token head"),
    *_strides("extra", "page token"),
    *_strides("k_block_scales", "page token head"),
    *_strides("v_block_scales", "page token head"),
    *_fields("q", "mask_batch_stride mask_row_stride"),
    # A width is the entries of one row, or of the whole tensor where it is flat (stride 0).
    # With no block table, request b owns page b.
    *_fields("q", "table_stride table_width main_stride main_width extra_stride extra_width"),
    # Scratch, when `merges`: int32 [tokens, 2] at its start, each token's first split and one past
    # its last; float32 [slots, q_heads] base-2 lse, without the sink, at `partial_lse_offset`
    # bytes; float32 [slots, q_heads, value_dim] normalised outputs, without v_scale, at
    # `partial_out_offset`. Split s of token t uses slot t * token_slots + s * split_slots, and
    # s < split_limit. A request with one split writes out and lse itself, and uses no slot.
    *_fields("q", "partial_lse_offset partial_out_offset"),
    # A folding kernel spreads a line of up to `spread_limit` tiles. If that is not 0, scratch also
    # holds int32 [batch] places of each request's first tile, or -1 where the line is longer, and
    # the tiles' results in the kernel's own layout.
    *_fields("q", "place_offset tile_result_offset"),
    *_fields("i", "spread_limit"),
    *_fields("i", "flags batch tokens batch_tokens max_q_len"),
    *_fields("i", "q_heads kv_heads group head_dim value_dim"),
    # n // page_size == (n * page_magic) >> page_shift in 64 bits, for 0 <= n < 2**31.
    *_fields("i", "pages page_size page_shift extra_pages extra_page_size extra_page_shift"),
    *_fields("I", "page_magic extra_page_magic"),
    # Live lengths are clamped to [0, max_keys], and extra's to [0, max_extra_keys].
    *_fields("i", "max_keys max_extra_keys"),
    # A setting that is None, such as no window or no softcap, is 0.
    *_fields("i", *kernel_settings(int), "bias_extent k_scale_stride v_scale_stride"),
    *_fields("f", *kernel_settings(float)),
    # The split grid is (kv_heads * row_tiles, teams). Block x holds KV head x // row_tiles and the
    # rows from (x % row_tiles) * Variant.rows on; row r is query r // group, head r % group.
    *_fields("i", "mode teams row_tiles min_tiles level_chunks"),
    # Mode.BALANCED: equal requests take only `even_teams`. Requests stay whole where that costs the
    # busiest team at most `split_tiles` more than its share; 0 means never.
    *_fields("i", "even_teams split_tiles"),
    # With `pass_tokens`, a request's queries go onto the line in passes of that many, and only
    # those of requests with `least_q_len` to `most_q_len` queries, among tokens `token_begin` to
    # `token_end`. The merge always keeps to those tokens.
    *_fields("i", "pass_tokens least_q_len most_q_len token_begin token_end"),
    *_fields("i", "merges merge_ways token_slots split_slots split_limit"),
    # The line of Role.GROUPED has up to `group_tokens` tokens, which are numbered from
    # `first_group_token`, past the private parts' slots. Where there are groups, every split leaves
    # a partial result, and the records are [PARTS, tokens, 2]. Those of a group's part hold its
    # first slot, and that plus its count of splits. The groups' `split_slots` and `teams` follow.
    *_fields("i", "role first_group_token group_tokens group_split_slots group_teams"),
    # Where the two split kernels run side by side, the GPU holds `room` blocks of the private one,
    # and a team of groups takes the place of `group_room`. See `_planning/groups.py`.
    *_fields("i", "room group_room group_pace group_start"),
    # Mode.CHUNKED: the first step with keys <= step_keys[i] allows step_splits[i] splits.
    # Mode.POSITIONAL: step_splits[0] is the most chunks.
    Field("step_keys", "i", MAX_STEPS),
    Field("step_splits", "i", MAX_STEPS),
)

POINTER_BLOCK = struct.Struct("<" + "Q" * len(POINTERS))
_SCALAR_BYTES = sum(field.length * struct.calcsize(field.code) for field in SCALARS)
_PADDING = -_SCALAR_BYTES % 8
SIZE = POINTER_BLOCK.size + _SCALAR_BYTES + _PADDING

Scalars = Mapping[str, Any]  # numbers, and for an array its bytes


def _code(field: Field) -> str:
    return field.code if field.length == 1 else f"{field.length * struct.calcsize(field.code)}s"


@cache
def _runs(fixed: frozenset[str]) -> tuple[dict[int, list[Field]], itemgetter, struct.Struct]:
    """The runs of `fixed` fields by number, and how to pack them among the other fields."""
    runs: dict[int, list[Field]] = {}
    keys: list[int | str] = []
    codes = "<"
    for is_fixed, group in groupby(SCALARS, lambda field: field.name in fixed):
        fields = [*group]
        own = "".join(map(_code, fields))
        keys += [len(runs)] if is_fixed else [field.name for field in fields]
        codes += f"{struct.calcsize('<' + own)}s" if is_fixed else own
        if is_fixed:
            runs[len(runs)] = fields
    return runs, itemgetter(*keys), struct.Struct(f"{codes}{_PADDING}x")


class ScalarPacker:
    """Packs the part of the struct that follows the pointers, and its `fixed` fields only once."""

    def __init__(self, fixed: Scalars) -> None:
        runs, self._values, self._struct = _runs(frozenset(fixed))
        packed = {
            number: struct.pack("<" + "".join(map(_code, run)), *(fixed[f.name] for f in run))
            for number, run in runs.items()
        }
        # With all its keys, since a dict that grows takes longer to fill than to pack.
        self.blank: dict[Any, Any] = {f.name: None for f in SCALARS if f.name not in fixed} | packed

    def pack(self, fields: dict[Any, Any]) -> bytes:
        """`fields` is a copy of `blank`, filled in."""
        return self._struct.pack(*self._values(fields))


def _constant(name: str) -> str:
    return "k" + name.title().replace("_", "")


def flag_bits(*names: str) -> int:
    return sum(1 << FLAGS.index(name) for name in names)


def _form_declarations() -> list[str]:
    cleared = ", ".join(f"args.{name} = {{}}" for name in forms.RARE_OPERANDS + forms.RARE_SCALARS)
    return [
        f"enum class Form {{ {', '.join(map(_constant, forms.Form))} }};",
        f"constexpr int kRareFlags = {flag_bits(*forms.RARE_FLAGS)};",
        f"constexpr int kFp4Flags = {flag_bits(*forms.FP4_FLAGS)};",
        f"#define XSPLIT_CLEAR_RARE(args) {cleared}",
    ]


def c_header() -> str:
    """`args.h`, for CUDA and HIP."""
    c_types = {"Q": "char*", "q": "long long", "i": "int", "I": "unsigned", "f": "float"}
    members = [
        f"  {c_types[code]} {name}{f'[{length}]' if length > 1 else ''};"
        for name, code, length, _ in POINTERS + SCALARS
    ]
    lines = [
        "// Generated from the tables in xsplit/_spec.",
        "#pragma once",
        *cache_formats.c_declarations(),
        *prefixes.c_declarations(),
        *_form_declarations(),
        f"constexpr int kMaxSteps = {MAX_STEPS}, kUnspreadKeys = {UNSPREAD_KEYS};",
        *(f"constexpr int {_constant(mode.name)} = {mode.value};" for mode in (*Mode, *Role)),
        *(f"constexpr int {_constant(flag)} = 1 << {bit};" for bit, flag in enumerate(FLAGS)),
        "struct Args {",
        *members,
        "};",
        f"static_assert(sizeof(Args) == {SIZE});",
    ]
    return "\n".join(lines) + "\n"
