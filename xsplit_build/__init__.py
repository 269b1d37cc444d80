"""Builds the arch wheels. It needs compilers, but neither a GPU nor torch."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class BuildError(Exception):
    """A compiler is missing or failed, or a kernel does not fit its target."""


class MissingCompilerError(BuildError):
    """Its message says what to install."""
