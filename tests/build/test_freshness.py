"""What makes a code object stale, and what stops a build."""

import shutil
import subprocess
import sys
from importlib.metadata import PackageNotFoundError
from types import SimpleNamespace

import pytest

from xsplit._spec.manifest import Resources
from xsplit._spec.targets import TARGETS
from xsplit._spec.variants import variants
from xsplit_build import ROOT, BuildError, objects, triton_toolchain
from xsplit_build.toolchain import Compiled

# The hash that the core checks and the build's stamp, with no torch and no compiler.
PRINT_HASHES = """
import sys, types
sys.modules["xsplit"] = types.ModuleType("xsplit")
sys.modules["xsplit"].__path__ = ["python/xsplit"]
from xsplit_build import objects
from xsplit._spec.targets import TARGETS
objects.toolchain_for = lambda backend: types.SimpleNamespace(identify=lambda target: "")
print(objects.source_hash(TARGETS["gfx942"], sys.argv[1]))
print(objects._stamp(TARGETS["gfx942"], sys.argv[1]))
"""
SPEC = "python/xsplit/_spec"


@pytest.mark.parametrize(
    ("backend", "file", "old", "new", "refused_by_the_core"),
    [
        ("hip", f"{SPEC}/variants/__init__.py", "variant.tile", "2 * variant.tile", True),
        ("hip", "xsplit_build/toolchain.py", "={value}", "=({value})", False),
        ("hip", "kernels/common/new.h", "", "// new", True),
        ("triton", f"{SPEC}/variants/triton.py", "tree: bool = False", "tree: bool = True", True),
        ("triton", f"{SPEC}/variants/triton.py", "slabs(self.head_dim)", "2", True),
    ],
)
def test_a_change_makes_code_objects_stale(tmp_path, backend, file, old, new, refused_by_the_core):
    for folder in (SPEC, "python/xsplit/_kernels", "kernels", "xsplit_build"):
        shutil.copytree(ROOT / folder, tmp_path / folder)

    def hashes():
        command = [sys.executable, "-B", "-c", PRINT_HASHES, backend]
        return subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()

    before, path = hashes(), tmp_path / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(path.read_text().replace(old, new) if old else new)
    assert [a != b for a, b in zip(before, hashes(), strict=True)] == [refused_by_the_core, True]


@pytest.mark.parametrize(
    ("compiled", "complaint"),
    [
        (Compiled(b"", Resources("e", 256, 64, 0, spill_bytes=8)), "spills 8 bytes"),
        (Compiled(b"", Resources("e", 256, 512, 0)), "only 1 fit"),
        (Compiled(b"", Resources("e", 256, 64, 0), "warning: deprecated"), "deprecated"),
    ],
)
def test_a_user_is_warned_of_what_fails_in_ci(monkeypatch, tmp_path, capsys, compiled, complaint):
    target = TARGETS["gfx942"]
    variant = variants(target, "hip")[0]
    compiler = SimpleNamespace(compile_variant=lambda *_: compiled)
    monkeypatch.setattr(objects, "toolchain_for", lambda backend: compiler)
    monkeypatch.setattr(objects, "_stamp", lambda *_: "")
    monkeypatch.delenv("CI", raising=False)
    assert (tmp_path / objects.compile_one(target, variant, tmp_path).file).exists()
    assert complaint in capsys.readouterr().err
    monkeypatch.setenv("CI", "true")
    for folder in (tmp_path, tmp_path / "empty"):
        with pytest.raises(BuildError, match=complaint):
            objects.compile_one(target, variant, folder)


def test_rocms_triton_is_found(monkeypatch):
    def version(distribution):
        if distribution != "triton-rocm":
            raise PackageNotFoundError(distribution)
        return "3.6.0"

    monkeypatch.setattr(triton_toolchain, "version", version)
    assert triton_toolchain.identify(TARGETS["gfx942"]) == "triton-rocm 3.6.0"
