"""Results as text for a terminal. Whatever came from a user's data stays on its line, and steers nothing."""

from typing import TYPE_CHECKING, Any

from queuepretrain.inference.wording import columns_line, one_line

if TYPE_CHECKING:
    from queuepretrain.inference.evaluation.exam import Table

LONGEST_CAPTION, LONGEST_CELL = 300, 60


def as_text(value: Any, indent: str = "") -> str:
    """Keys and values in two columns; whatever is nested goes indented under its key."""
    if isinstance(value, dict) and value:
        width = max(len(one_line(key)) for key in value)
        return "\n".join(
            f"{indent}{one_line(key)}\n{as_text(item, indent + '  ')}"
            if _is_nested(item)
            else f"{indent}{one_line(key):{width}}  {as_text(item)}"
            for key, item in value.items()
        )
    if _is_nested(value):
        return "\n".join(as_text(item, indent) if isinstance(item, dict) else indent + as_text(item) for item in value)
    if isinstance(value, list | dict):
        return " ".join(map(as_text, value)) or "none"
    return f"{value:.4g}" if isinstance(value, float) and abs(value) < 1000 else one_line(str(value))


def _is_nested(value: Any) -> bool:
    is_listing = isinstance(value, list) and any(isinstance(item, dict | str) for item in value[:1])
    return is_listing or (isinstance(value, dict) and bool(value))


def matches_text(matches: list[dict[str, Any]]) -> str:
    """Each match's score and image, and indented beneath them its caption and its other columns."""
    lines = []
    for match in matches:
        lines.append(f"{match['score']:.3f}  {one_line(str(match['image'] or match['row']))}")
        details = [
            one_line(match.get("caption", ""), LONGEST_CAPTION),
            columns_line(match.get("columns", {}), LONGEST_CELL),
        ]
        lines += [f"       {line}" for line in details if line]
    return "\n".join(lines)


def evaluation_text(result: dict[str, Any], model_name: str) -> str:
    """Tables where there are groups or a second model. The verdict comes last, where it cannot scroll away."""
    if not result.keys() & {"against", "by"}:
        return as_text(result)
    from queuepretrain.inference.evaluation.tables import score_tables, verdict_sentence

    parts = [_table_text(table) for table in score_tables(result)]
    if "report" in result:
        parts.append(as_text({"report": result["report"]}))
    if "against" in result:
        parts.append(one_line(verdict_sentence(result, model_name)))
    return "\n\n".join(parts)


def starts_text(comparison: dict[str, Any]) -> str:
    from queuepretrain.inference.evaluation.tables import starts_table

    best = next(start for start in comparison["starts"] if start["init"] == comparison["best"])
    return f"{_table_text(starts_table(comparison))}\n\n{as_text({'highest': best['runs'][0]})}"


def _table_text(table: "Table") -> str:
    from rich.cells import cell_len  # some characters are two columns wide

    rows = [[one_line(cell, LONGEST_CELL) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [one_line(table.title)]
    for name, *cells in rows:
        numbers = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        lines.append("  ".join(["", name + " " * (widths[0] - cell_len(name)), *numbers]).rstrip())
    return "\n".join(lines)
