"""Pickles name a class by its module. These are the modules that earlier releases' pickles name."""

import sys

_MOVED_TO = {
    "xsplit._latents": "xsplit",  # SparseKV
    "xsplit._launch": "xsplit._planning.kernels",  # a plan's Kernel
    "xsplit._ops": "xsplit._interop.compile",  # the CallRecord of a compiled call
    "xsplit._plan": "xsplit",
    "xsplit._shapes": "xsplit",
    "xsplit._splits": "xsplit._planning.rules",
    "xsplit._trace": "xsplit",
}


def register() -> None:
    """Call it once the package is imported."""
    sys.modules.update({old: sys.modules[new] for old, new in _MOVED_TO.items()})
