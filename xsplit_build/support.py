"""Writes the tables of docs/support.md from the tables of targets and variants."""

from collections import defaultdict

from xsplit._spec.targets import NAMED_DEVICES, TARGETS, Target
from xsplit._spec.variants import variants, wheel_backends
from xsplit._spec.variants.variant import KernelKey

from . import ROOT
from .markdown import filled, table

PAGE = ROOT / "docs" / "support.md"
_SHIPPED = [target for target in TARGETS.values() if target.shipped]


def _targets() -> str:
    rows = [["Wheel", "Arch", "For example", "Native backend", "The gate"]]
    for target in _SHIPPED:
        cards = ", ".join(d.name for d in NAMED_DEVICES.values() if d.arch in target.archs)
        archs = ", ".join(target.archs)
        rows.append([f"`{target.wheel}`", archs, cards, target.backend, target.checked])
    return table(rows)


def _served(target: Target) -> dict[KernelKey, str]:
    """The backends whose kernels for a key are in the wheel."""
    found: dict[KernelKey, dict[str, None]] = defaultdict(dict)
    for backend in wheel_backends(target):
        for variant in variants(target, backend):
            for key in variant.serves:
                found[key][backend] = None
    return {key: ", ".join(backends) for key, backends in found.items()}


def _kernels() -> str:
    served = [_served(target) for target in _SHIPPED]
    # Widths that every wheel treats alike share a row.
    widths: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key in sorted({key for own in served for key in own}):
        cells = [own.get(key, "-") for own in served]
        unequal = key.operator == "decode" and key.value_dim != key.head_dim
        width = f"{key.head_dim}/{key.value_dim}" if unequal else str(key.head_dim)
        widths[f"`{key.operator}`", key.dtype, key.cache, *cells].append(width)
    head = ["Operator", "Queries", "Cache", "Widths", *(target.name for target in _SHIPPED)]
    return table([head, *([*row[:3], ", ".join(own), *row[3:]] for row, own in widths.items())])


def current_page() -> str:
    return filled(PAGE.read_text("utf-8"), {"targets": _targets(), "kernels": _kernels()})
