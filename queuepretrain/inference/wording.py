"""Users' texts, made safe to show. It imports nothing heavy."""

import re
from collections.abc import Mapping
from typing import Any

LINE_BREAKS = re.compile(r"[\t-\r\x85\u2028\u2029]+")
# Control codes steer a terminal, direction marks reorder what follows, and half a character cannot be written.
UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str, longest: int | None = None) -> str:
    """A line break or tab becomes a space, and any other control code is spelt out, as in \\x1b."""
    if longest and len(text) > longest:
        text = text[: longest - 3] + "..."
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1], LINE_BREAKS.sub(" ", text))


def safe_lines(message: str) -> str:
    return "\n".join(map(one_line, message.split("\n")))


def columns_line(columns: Mapping[str, Any], longest_cell: int) -> str:
    """Those that are not blank."""
    cells = {name: cell for name, cell in columns.items() if cell not in (None, "", [])}
    return "; ".join(
        f"{one_line(name, longest_cell)}: {one_line(str(cell), longest_cell)}" for name, cell in cells.items()
    )
