"""Fixtures that put an emulated GPU, with its built wheel, behind CPU tensors."""

import os
import zipfile
from functools import cache

import pytest

from xsplit._runtime import prepared
from xsplit_build import MissingCompilerError, hip_toolchain

from . import driver
from .cases import FEW_CUS, gpu


@pytest.fixture(scope="session")
def clang():
    try:
        return hip_toolchain.llvm_tool("clang")
    except MissingCompilerError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs a compiler: {error}")


@pytest.fixture(scope="session")
def unpacked_wheel(built_wheels, tmp_path_factory):
    @cache
    def unpack(target):
        folder = tmp_path_factory.mktemp(target)
        with zipfile.ZipFile(built_wheels(target)[1]) as wheel:
            wheel.extractall(folder)
        return folder / f"xsplit_{target}"

    return unpack


@pytest.fixture
def unchecked(monkeypatch):
    """As on a GPU, where values go unchecked. The emulator faults on an access out of bounds."""
    monkeypatch.setattr(prepared, "check_values", lambda problem, given: None)


@pytest.fixture
def emulate(monkeypatch, fresh_dispatch, unpacked_wheel):
    """Gives the emulated driver of a target. `cus=None` takes the real GPU's count."""

    def start(target, cus=FEW_CUS):
        return driver.install(monkeypatch, unpacked_wheel(target), gpu(target, cus))

    return start
