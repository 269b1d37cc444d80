"""Triton's compiler. It targets every GPU from any machine."""

import os
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from unittest.mock import patch

from xsplit._spec.targets import Target
from xsplit._spec.variants.variant import Variant

from . import BuildError, MissingCompilerError
from .toolchain import Compiled

# Each installs the package `triton`. ROCm's builds of torch bring one of the last two.
_DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton-rocm")


def identify(target: Target) -> str:
    for distribution in _DISTRIBUTIONS:
        with suppress(PackageNotFoundError):
            return f"{distribution} {version(distribution)}"
    raise MissingCompilerError("Triton was not found. Run `pip install triton`.")


def compile_variant(target: Target, variant: Variant, work: Path) -> Compiled:
    # Line tables would double a code object, and put this machine's paths in it.
    settings = {"TRITON_CACHE_DIR": str(work), "TRITON_DISABLE_LINE_INFO": "1"}
    with patch.dict(os.environ, settings, TRITON_INTERPRET="0"):
        from xsplit._kernels.triton import compiler

        try:
            return Compiled(*compiler.build(target, variant))
        except Exception as error:  # Triton's errors have no common base
            raise BuildError(f"triton/{variant.name} failed for {target.name}: {error}") from error
