"""The fp8 conversions of the native kernels, as Triton's compiler uses them.

The shipped Triton kernels widen fp8 with integer operations, so they do not check these opcodes.
"""

import struct

import pytest
import torch
from emulator import code_object
from emulator.machine import Program, Region

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("clang")]
pytest_plugins = ["emulator.fixtures"]

POINTERS = {
    torch.uint8: "*u8",
    torch.float8_e4m3fnuz: "*fp8e4b8",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
}
BYTES = torch.arange(256, dtype=torch.uint8)


@triton.jit
def widen(stored, out):
    at = tl.arange(0, 256)
    tl.store(out + at, tl.load(stored + at).to(tl.float32))


@triton.jit
def scaled_product(stored, exponents, right, out, fp8: tl.constexpr, half: tl.constexpr):
    rows = tl.arange(0, 32)[:, None]
    at = 32 * rows + tl.arange(0, 32)[None, :]
    left, scales = tl.load(stored + at), tl.load(exponents + rows)
    tl.store(out + at, tl.dot_scaled(left, scales, fp8, tl.load(right + at), None, half))


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs one wave of a kernel whose last tensor is its output, and gives the opcodes it ran."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def run(arch, kernel, *tensors, **constants):
        types = [POINTERS[t.dtype] for t in tensors] + ["constexpr"] * len(constants)
        aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(tensors))}
        signature = dict(zip(kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        gpu = triton.backends.compiler.GPUTarget("hip", arch, 64)
        built = triton.compile(source, target=gpu, options={"num_warps": 1})
        code = code_object.read(built.kernel, built.metadata.name)
        arguments = b"".join(struct.pack("<Q", t.data_ptr()) for t in tensors)
        regions = [Region(t.data_ptr(), t.nbytes, t is tensors[-1]) for t in tensors]
        program = Program(code)
        program.run(
            (1, 1), 64, built.metadata.shared, arguments.ljust(code.argument_bytes, b"\0"), regions
        )
        ran = zip(code.instructions, program.executions, strict=True)
        return {instruction.text.split()[0] for instruction, count in ran if count}

    return run


def test_gfx942_converts_e4m3fnuz(run):
    stored, out = BYTES.view(torch.float8_e4m3fnuz), torch.empty(256)
    assert {"v_cvt_pk_f32_fp8_e32", "v_cvt_pk_f32_fp8_sdwa"} <= run("gfx942", widen, stored, out)
    torch.testing.assert_close(out, stored.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("fp8", "half", "names", "opcode"),
    [
        (torch.float8_e4m3fn, torch.bfloat16, ("e4m3", "bf16"), "v_cvt_scalef32_pk_bf16_fp8"),
        (torch.float8_e4m3fn, torch.float16, ("e4m3", "fp16"), "v_cvt_scalef32_pk_f16_fp8"),
        (torch.float8_e5m2, torch.bfloat16, ("e5m2", "bf16"), "v_cvt_scalef32_pk_bf16_bf8"),
    ],
)
def test_gfx950_converts_and_scales(run, fp8, half, names, opcode):
    """A product with the identity gives back each finite byte times its row's power of two."""
    stored = BYTES.where(BYTES.view(fp8).float().isfinite(), 0).repeat(4).view(32, 32)
    powers = torch.arange(32)[:, None] % 7 - 3
    out = torch.empty(32, 32)
    tensors = (stored, (127 + powers).to(torch.uint8), torch.eye(32, dtype=half), out)
    assert opcode in run("gfx950", scaled_product, *tensors, fp8=names[0], half=names[1])
    assert out.equal(stored.view(fp8).float() * 2.0**powers)
