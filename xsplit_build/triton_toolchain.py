"""Triton's compiler. It targets every GPU from any machine."""

import os
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from unittest.mock import patch

from xsplit._spec.manifest import Resources
from xsplit._spec.targets import Target
from xsplit._spec.variants.variant import Variant

from . import BuildError, MissingCompilerError


def identify(target: Target) -> str:
    try:
        return f"triton {version('triton')}"
    except PackageNotFoundError:
        raise MissingCompilerError("Triton was not found. Run `pip install triton`.") from None


def compile_variant(target: Target, variant: Variant, work: Path) -> tuple[bytes, Resources]:
    # Line tables would double a code object, and put this machine's paths in it.
    settings = {"TRITON_CACHE_DIR": str(work), "TRITON_DISABLE_LINE_INFO": "1"}
    with patch.dict(os.environ, settings, TRITON_INTERPRET="0"):
        from xsplit._kernels.triton import compiler

        try:
            return compiler.build(target, variant)
        except Exception as error:  # Triton's errors have no common base
            raise BuildError(f"triton/{variant.name} failed for {target.name}: {error}") from error
