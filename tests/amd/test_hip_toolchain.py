"""The AMD build: its compiler, its limits and its wheels."""

import pytest
from emulator.cases import every_target
from emulator.probes import probe

from xsplit._cli import main
from xsplit._runtime import wheels
from xsplit._spec.targets import TARGETS
from xsplit._spec.variants import variants
from xsplit_build import BuildError, MissingCompilerError, hip_toolchain, objects

pytest_plugins = ["emulator.fixtures"]

GFX942, GFX950 = TARGETS["gfx942"], TARGETS["gfx950"]


@pytest.fixture
def fake_llvm(monkeypatch, tmp_path):
    """Makes folders of tools on a machine that otherwise has none."""

    def make(folder, version, tools=("lld", "llvm-readelf", "llvm-objdump")):
        folder = tmp_path / folder
        folder.mkdir(parents=True)
        for tool in ("clang", *tools):
            (folder / tool).write_text(f"#!/bin/sh\necho '{version}'\n")
            (folder / tool).chmod(0o755)
        return folder

    monkeypatch.delenv("HIP_CLANG_PATH", raising=False)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    hip_toolchain._compiler.cache_clear()
    yield make
    hip_toolchain._compiler.cache_clear()


def test_a_missing_compiler_says_what_to_install(fake_llvm):
    with pytest.raises(MissingCompilerError, match=r"clang was not found.*apt install clang-22"):
        hip_toolchain.identify(GFX942)


def test_each_unfit_compiler_is_named(fake_llvm):
    fake_llvm("rocm/llvm/bin", "AMD clang version 18.0.0git")
    fake_llvm("bin", "clang version 22.1.0", tools=("llvm-readelf", "llvm-objdump"))
    with pytest.raises(MissingCompilerError, match=r"llvm/bin/clang is too old; .*bin lacks lld"):
        hip_toolchain.identify(GFX942)


@pytest.mark.parametrize(("rocm", "chosen"), [(20, "AMD clang"), (19, "Debian clang")])
def test_rocms_compiler_comes_first_if_it_will_do(fake_llvm, rocm, chosen):
    fake_llvm("rocm/llvm/bin", f"AMD clang version {rocm}.0.0git")
    fake_llvm("bin", "Debian clang version 22.1.0")
    assert hip_toolchain.identify(GFX950).startswith(chosen)


def test_a_named_folder_overrides_the_search(fake_llvm, monkeypatch):
    fake_llvm("rocm/llvm/bin", "AMD clang version 20.0.0git")
    folder = fake_llvm("own", "clang version 21.1.0")
    monkeypatch.setenv("HIP_CLANG_PATH", str(folder))
    assert hip_toolchain.llvm_tool("llvm-objdump") == folder / "llvm-objdump"


def test_a_named_folder_may_have_only_a_numbered_clang(fake_llvm, monkeypatch):
    folder = fake_llvm("conda", "clang version 21.1.0")
    (folder / "clang").rename(folder / "clang-21")
    monkeypatch.setenv("HIP_CLANG_PATH", str(folder))
    assert hip_toolchain.llvm_tool("clang") == folder / "clang-21"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "variant", "message"),
    [
        (GFX942, probe("scratch"), r"spills \d+ bytes"),
        (GFX942, probe("much_lds"), r"local memory \(81920\) exceeds limit"),
        (GFX950, probe("much_lds", blocks_per_sm=3), "only 2 fit|occupancy"),
    ],
    ids=["scratch", "lds", "occupancy"],
)
def test_a_kernel_that_does_not_fit_fails_the_build(
    clang, strict_build, tmp_path, target, variant, message
):
    with pytest.raises(BuildError, match=message):
        objects.compile_one(target, variant, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_gfx950_has_room_for_more_lds(clang, tmp_path):
    built = objects.compile_one(GFX950, probe("much_lds"), tmp_path)
    assert built.resources.static_shared_bytes == 80 * 1024


@pytest.mark.slow
@every_target
def test_a_wheel_holds_every_variant_and_says_how_it_was_checked(
    unpacked_wheel, monkeypatch, capsys, target
):
    wheel = wheels.Wheel(unpacked_wheel(target))
    for backend in ("hip", "triton"):
        names = {variant.name for variant in variants(TARGETS[target], backend)}
        assert names and set(wheel.manifest.kernels[backend]) == names
    monkeypatch.setattr(wheels, "installed", lambda: {target: wheel.folder})
    assert main(["info"]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if f"xsplit-{target}" in line)
    assert "passes in emulation; not run or timed on AMD hardware" in line
