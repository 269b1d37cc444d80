"""Plain-text output."""

from collections.abc import Iterable, Sequence


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def size(count: int) -> str:
    unit, name = next((u, n) for u, n in ((2**20, "MiB"), (2**10, "KiB"), (0, "")) if count >= u)
    return f"{count / unit:.1f} {name}" if unit else f"{count} bytes"
