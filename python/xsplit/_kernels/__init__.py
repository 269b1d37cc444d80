"""The kernel sources as a package, so that Triton's can be imported."""

from .._spec.sources import SOURCES

__path__ = [str(SOURCES)]
