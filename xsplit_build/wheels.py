"""Drives CMake and scikit-build-core."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from shutil import copy

from xsplit._spec.manifest import ENTRY_POINT_GROUP
from xsplit._spec.targets import Target
from xsplit._spec.version import VERSION

from . import ROOT, BuildError
from .objects import by_name, compile_one, up_to_date
from .toolchain import toolchain_for

# A distribution's name cannot be set from the command line, so each arch gets its own project.
_PROJECT = """\
[build-system]
requires = ["scikit-build-core"]
build-backend = "scikit_build_core.build"

[project]
name = "{target.wheel}"
version = "{version}"
description = "xsplit's kernels for {archs}"
license = "Apache-2.0"
license-files = ["LICENSE"]
dependencies = ["xsplit=={version}", "{bindings}"]
entry-points."{group}" = {{ {target.name} = "xsplit_{target.name}" }}

[tool.scikit-build]
cmake.source-dir = '{root}'
cmake.define.XSPLIT_ARCH = "{target.name}"
cmake.define.XSPLIT_KERNEL_DIR = '{kernels}'
cmake.define.XSPLIT_ONLY = "{only}"
wheel = {{ packages = [], platlib = false, py-api = "py3" }}
"""
_BINDINGS = {"cuda": "cuda-bindings", "hip": "hip-python"}


def kernel_folder(target: Target) -> Path:
    """Outlives a build, so that the next compiles only what changed."""
    return ROOT / "build" / target.name / "kernels"


def _call(command: Sequence[str | Path]) -> None:
    # This interpreter's own cmake and ninja come first.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    jobs = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count())}
    try:
        subprocess.run(command, check=True, env=jobs | dict(os.environ) | {"PATH": path})
    except OSError as error:
        raise BuildError(f"{error}. The build needs `pip install --group build`.") from error
    except subprocess.CalledProcessError as error:
        raise BuildError("the build failed; its first error is above") from error


def require_compilers(target: Target, only: str = "") -> None:
    for backend in {v.backend for name, v in by_name(target).items() if re.search(only, name)}:
        toolchain_for(backend).identify(target)


def _to_compile(target: Target, only: str = "") -> str:
    """`only`, or no variant if all are up to date: CMake would take minutes to ask about each."""
    own, folder = (
        [v for n, v in by_name(target).items() if re.search(only, n)],
        kernel_folder(target),
    )
    if not all(up_to_date(target, variant, folder) for variant in own):
        return only
    for variant in own:
        compile_one(target, variant, folder)  # only repeats its complaints
    return "^$"


def build_kernels(target: Target, only: str) -> Path:
    require_compilers(target, only)
    defines = {
        "XSPLIT_ARCH": target.name,
        "XSPLIT_ONLY": _to_compile(target, only),
        "XSPLIT_KERNEL_DIR": kernel_folder(target),
        "Python_EXECUTABLE": sys.executable,
    }
    flags = [f"-D{name}={value}" for name, value in defines.items()]
    with tempfile.TemporaryDirectory() as tree:
        _call(["cmake", "-GNinja", "--log-level=WARNING", "-S", ROOT, "-B", tree, *flags])
        _call(["cmake", "--build", tree])
    return kernel_folder(target)


def build_wheels(target: Target, dist: Path) -> list[Path]:
    """The core wheel and the target's."""
    require_compilers(target)
    with tempfile.TemporaryDirectory() as project:
        text = _PROJECT.format(
            target=target,
            archs=", ".join(target.archs),
            version=VERSION,
            bindings=_BINDINGS[target.backend],
            group=ENTRY_POINT_GROUP,
            root=ROOT,
            kernels=kernel_folder(target),
            only=_to_compile(target),
        )
        Path(project, "pyproject.toml").write_text(text)
        copy(ROOT / "LICENSE", project)
        for source in (ROOT, project):
            _call([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", dist, source])
    names = ("xsplit", f"xsplit_{target.name}")
    return [next(dist.glob(f"{name}-{VERSION}-*.whl")) for name in names]
