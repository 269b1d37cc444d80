"""A twin takes its target's code paths, and what stands in for a missing instruction is exact."""

import json
import subprocess
from dataclasses import replace

import pytest
import torch

from xsplit._spec.manifest import FILE_NAME, Resources
from xsplit._spec.sources import SOURCES
from xsplit._spec.targets import HOPPER, TARGETS, TWINS
from xsplit._spec.variants import generated_headers, variants
from xsplit._spec.variants.triton_small import SMALL_KERNELS
from xsplit._spec.variants.variant import KernelKey
from xsplit_build import cuda_toolchain, objects

every_twin = pytest.mark.parametrize("twin", TWINS, ids=lambda twin: twin.name)
EVERY_PAIR = """
#include <cstdio>
#define DEVICE
#include "cuda/shared/e4m3fn.cuh"
int main() {
  fwrite(&kPlacedE4m3fnShortfall, 4, 1, stdout);
  for (uint32_t i = 0; i < 65536; ++i) {
    const uint32_t pair = place_e4m3fn(i % 256 | i / 256 << 16);
    fwrite(&pair, 4, 1, stdout);
  }
}
"""


def test_every_nvidia_wheel_but_hoppers_has_a_twin():
    assert [twin.twin_of for twin in TWINS] == ["sm80", "sm100", "sm120"]


@every_twin
def test_a_twin_has_its_targets_variants(twin):
    target = TARGETS[twin.twin_of]
    assert variants(twin, "cuda") == variants(target, "cuda")
    small = [v for v in variants(target, "triton") if v.source in SMALL_KERNELS]
    assert small and [v for v in variants(twin, "triton") if v.source in SMALL_KERNELS] == small


@every_twin
def test_every_nvidia_wheel_serves_all_of_hoppers_that_fits(twin):
    def served(target):
        own = variants(target, "cuda")
        return {(key, feature) for v in own for key in v.serves for feature in v.features}

    target = TARGETS[twin.twin_of]
    is_small = target.block_shared_bytes < HOPPER.block_shared_bytes
    too_wide = {KernelKey("decode", d, d, 512, 512) for d in ("bfloat16", "float16") if is_small}
    assert served(target) == {(key, f) for key, f in served(HOPPER) if key not in too_wide}


@every_twin
@pytest.mark.parametrize("shared", [30_000, 50_176, 50_177, 101_376])
def test_hopper_holds_as_many_of_a_twins_blocks_as_its_card(twin, shared, monkeypatch, tmp_path):
    used = Resources("entry", 128, 32, shared)
    monkeypatch.setattr(objects, "up_to_date", lambda *_: objects.CodeObject("file", "", used))
    objects.write_manifest(twin, tmp_path)
    kernels = json.loads((tmp_path / FILE_NAME).read_text())["kernels"]["cuda"]
    claim = kernels["decode_bfloat16_d128_r8"]["resources"]["dynamic_shared_bytes"]
    on_hopper = objects.resident_blocks(HOPPER, replace(used, dynamic_shared_bytes=claim))
    assert shared <= claim <= HOPPER.block_shared_bytes
    assert on_hopper == objects.resident_blocks(TARGETS[twin.twin_of], used)


@pytest.mark.slow
def test_sm80s_twin_is_assembled_from_sm80s_own_ptx(tmp_path, require_compilers):
    found = {}
    for name in ("sm80", "sm80twin"):
        target, work = TARGETS[name], tmp_path / name
        require_compilers(target, "cuda/")
        work.mkdir()
        for file, text in generated_headers().items():
            (work / file).write_text(text)
        merge = next(v for v in variants(target, "cuda") if v.name == "merge")
        image, used, _ = cuda_toolchain.compile_variant(target, merge, work)
        assert not used.overlaps
        found[name] = next(work.glob("*.ptx")).read_text(), image
    (ptx, image), (twins_ptx, twins_image) = found.values()
    assert ptx == twins_ptx and ".target sm_80" in ptx
    assert b"sm_80" in image and b"sm_90" in twins_image


def test_placing_e4m3fn_is_exact_for_every_pair_of_bytes(tmp_path, require_compilers):
    require_compilers(TARGETS["sm80"], "cuda/")  # nvcc needs g++ too
    program = tmp_path / "every_pair"
    command = ["g++", "-xc++", f"-I{SOURCES}", "-o", program, "-"]
    subprocess.run(command, input=EVERY_PAIR, text=True, check=True)
    output = bytearray(subprocess.run([program], capture_output=True, check=True).stdout)
    shortfall = torch.frombuffer(output, dtype=torch.float32, count=1)
    got = torch.frombuffer(output, dtype=torch.float16, offset=4).float() * shortfall
    want = torch.arange(65536).to(torch.int16).view(torch.float8_e4m3fn).float()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit()[~want.isnan()], want.signbit()[~want.isnan()])
