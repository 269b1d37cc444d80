"""Runs the kernels on CPU tensors in Triton's interpreter, from the same packed arguments."""

import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from ..._spec import abi
from ..._spec.variants.triton import constants_of
from ..._spec.variants.variant import Variant
from .compiler import KERNELS, TYPES, fields_of, for_each_field

_RUNNING = threading.Lock()  # the interpreter keeps its state in globals


def _typed(variant: Variant, arguments: bytes) -> Any:
    layout = "<" + "".join(f"{field.length}{field.code}" for field in fields_of(variant))
    values = iter(struct.unpack_from(layout, arguments))

    def typed(field: abi.Field) -> tl.tensor:
        # Left to itself, the interpreter would pick a type by the value's size.
        dtype = tl.str_to_ty(TYPES[field.code], None)
        return tl.tensor(TensorHandle(np.array([next(values)], field.code), dtype), dtype)

    return for_each_field(variant, typed)


def submit(launchers: Sequence[tuple[Variant, tuple[int, int], bytes]], pointers: bytes) -> None:
    """As `Driver.submit`, where a launcher is a variant, its grid and its scalars."""
    # Lanes that are masked off may compute anything.
    with _RUNNING, np.errstate(all="ignore"):
        for variant, grid, scalars in launchers:
            KERNELS[variant.source][grid](
                _typed(variant, pointers + scalars), constants_of(variant)
            )
