"""Parses llvm-objdump's listing of AMD machine code."""

import re
import struct
from dataclasses import dataclass, field
from functools import cache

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


@dataclass
class Instruction:
    address: int
    text: str
    opcode: str
    operands: list[str] = field(default_factory=list)
    modifiers: dict[str, int] = field(default_factory=dict)
    dpp_sources: list[int] = field(default_factory=list)

    def encode(self):
        """One line, for `parse` in run.cpp."""
        sizes = (self.address, len(self.operands), len(self.dpp_sources))
        modifiers = (f"{name} {value}" for name, value in self.modifiers.items())
        words = (self.opcode, *sizes, *map(_operand, self.operands), *self.dpp_sources, *modifiers)
        return " ".join(map(str, words))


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


def _signed_16(value):
    return (value & 0xFFFF ^ 0x8000) - 0x8000


def _add_modifier(instruction, name, text, encoding):
    value = [int(n) for n in text[1:-1].split(",")] if text[0] == "[" else text
    if name in _DPP:
        value = value if name == "quad_perm" else int(value)
        instruction.dpp_sources = [_DPP[name](n, n // 16 * 16, value) for n in range(LANES)]
    elif isinstance(value, list):
        instruction.modifiers[name] = sum(bit << n for n, bit in enumerate(value))
    elif name == "dst_unused" and value != "UNUSED_SEXT":
        instruction.modifiers["dst_preserve"] = int(value == "UNUSED_PRESERVE")
    elif value.startswith("swizzle"):
        instruction.modifiers[name] = encoding & 0xFFFF
    elif name not in _WITHOUT_EFFECT:
        instruction.modifiers[name] = _SELECTS.index(value) if value in _SELECTS else int(value, 0)


def _instruction(mnemonic, rest, address, encoding):
    opcode = re.sub(r"_(e32|e64|sdwa|dpp)$", "", mnemonic)
    instruction = Instruction(address, f"{mnemonic} {rest}".strip(), opcode)
    if "branch" in opcode:
        instruction.modifiers["target"] = address + 4 + 4 * _signed_16(encoding)
        return instruction
    if opcode.startswith("global_load_lds"):
        instruction.opcode, instruction.modifiers["lds"] = opcode.replace("_lds", ""), 1
    for word in _WORD.findall(rest):
        if word in _FLAGS:
            _add_modifier(instruction, word, "1", encoding)
        elif (modifier := _MODIFIER.fullmatch(word)) and modifier[1] not in ("neg", "sext", "lit"):
            _add_modifier(instruction, modifier[1], modifier[2] or modifier[3], encoding)
        elif word not in _WITHOUT_EFFECT:
            instruction.operands.append(word)
    if _SIGNED_16_BIT.fullmatch(opcode):
        instruction.operands[-1] = str(_signed_16(encoding))
    return instruction


def parse(listing):
    """The instructions, with each branch's target as an index into them."""
    instructions = [
        _instruction(mnemonic, rest, int(address, 16), int(encoding, 16))
        for mnemonic, rest, address, encoding in _LINE.findall(listing)
    ]
    index_at = {instruction.address: n for n, instruction in enumerate(instructions)}
    for instruction in instructions:
        if "target" in instruction.modifiers:
            instruction.modifiers["target"] = index_at[instruction.modifiers["target"]]
    return instructions
