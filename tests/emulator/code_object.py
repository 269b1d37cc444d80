"""Reads an hsaco: its memory image, kernel descriptor, arguments and instructions."""

import re
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

from xsplit_build.hip_toolchain import llvm_tool
from xsplit_build.toolchain import run

from . import disassembly

_LOADABLE_SEGMENT = 1
# How many scalar registers each bit of the descriptor's kernel_code_properties asks for.
_USER_REGISTERS = (4, 2, 2, 2, 2, 2, 1)
_ARGUMENTS_BIT = 3
_FIRST_BLOCK_ID_BIT = 7


@dataclass
class CodeObject:
    arch: str
    memory: bytearray  # the segments, at their own addresses
    instructions: list[disassembly.Instruction]
    entry: int  # an index into the instructions
    static_lds_bytes: int
    max_threads: int
    argument_bytes: int  # what the caller supplies
    segment_bytes: int  # those and the hidden arguments
    hidden_arguments: dict[str, tuple[int, int]]  # offset and size
    arguments_register: int
    block_registers: list[int]


def _memory(image):
    (headers,), (size, count) = (
        struct.unpack_from("<Q", image, 32),
        struct.unpack_from("<HH", image, 54),
    )
    memory = bytearray()
    for header in range(headers, headers + size * count, size):
        kind, _, offset, address, _, stored, total = struct.unpack_from("<IIQQQQQ", image, header)
        if kind == _LOADABLE_SEGMENT:
            memory = memory.ljust(address + total, b"\0")
            memory[address : address + stored] = image[offset : offset + stored]
    return memory


def _arguments(notes):
    found = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", notes)
    places = [(kind, int(offset), int(size)) for offset, size, kind in found]
    hidden = {kind: (at, size) for kind, at, size in places if kind.startswith("hidden")}
    return max((at + size for kind, at, size in places if kind not in hidden), default=0), hidden


def _registers(properties, resources):
    """Where a wave finds its arguments' address and its block's id; -1 for what it does not get."""
    before = sum(
        n * (properties >> bit & 1) for bit, n in enumerate(_USER_REGISTERS[:_ARGUMENTS_BIT])
    )
    wanted = [resources >> _FIRST_BLOCK_ID_BIT + axis & 1 for axis in range(3)]
    first = resources >> 1 & 31
    blocks = [first + sum(wanted[:axis]) if wanted[axis] else -1 for axis in range(3)]
    return before if properties >> _ARGUMENTS_BIT & 1 else -1, blocks


def read(image, symbol):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.hsaco")
        path.write_bytes(image)
        notes = run([llvm_tool("llvm-readelf"), "--notes", "--dyn-syms", path])
        instructions = disassembly.parse(run([llvm_tool("llvm-objdump"), "-d", path]))
    memory = _memory(image)
    descriptor = int(re.search(rf"(\w{{16}}) .* {re.escape(symbol)}\.kd", notes)[1], 16)
    lds, _, segment, to_entry, resources, properties = struct.unpack_from(
        "<III4xq28xIH", memory, descriptor
    )
    argument_bytes, hidden = _arguments(notes)
    return CodeObject(
        re.search(r"amdhsa--(gfx\w+)", notes)[1],
        memory,
        instructions,
        [instruction.address for instruction in instructions].index(descriptor + to_entry),
        lds,
        int(re.search(r"\.max_flat_workgroup_size: +(\d+)", notes)[1]),
        argument_bytes,
        segment,
        hidden,
        *_registers(properties, resources),
    )
