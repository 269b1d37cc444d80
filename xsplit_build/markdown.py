"""Rewrites the generated blocks of a page, and leaves its prose alone."""

import re
from collections.abc import Mapping, Sequence

_BLOCK = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    lines = ["| " + " | ".join(row).replace("*", r"\*") + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def filled(page: str, blocks: Mapping[str, str]) -> str:
    return _BLOCK.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n\n{found[3]}", page)
