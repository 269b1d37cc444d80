"""The build's checks, and the wheels as users install them."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from xsplit._runtime import drivers
from xsplit._spec.manifest import Resources
from xsplit._spec.targets import TARGETS, target_for
from xsplit._spec.variants import variants, wheel_backends
from xsplit._spec.version import VERSION
from xsplit_build import ROOT, BuildError, objects

SHIPPED = [name for name, target in TARGETS.items() if target.shipped]
DECODE = """
import sys, torch, xsplit
q, k, v = (torch.randn(1, n, 2, 64, device=sys.argv[1]).bfloat16() for n in (1, 900, 900))
lens = torch.tensor([900], device=sys.argv[1])
seen = []
sys.addaudithook(lambda event, args: seen.append(event) if event == "subprocess.Popen" or (
    event == "open" and isinstance(args[1], str) and "r" not in args[1]) else None)
with xsplit.trace() as calls:
    out = xsplit.decode(q, k, v, lens)
assert not seen, seen
want = xsplit.reference.decode(q, k, v, lens)
assert (out - want).norm() / want.norm() < 6e-3 and calls[0].splits()[0] > 1
print(calls[0].backend, xsplit.__file__)
"""


def install(site, *sources, **environment):
    flags = ["-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    command = [sys.executable, "-m", "pip", "install", *flags, *sources]
    subprocess.run(command, check=True, env=os.environ | environment)


def start_outside(site, *arguments):
    """Python with no compiler, an empty home, and no way to the checkout but `site`."""
    home = site.parent / "home"
    home.mkdir(exist_ok=True)
    environment = {"PYTHONPATH": str(site), "PATH": "", "HOME": str(home)}
    return subprocess.Popen(
        [sys.executable, "-B", *arguments],
        cwd=home,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    text = process.communicate(timeout=120)[0]
    assert process.returncode == 0
    return text


@pytest.mark.slow
def test_installs_from_git_with_no_compiler(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    install(tmp_path / "site", f"git+file://{ROOT}", PATH=str(tools))
    backend, file = output_of(start_outside(tmp_path / "site", "-c", DECODE, "cpu")).split()
    assert backend == "torch" and file.startswith(str(tmp_path))


@pytest.mark.slow
def test_wheels_install_side_by_side_and_match_the_core(built_wheels, tmp_path):
    wheels = {wheel.name: wheel for name in SHIPPED for wheel in built_wheels(name)}
    for name, wheel in wheels.items():
        assert name.endswith("-py3-none-any.whl") and wheel.stat().st_size < 10e6
        assert not [file for file in zipfile.ZipFile(wheel).namelist() if file.endswith(".so")]
    site = tmp_path / "site"
    install(site, *wheels.values())
    told = output_of(start_outside(site, "-m", "xsplit", "info"))
    for name in SHIPPED:
        target = TARGETS[name]
        counts = ", ".join(f"{len(variants(target, b))} {b}" for b in wheel_backends(target))
        assert f"{target.wheel} {VERSION}: {counts} kernels; {target.checked}" in told
        manifest = json.loads((site / f"xsplit_{name}" / "manifest.json").read_text())
        assert all(
            (site / f"xsplit_{name}" / k["file"]).exists()
            for own in manifest["kernels"].values()
            for k in own.values()
        )
    assert output_of(start_outside(site, "-c", DECODE, "cpu")).startswith(f"torch {site}")


@pytest.mark.gpu
@pytest.mark.slow
def test_eight_processes_start_without_compiling_or_writing(built_wheels, tmp_path):
    if not (target := target_for(drivers.facts_for(torch.device("cuda", 0)).arch)):
        pytest.skip("this GPU has no arch wheel")
    site = tmp_path / "site"
    install(site, *built_wheels(target.name))
    for process in [start_outside(site, "-c", DECODE, "cuda") for _ in range(8)]:
        assert output_of(process).startswith(f"{target.backend} {site}")
    assert not [path for path in (tmp_path / "home").rglob("*") if path.is_file()]


def test_a_missing_nvcc_says_what_to_install(tmp_path):
    command = [sys.executable, "-m", "xsplit_build", "wheel", "sm90", "--dist", tmp_path / "dist"]
    environment = os.environ | {"CUDA_HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "Install the CUDA Toolkit" in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "dist").exists()


def test_a_twins_native_kernel_may_not_spill(strict_build):
    twin = TARGETS["sm120twin"]
    with pytest.raises(BuildError, match="spills"):
        objects.check_fit(twin, variants(twin, "cuda")[0], Resources("e", 128, 64, 0, 0, 4))


def test_what_does_not_fit_an_sm_is_refused(strict_build):
    variant = next(v for v in variants(TARGETS["sm90"], "cuda") if v.blocks_per_sm == 2)
    with pytest.raises(BuildError, match="only 1 fit"):
        objects.check_fit(TARGETS["sm90"], variant, Resources("entry", 256, 200, 1024))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("planted", "complaint"),
    [({"blocks_per_sm": 8}, "spills"), ({"stages": 3}, "shared memory, over 101376")],
    ids=["spill", "shared memory"],
)
def test_a_planted_excess_fails_the_build(
    planted, complaint, tmp_path, require_compilers, strict_build
):
    target = TARGETS["sm120"]
    require_compilers(target, "cuda/")
    variant = next(v for v in variants(target, "cuda") if v.name == "decode_bfloat16_d128_r32")
    variant = dataclasses.replace(
        variant,
        blocks_per_sm=planted.get("blocks_per_sm", 1),
        defines=variant.defines | {"STAGES": planted.get("stages", 2)},
    )
    with pytest.raises(BuildError, match=complaint):
        objects.compile_one(target, variant, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("workflow", "command", "names"),
    [
        ("wheels", "xsplit_build targets", "sm80 sm90 sm100 sm120 gfx942 gfx950"),
        ("gpu", "xsplit_build targets --twins", "sm80twin sm100twin sm120twin"),
    ],
)
def test_the_workflows_read_the_table_of_targets_with_a_bare_python(workflow, command, names):
    assert command in (ROOT / f".github/workflows/{workflow}.yml").read_text()
    told = subprocess.check_output([sys.executable, "-ES", "-m", *command.split()], cwd=ROOT)
    assert told.decode().split() == names.split()
