"""Turn a search log into click rates between images, and query-image pairs."""

import os
import tempfile
from pathlib import Path
from typing import Any

from queuepretrain.config.data import ReadConfig
from queuepretrain.config.loader import validate
from queuepretrain.data import tables
from queuepretrain.data.clicks import rates
from queuepretrain.errors import UserError
from queuepretrain.files import atomic


def count_clicks(
    log: str | os.PathLike[str],
    out: str | os.PathLike[str],
    min_showings: int = 1,
    unclicked: bool = False,
    search_id_column: str | None = None,
    query_column: str | None = None,
    query_image_column: str | None = None,
    clicked_column: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Writes `out`, a .csv or .parquet, and NAME.queries beside it. `unclicked` keeps the pairs whose rates are 0."""
    config, log, out = validate(ReadConfig, reading), Path(log).resolve(), Path(out).resolve()
    queries = rates.queries_beside(out)
    if out.suffix.lower() not in (".csv", ".parquet") or min_showings < 1:
        raise UserError("--out must end in .csv or .parquet, and --min-showings must be at least 1")
    for path, column in ((out, "co_click_rate"), (queries, "showings")):
        is_used = path.exists() and path.stat().st_size
        if path == log or (is_used and not tables.has_columns(path, [tables.Column(column, (column,))], "utf-8")):
            raise UserError(f"{path} holds something else, and would be overwritten: choose another --out")
    names = (search_id_column, query_column, query_image_column, config.image_column, clicked_column)
    columns = dict(zip(("search_id", "query", "query_image", "image", "clicked"), names, strict=True))
    out.parent.mkdir(parents=True, exist_ok=True)
    # Beside the output: /tmp may be held in memory.
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".clicks-") as scratch:
        counts = rates.count_clicks(log, Path(scratch, out.name), out.parent, config, columns, min_showings, unclicked)
        for target in (queries, out):
            with atomic(target) as path:
                Path(scratch, target.name).replace(path)
    return counts | {"out": str(out), "queries": str(queries)}
