"""What the build asks of a compiler. `xsplit_build/<backend>_toolchain.py` provides it."""

import subprocess
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol

from xsplit._spec.manifest import Resources
from xsplit._spec.targets import Target
from xsplit._spec.variants import macros
from xsplit._spec.variants.variant import Variant

from . import BuildError


class Compiled(NamedTuple):
    image: bytes  # a cubin or hsaco
    resources: Resources
    warnings: str = ""


class Toolchain(Protocol):
    def identify(self, target: Target) -> str:
        """The compiler's version. Raises MissingCompilerError, saying what to install."""
        ...

    def compile_variant(self, target: Target, variant: Variant, work: Path) -> Compiled:
        """`work` is an empty folder but for the generated headers."""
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
    return [f"-D{name}={value}" for name, value in macros(variant).items()]
