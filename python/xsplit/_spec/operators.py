"""Each operator's tensors and settings, declared once.

These rows drive the sorting of a call's arguments, their checks, the fields of `Problem`, the
schemas for torch.compile and the kernels' argument struct. An operand that is not required, and a
setting that reaches the kernels, is a *feature*: only a variant that declares it serves a call
that sets it.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

DECODE, MLA, SPARSE = OPERATORS = ("decode", "mla_decode", "sparse_decode")
_PAGED = (DECODE, MLA)


class Holds(Enum):
    """What a tensor holds, which decides its dtypes."""

    QUERIES = auto()
    CACHE = auto()
    BLOCK_SCALES = auto()
    INDICES = auto()  # int32 or int64; the struct has a flag NAME_int64
    FLOATS = auto()  # float32 or q's dtype; the struct has a flag NAME_float32
    FLOAT32 = auto()
    BOOLS = auto()
    PREFIXES = auto()


class Operand(NamedTuple):
    """A tensor. The struct has its address, which is null where it is absent."""

    name: str
    holds: Holds
    operators: tuple[str, ...]
    required: bool = False
    # The shapes that it may have. B, Hq and Hkv are the call's, "rows" is all but q's last axis,
    # and other names are free. With none, the operator's own checks look at the tensor.
    shapes: tuple[str, ...] = ()

    @property
    def has_batch_sizes(self) -> bool:
        """Whether its shape follows the batch, and not the layer."""
        if self.shapes:
            return any(axis in ("B", "rows") for axes in self.shapes for axis in axes.split())
        return self.holds not in (Holds.CACHE, Holds.BLOCK_SCALES)


class Setting(NamedTuple):
    """A plain value. The struct has a field for an int or a float, and a flag for a bool."""

    name: str
    type: type
    operators: tuple[str, ...]
    default: Any = None  # of the argument
    off: Any = None  # the value that asks nothing of a kernel; None is 0 in the struct
    least: int = 1  # of an int
    host_only: bool = False  # the operator's own checks use it up


OPERANDS = (
    Operand("q", Holds.QUERIES, OPERATORS, required=True),
    Operand("k", Holds.CACHE, OPERATORS, required=True),
    Operand("v", Holds.CACHE, (DECODE,), required=True),
    Operand("seq_lens", Holds.INDICES, _PAGED, required=True),
    Operand("block_table", Holds.INDICES, _PAGED),
    Operand("page_indptr", Holds.INDICES, _PAGED),
    Operand("seq_starts", Holds.INDICES, (DECODE,), shapes=("B",)),
    Operand("cu_seqlens_q", Holds.INDICES, _PAGED),
    Operand("draft_mask", Holds.BOOLS, (DECODE,)),
    Operand("sinks", Holds.FLOATS, (DECODE, SPARSE), shapes=("Hq",)),
    Operand("rel_bias", Holds.FLOATS, (DECODE,), shapes=("rows E",)),
    Operand("alibi_slopes", Holds.FLOATS, (DECODE,), shapes=("Hq",)),
    Operand("k_scales", Holds.FLOAT32, OPERATORS, shapes=("", "1", "Hkv")),
    Operand("v_scales", Holds.FLOAT32, OPERATORS, shapes=("", "1", "Hkv")),
    Operand("main_indices", Holds.INDICES, (SPARSE,), required=True),
    Operand("main_lengths", Holds.INDICES, (SPARSE,)),
    Operand("main_indptr", Holds.INDICES, (SPARSE,)),
    Operand("extra", Holds.CACHE, (SPARSE,)),
    Operand("extra_indices", Holds.INDICES, (SPARSE,)),
    Operand("extra_lengths", Holds.INDICES, (SPARSE,)),
    Operand("extra_indptr", Holds.INDICES, (SPARSE,)),
    Operand("k_block_scales", Holds.BLOCK_SCALES, (DECODE,)),
    Operand("v_block_scales", Holds.BLOCK_SCALES, (DECODE,)),
    Operand("prefixes", Holds.PREFIXES, _PAGED),
)

SETTINGS = (
    Setting("max_q_len", int, _PAGED, host_only=True),
    Setting("scale", float, OPERATORS, off=1.0),  # includes a k_scale that was given as a number
    Setting("k_scale", float, OPERATORS, host_only=True),
    Setting("v_scale", float, OPERATORS, off=1.0),
    Setting("causal", bool, _PAGED, default=True, off=False),
    Setting("window", int, (DECODE,)),
    Setting("softcap", float, (DECODE,)),
    # What the prefixes were found for.
    Setting("prefixes_layer", str, _PAGED, host_only=True),
    Setting("prefixes_page_size", int, _PAGED, host_only=True),
    Setting("prefixes_q_len", int, _PAGED, host_only=True),
    Setting("main_format", str, (SPARSE,), host_only=True),
    Setting("extra_format", str, (SPARSE,)),  # None where it is main's
    Setting("main_fp8", str, (SPARSE,), off="e4m3fn"),
    Setting("extra_fp8", str, (SPARSE,), off="e4m3fn"),
)
KERNEL_SETTINGS = tuple(setting for setting in SETTINGS if not setting.host_only)

# What users call a row, where that is not its name. An argument that names both an operand and a
# setting takes a tensor or a number. A latent cache's one scale is its keys' and its values'.
_KV_SCALE = dict.fromkeys(("k_scales", "v_scales", "k_scale", "v_scale"), "kv_scale")
_ARGUMENTS = {
    DECODE: {"k": "k_cache", "v": "v_cache", "k_scales": "k_scale", "v_scales": "v_scale"},
    MLA: {"k": "kv_cache", **_KV_SCALE},
    SPARSE: {
        "k": "main.cache",
        "extra": "extra.cache",
        **_KV_SCALE,
        **{
            f"{part}_{field}": f"{part}.{field}"
            for part in ("main", "extra")
            for field in ("indices", "lengths", "indptr", "format", "fp8")
        },
    },
}

FEATURES = frozenset(
    [operand.name for operand in OPERANDS if not operand.required]
    + [setting.name for setting in KERNEL_SETTINGS]
)


def argument_name(operator: str, name: str) -> str:
    return _ARGUMENTS[operator].get(name, name)


def operands_of(operator: str) -> tuple[Operand, ...]:
    return tuple(operand for operand in OPERANDS if operator in operand.operators)


def settings_of(operator: str) -> tuple[Setting, ...]:
    return tuple(setting for setting in SETTINGS if operator in setting.operators)


def operands_holding(holds: Holds) -> tuple[str, ...]:
    return tuple(operand.name for operand in OPERANDS if operand.holds is holds)


def kernel_settings(of_type: type) -> tuple[str, ...]:
    return tuple(setting.name for setting in KERNEL_SETTINGS if setting.type is of_type)
