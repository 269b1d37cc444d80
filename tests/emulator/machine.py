"""Builds the interpreter, which is the C++ in this folder, and runs code objects on it."""

import ctypes
import hashlib
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from xsplit_build import ROOT
from xsplit_build.hip_toolchain import llvm_tool
from xsplit_build.toolchain import run

_FLAGS = (
    *("--driver-mode=g++", "-std=c++20", "-O2", "-fwrapv", "-ffp-contract=off", "-fno-math-errno"),
    *("-shared", "-fPIC", "-fvisibility-inlines-hidden"),
    # Not -march=native: clang 22 crashes on float.cpp where the CPU has AVX-512.
    *(["-march=x86-64-v3"] if torch.backends.cpu.get_cpu_capability().startswith("AVX") else []),
)
_SEGMENT_ALIGNMENT = 64  # the compiler may widen a load of the arguments up to this


class Fault(AssertionError):
    """A kernel did something that has no defined result on the hardware, or is not emulated."""


class Region(ctypes.Structure):
    _fields_ = (("begin", c_uint64), ("size", c_uint64), ("writable", c_uint64))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("regions", POINTER(Region)),
        *((name, c_uint64) for name in ("region_count", "image_base", "arguments", "executions")),
        ("entry", c_uint32),
        ("blocks", c_uint32 * 2),
        ("threads", c_uint32),
        ("lds_bytes", c_uint32),
        ("arguments_register", c_int32),
        ("block_registers", c_int32 * 3),
    )


def _build():
    folder = Path(__file__).parent
    command = [llvm_tool("clang"), *_FLAGS]
    digest = hashlib.sha256(repr(command).encode())
    for path in sorted([*folder.glob("*.cpp"), *folder.glob("*.h")]):
        digest.update(path.read_bytes())
    library = ROOT / "build" / "emulator" / f"{digest.hexdigest()[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_name("lock")):
        if not library.exists():
            run([*command, *folder.glob("*.cpp"), "-o", library.with_suffix(".part")])
            library.with_suffix(".part").rename(library)
    return library


@cache
def _library():
    library = ctypes.CDLL(_build())
    library.last_message.restype = c_char_p
    library.load_program.argtypes, library.load_program.restype = (c_char_p, c_bool), c_void_p
    library.free_program.argtypes = (c_void_p,)
    library.run_program.argtypes = (c_void_p, POINTER(_Launch))
    return library


def _region(array):
    return Region(array.ctypes.data, array.nbytes, False)


class Program:
    """A code object, ready to run. `executions` counts each instruction in its latest run."""

    def __init__(self, code):
        self.code = code
        self.executions = np.zeros(len(code.instructions), np.uint64)
        self._memory = np.frombuffer(code.memory, np.uint8)
        text = "\n".join(instruction.encoded for instruction in code.instructions)
        self._handle = _library().load_program(text.encode(), code.arch == "gfx942")
        if not self._handle:
            raise Fault(f"not emulated:{_library().last_message().decode()}")
        weakref.finalize(self, _library().free_program, self._handle)

    def _segment(self, arguments, grid, threads):
        code = self.code
        if len(arguments) < code.argument_bytes:
            raise Fault(f"{len(arguments)} bytes of arguments, of {code.argument_bytes}")
        size = -(-code.segment_bytes // _SEGMENT_ALIGNMENT) * _SEGMENT_ALIGNMENT
        segment = bytearray(arguments[: code.argument_bytes].ljust(size, b"\0"))
        for axis, blocks, extent in zip("xyz", (*grid, 1), (threads, 1, 1), strict=True):
            for name, value in ((f"block_count_{axis}", blocks), (f"group_size_{axis}", extent)):
                if place := code.hidden_arguments.get(f"hidden_{name}"):
                    segment[place[0] : sum(place)] = value.to_bytes(place[1], "little")
        return np.frombuffer(segment, np.uint8)

    def run(self, grid, threads, dynamic_lds_bytes, arguments, regions):
        """Runs a grid that may touch `regions`, its arguments and its own constants."""
        code = self.code
        if not all(grid) or threads > code.max_threads:
            raise Fault(f"cannot launch {grid} blocks of {threads} threads")
        self.executions = np.zeros_like(self.executions)
        segment = self._segment(arguments, grid, threads)
        regions = [*regions, _region(segment), _region(self._memory)]
        launch = _Launch(
            (Region * len(regions))(*regions),
            len(regions),
            *(array.ctypes.data for array in (self._memory, segment, self.executions)),
            code.entry,
            tuple(grid),
            threads,
            code.static_lds_bytes + dynamic_lds_bytes,
            code.arguments_register,
            tuple(code.block_registers),
        )
        if (index := _library().run_program(self._handle, launch)) >= 0:
            culprit = code.instructions[index]
            reason = _library().last_message().decode()
            raise Fault(f"{reason}, at {culprit.address:#x}: {culprit.text}")
