"""A data set's rows, grouped by one of its columns."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.base import Source
from queuepretrain.data.sources.recognise import open_source, part_to_score
from queuepretrain.data.tables.columns import EVERY_OTHER, Column, simplify, text_cells
from queuepretrain.errors import UserError
from queuepretrain.inference.evaluation.exam import Groups

BLANK = "(blank)"


class NoGroupsError(UserError):
    """The data is sound, and the column to group it by is not."""


def source_to_score(data: Data, config: ReadConfig, skips: Skips, columns: Sequence[Column], by: str | None) -> Source:
    return part_to_score(open_source(data, config, skips, columns if by is None else [*columns, EVERY_OTHER]))


def read_groups(source: Source, by: str | None) -> Groups | None:
    """Largest first. Rows are numbered as they are scored: one for each caption, and none that lacks a needed cell.

    A cell that holds a list puts its row in several groups.
    """
    if by is None:
        return None
    rows = source.rows().one_for_each_caption()
    columns = rows.columns or ({"label": rows.cells["label"]} if "label" in rows.cells else {})
    name = _column_named(by, list(columns), source)
    needed = [rows.cells[column.role] for column in source.reading.columns if column.required]
    cells = [cell for cell, *others in zip(columns[name], *needed, strict=True) if all(others)]
    members = defaultdict(list)
    for row, cell in enumerate(text_cells(source.name, name, cells)):
        for group in (cell or [""]) if isinstance(cell, list) else [cell]:
            members[str(group) or BLANK].append(row)
    return {
        group: np.array(members[group]) for group in sorted(members, key=lambda group: (-len(members[group]), group))
    }


def _column_named(by: str, names: list[str], source: Source) -> str:
    alike = [by] if by in names else [name for name in names if simplify(name) == simplify(by)]
    if len(alike) != 1:
        found = ", ".join(names)[:300] or "none, as it is not a table"
        raise NoGroupsError(f"{source} has no column '{by}' to group by. Columns found: {found}")
    return alike[0]
