"""Where the kernel sources are: inside the package in a wheel, at the top of a checkout."""

from pathlib import Path

_IN_PACKAGE = Path(__file__).resolve().parents[1] / "_kernels"
SOURCES = _IN_PACKAGE if (_IN_PACKAGE / "cuda").is_dir() else _IN_PACKAGE.parents[2] / "kernels"
