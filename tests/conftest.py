import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from xsplit._runtime import call as _call
from xsplit._runtime import dispatch as _dispatch
from xsplit._runtime import small
from xsplit._runtime import wheels as _wheels
from xsplit._spec.targets import TARGETS
from xsplit_build import ROOT, MissingCompilerError, wheels

# Workers run side by side, and the tensors are small.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--kernels", type=Path, help="use this build folder in place of an installed arch wheel"
    )


def pytest_configure(config):
    if folder := config.getoption("--kernels"):
        _wheels.stand_in(folder)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def no_xsplit_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("XSPLIT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def strict_build(monkeypatch):
    monkeypatch.setenv("CI", "true")


@pytest.fixture
def fresh_dispatch():
    """For tests that swap devices, drivers or wheels: nothing resolved leaks in or out."""

    def forget():
        _call.forget_signatures()
        small.signatures.clear()
        for cached in (_dispatch.backend_on, _dispatch.choose, _dispatch.warn_once):
            cached.cache_clear()

    forget()
    yield forget
    forget()


@pytest.fixture(scope="session")
def require_compilers():
    """Skips a test for want of a compiler, except in CI, where that is a failure."""

    def require(target, only=""):
        try:
            wheels.require_compilers(target, only)
        except MissingCompilerError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs a compiler: {error}")

    return require


@pytest.fixture(scope="session")
def built_wheels(tmp_path_factory, require_compilers):
    """Gives the core wheel and a target's wheel. Kernels that are up to date are not recompiled."""

    @cache
    def build(name):
        require_compilers(TARGETS[name])
        (ROOT / "build").mkdir(exist_ok=True)
        dist = tmp_path_factory.mktemp("dist")
        with FileLock(ROOT / "build" / f"{name}.lock"):
            done = subprocess.run(
                [sys.executable, "-m", "xsplit_build", "wheel", name, "--dist", dist],
                cwd=ROOT,
                capture_output=True,
                text=True,
            )
        assert done.returncode == 0, done.stdout + done.stderr
        return [Path(line) for line in done.stdout.splitlines()[-2:]]

    return build
