"""Kernel sources: inside this package in a wheel, at the top of the repository in a checkout."""

from pathlib import Path

_HERE = Path(__file__).resolve().parent
SOURCES = _HERE if (_HERE / "cuda").is_dir() else _HERE.parents[2] / "kernels"
__path__ = [str(SOURCES)]
