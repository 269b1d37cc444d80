"""Parses llvm-objdump's listing of AMD machine code."""

import re
import struct
from functools import cache
from typing import NamedTuple

LANES = 64
_NAMED_REGISTERS = {
    **{"vcc": (106, 2), "vcc_lo": (106, 1), "vcc_hi": (107, 1), "m0": (124, 1)},
    **{"exec": (126, 2), "exec_lo": (126, 1), "exec_hi": (127, 1)},
}
_FIRST_ACCUMULATOR = 256
_LINE = re.compile(r"^\s+(\w+) ?(.*?)\s*// ([0-9A-F]+): ([0-9A-F]{8})", re.MULTILINE)
_WORD = re.compile(r"(?:[^\s,\[(]|\[.*?\]|\(.*?\))+")
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])")
_MODIFIER = re.compile(r"([a-z_0-9]{2,})(?::(.+)|\((\d+)\))")
_FLAGS = ("offen", "lds", "clamp", "row_mirror", "row_half_mirror")
_WITHOUT_EFFECT = ("sc0", "sc1", "nt", "glc", "slc", "expcnt")
_SELECTS = ("BYTE_0", "BYTE_1", "BYTE_2", "BYTE_3", "WORD_0", "WORD_1", "DWORD")
_SIGNED_16_BIT = re.compile(r"s_(movk|addk|mulk|cmpk_\w+)_i32")

# The lane that `lane` reads, or -1, where `row` is the first of its row of 16.
_DPP = {
    "row_shl": lambda lane, row, n: lane + n if lane + n < row + 16 else -1,
    "row_shr": lambda lane, row, n: lane - n if lane - n >= row else -1,
    "row_ror": lambda lane, row, n: row + (lane - n) % 16,
    "row_mirror": lambda lane, row, n: lane ^ 15,
    "row_half_mirror": lambda lane, row, n: lane ^ 7,
    "row_bcast": lambda lane, row, n: row - 1 if n == 15 else 31 if lane > 31 else -1,
    "row_newbcast": lambda lane, row, n: row + n,
    "wave_shr": lambda lane, row, n: lane - 1,
    "quad_perm": lambda lane, row, picks: lane // 4 * 4 + picks[lane % 4],
}


class Instruction(NamedTuple):
    address: int
    text: str
    encoded: str  # a line for `parse` in run.cpp


@cache
def _operand(text):
    sign_extend, absolute = text.startswith("sext("), "|" in text
    negate = bool(re.match(r"neg\(|-[|a-z]", text))
    text = re.sub(r"(sext|neg|lit)\(|[|)]|^-(?=[|a-z])", "", text)
    kind, index, count, bits = "o", 0, 0, 0
    if text in _NAMED_REGISTERS:
        kind, (index, count) = "s", _NAMED_REGISTERS[text]
    elif register := _REGISTER.fullmatch(text):
        file, first, last = register[1], register[2] or register[3], register[2] or register[4]
        kind, count = "s" if file == "s" else "v", int(last) - int(first) + 1
        index = int(first) + _FIRST_ACCUMULATOR * (file == "a")
    elif "." in text:
        kind, bits = "r", int.from_bytes(struct.pack("<f", float(text)), "little")
    elif text != "off":
        kind, bits = "i", int(text, 0) % 2**64
    return f"{kind} {index} {count} {bits} {negate:d} {absolute:d} {sign_extend:d}"


def _modifier(name, text, low_bits):
    """A name and a number, or else the 64 lanes of a DPP control."""
    value = [int(n) for n in text[1:-1].split(",")] if text[0] == "[" else text
    if name in _DPP:
        value = value if name == "quad_perm" else int(value)
        return "dpp " + " ".join(str(_DPP[name](n, n // 16 * 16, value)) for n in range(LANES))
    if isinstance(value, list):
        return f"{name} {sum(bit << n for n, bit in enumerate(value))}"
    if name == "dst_unused":
        return {"UNUSED_PAD": "", "UNUSED_PRESERVE": "dst_preserve 1"}[value]
    if value.startswith("swizzle"):
        return f"{name} {low_bits & 0xFFFF}"
    return f"{name} {_SELECTS.index(value) if value in _SELECTS else int(value, 0)}"


@cache
def _encode(mnemonic, rest, low_bits):
    opcode = re.sub(r"_(e32|e64|sdwa|dpp)$", "", mnemonic)
    operands, modifiers = [], []
    if opcode.startswith("global_load_lds"):
        opcode, rest = opcode.replace("_lds", ""), f"{rest} lds"
    for word in _WORD.findall(rest):
        if word.startswith(_WITHOUT_EFFECT):
            continue
        if word in _FLAGS:
            modifiers.append(_modifier(word, "1", low_bits))
        elif (found := _MODIFIER.fullmatch(word)) and found[1] not in ("neg", "sext", "lit"):
            modifiers.append(_modifier(found[1], found[2] or found[3], low_bits))
        else:
            operands.append(word)
    if _SIGNED_16_BIT.fullmatch(opcode):
        operands[-1] = str(low_bits)
    return " ".join([opcode, str(len(operands)), *map(_operand, operands), *modifiers])


def parse(listing):
    """The instructions, with each branch's target as an index into them."""
    lines = _LINE.findall(listing)
    index_at = {int(line[2], 16): index for index, line in enumerate(lines)}
    instructions = []
    for address, (mnemonic, rest, _, encoding) in zip(index_at, lines, strict=True):
        low_bits = (int(encoding, 16) & 0xFFFF ^ 0x8000) - 0x8000
        if "branch" in mnemonic:
            encoded = f"{mnemonic} 0 target {index_at[address + 4 + 4 * low_bits]}"
        else:
            encoded = _encode(mnemonic, rest, low_bits)
        instructions.append(
            Instruction(address, f"{mnemonic} {rest}".strip(), f"{address} {encoded}")
        )
    return instructions
