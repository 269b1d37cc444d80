"""Benchmarks and regression checks. docs/performance.md gives the method."""

from pathlib import Path

HERE = Path(__file__).resolve().parent


class PerfError(Exception):
    """A benchmark cannot run, or cannot be trusted."""
