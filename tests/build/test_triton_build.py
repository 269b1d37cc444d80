"""The Triton kernels compile with no GPU: ahead of time for each wheel, and on first use."""

import os
import re
import struct
import subprocess
import sys
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch
import triton
from fake_gpus import Machine
from filelock import FileLock

import xsplit
from xsplit._gate import Dense, Sparse
from xsplit._spec import abi
from xsplit._spec.targets import TARGETS
from xsplit._spec.variants import triton as triton_variants
from xsplit._spec.variants import variants
from xsplit._spec.variants.triton import adapted, split_variants
from xsplit._spec.variants.triton_small import SMALL_KERNELS
from xsplit._spec.variants.variant import KernelKey
from xsplit_build import ROOT, BuildError, objects, wheels

DECODE = "decode_bfloat16_d128_r16"
V4 = "sparse_decode_v4_d512_r16"
SHIPPED = {name: target for name, target in TARGETS.items() if target.shipped}


def named(target, name):
    return next(v for v in variants(TARGETS[target], "triton") if v.name == name)


@cache
def built(name):
    """The folder of the wheel build, which then has no Triton kernel left to compile."""
    target = TARGETS[name]
    folder = wheels.kernel_folder(target)
    (ROOT / "build").mkdir(exist_ok=True)
    with FileLock(ROOT / "build" / f"{name}.lock"):
        for variant in variants(target, "triton"):
            objects.compile_one(target, variant, folder)
        objects.write_manifest(target, folder)
    return folder


def dump(target, name, option):
    command = [triton.knobs.nvidia.cuobjdump.path, option, built(target) / f"triton-{name}.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_width_has_kernels_with_names_of_their_own(target):
    caches = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
    widths = (16, 64, 72, 256, 264, 512)
    keys = [KernelKey("decode", "bfloat16", *rest) for rest in product(caches, widths, widths)]
    found = {key: triton_variants.split_variants(target, key) for key in keys}
    assert all(own and all(key in v.serves for v in own) for key, own in found.items())
    names = [variant.name for own in found.values() for variant in own]
    assert len(names) == len(set(names))


@pytest.mark.slow
@pytest.mark.parametrize("target", SHIPPED.values(), ids=SHIPPED)
def test_every_common_variant_compiles_and_fits(target):
    records = xsplit._runtime.wheels.Wheel(built(target.name)).manifest.kernels["triton"]
    assert set(records) == {variant.name for variant in variants(target, "triton")}
    for record in records.values():
        assert record.resources.spill_bytes == 0
        assert record.resources.dynamic_shared_bytes <= target.block_shared_bytes
        assert record.resources.overlaps == (target.name in ("sm90", "sm100", "sm120"))


@pytest.mark.slow
def test_too_much_shared_memory_fails_the_build(tmp_path):
    hopper_tiling = named("sm90", "decode_bfloat16_d256_r16")
    with pytest.raises(BuildError, match="bytes of shared memory"):
        objects.compile_one(TARGETS["sm120"], hopper_tiling, tmp_path)


@pytest.mark.slow
def test_a_spill_fails_the_build(tmp_path, strict_build):
    crowded = replace(named("sm90", "decode_bfloat16_d64_r16"), blocks_per_sm=8)
    with pytest.raises(BuildError, match="spills"):
        objects.compile_one(TARGETS["sm90"], crowded, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [DECODE, "merge_w8"])
def test_parameters_lie_where_the_struct_has_them(name):
    expected, offset = [], 0
    for field in abi.POINTERS + abi.SCALARS:
        for _ in range(field.length):
            expected.append((offset, size := struct.calcsize(f"<{field.code}")))
            offset += size
    triton_scratch = [(abi.SIZE, 8), (abi.SIZE + 8, 8)]
    found = re.findall(r"Offset\s*: (0x\w+)\s+Size\s*: (0x\w+)", dump("sm90", name, "-elf"))
    assert sorted((int(a, 16), int(b, 16)) for a, b in found) == expected + triton_scratch


@pytest.mark.slow
@pytest.mark.parametrize("kernel", SMALL_KERNELS.values(), ids=SMALL_KERNELS)
def test_a_small_kernel_takes_the_bytes_that_are_packed_for_it(kernel):
    codes = "".join(field.code * field.length for field in kernel.pointers + kernel.scalars)
    sizes = [struct.calcsize(f"<{code}") for code in codes]
    expected = [(sum(sizes[:i]), size) for i, size in enumerate(sizes)]
    end = 8 * codes.count("Q") + len(kernel.pack_scalars({}))
    found = re.findall(r"Offset\s*: (0x\w+)\s+Size\s*: (0x\w+)", dump("sm90", kernel.name, "-elf"))
    places = sorted((int(a, 16), int(b, 16)) for a, b in found)
    assert places == [*expected, (end, 8), (end + 8, 8)]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_caches_are_read_in_pipelined_16_byte_pieces(target):
    for variant in variants(TARGETS[target], "triton"):
        if variant.serves:
            code = dump(target, variant.name, "-sass")
            assert "LDGSTS.E.BYPASS.128" in code, variant.name
            assert "HGMMA" not in code or variant.defines["wgmma"], variant.name


def test_only_kernels_that_the_gate_runs_may_use_wgmma():
    hopper = TARGETS["sm90"]
    users = [v for v in variants(hopper, "triton") if v.defines.get("wgmma")]
    assert {v.serves[0].operator for v in users} == {"mla_decode", "sparse_decode"}
    rare_key = KernelKey("sparse_decode", "bfloat16", "bfloat16", 512, 512)
    rare = [*split_variants(hopper, rare_key), *(adapted(v, unaligned=True) for v in users)]
    assert not any(v.defines["wgmma"] for v in rare)


# Without a GPU, a driver that launches nothing stands in, under the real wheel and dispatch.
FIRST_CALLS = """
import os, sys
from pathlib import Path
import torch, xsplit
from fake_gpus import FakeDriver
from xsplit._runtime import drivers, wheels
from xsplit._gate import Dense, Mla, Sparse

wheels.stand_in(Path(sys.argv[1]))
device = torch.device(sys.argv[2])
if device.type == "cpu":
    driver = FakeDriver("sm_90")
    drivers.facts_for, drivers.driver_for = (lambda _: driver.facts), (lambda _: driver)
specs = Dense((3000,)), Dense((3000,), q_len=4, tree=True), Mla((3000,)), Sparse((2048,))
calls = [spec.build(device) for spec in specs]
events = []

def watch(event, details):
    starts = event in ("subprocess.Popen", "os.system", "os.fork", "os.exec", "os.posix_spawn")
    writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    if starts or writes or event == "os.mkdir":
        events.append((event, details[0]))

modules = set(sys.modules)
sys.addaudithook(watch)
with xsplit.trace() as records:
    for call in calls:
        getattr(xsplit, call.operator)(**call.arguments, backend="triton")
print([record.backend for record in records], events, "triton" in set(sys.modules) - modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_first_calls_from_a_wheel_start_no_process_and_write_no_file(device):
    if device != "cpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    paths = [str(ROOT / "tests"), *sys.path]
    done = subprocess.run(
        [sys.executable, "-B", "-c", FIRST_CALLS, built("sm90"), device],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == f"{['triton'] * 4} [] False", done.stderr


@pytest.fixture
def machine(monkeypatch, tmp_path, fresh_dispatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return Machine(monkeypatch, tmp_path)


def run(spec, **options):
    call = spec.build(torch.device("cpu"))
    with xsplit.trace() as records:
        getattr(xsplit, call.operator)(**call.arguments, backend="triton", **options)
    assert [record.backend for record in records] == ["triton"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "spec"),
    [
        ("sm_80", Dense((50,), kv_dtype=torch.float8_e4m3fn)),
        ("sm_86", Sparse((50,))),
        ("sm_100", Dense((50,), dim=80, kv_dtype=torch.float8_e4m3fnuz)),
        ("gfx1100", Dense((50,), kv_dtype=torch.float8_e4m3fn)),
    ],
    ids=["sm_80-fp8", "sm_86-v4", "sm_100-fnuz", "gfx1100-fp8"],
)
def test_the_jit_compiles_for_the_gpus_own_arch(machine, arch, spec):
    gpu = machine.plug(arch)
    run(spec, num_splits=1)
    (function,) = gpu.launched
    assert function.handle.startswith(b"\x7fELF")
    assert arch.encode() in function.handle
    assert function.shared_bytes <= triton_variants.target_of(arch).block_shared_bytes
    assert function.overlaps == (arch == "sm_100")


@pytest.mark.slow
def test_lengths_batches_and_pages_never_recompile(machine):
    gpu = machine.plug("sm_80")
    first = Dense((3000,), dim=64)
    run(first)
    compiled = len(gpu.loaded)
    others = {"lens": (16, 1, 2900), "page": 7, "q_len": 3, "index_dtype": torch.int64}
    run(replace(first, window=2000, sinks=True, softcap=5.0, **others))
    run(replace(first, lens=(5,) * 70))
    assert len(gpu.loaded) == compiled == 3  # the probe, the split kernel and its merge
