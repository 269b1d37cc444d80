"""What the build asks of a compiler. `xsplit_build/<backend>_toolchain.py` provides it."""

import subprocess
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Protocol

from xsplit._spec.manifest import Resources
from xsplit._spec.targets import Target
from xsplit._spec.variants.variant import Variant

from . import BuildError


class Toolchain(Protocol):
    def identify(self, target: Target) -> str:
        """The compiler's version. Raises MissingCompilerError, saying what to install."""
        ...

    def compile_variant(
        self, target: Target, variant: Variant, work: Path
    ) -> tuple[bytes, Resources]:
        """A cubin or hsaco. `work` is an empty folder but for the generated `args.h`."""
        ...


def toolchain_for(backend: str) -> Toolchain:
    return import_module(f"{__package__}.{backend}_toolchain")


def run(command: Sequence[str | Path]) -> str:
    """What a command prints, on either stream."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise BuildError(f"{' '.join(map(str, command))} failed:\n{done.stdout}")
    return done.stdout


def define_flags(variant: Variant) -> list[str]:
    """The variant's constants, as C macros."""
    shape = {
        "ROWS": variant.rows,
        "TILE": variant.tile,
        "GAP": variant.gap,
        "SPREAD_BYTES": variant.spread_bytes,
        "THREADS": variant.threads,
        "BLOCKS_PER_SM": variant.blocks_per_sm,
    }
    return [f"-DXSPLIT_{name}={value}" for name, value in (shape | variant.defines).items()]
