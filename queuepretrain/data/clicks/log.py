"""A search log, in any of its formats, as a clean table in DuckDB."""

import glob
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from queuepretrain.config.data import MEDIA_SUFFIXES
from queuepretrain.data import tables
from queuepretrain.data.tables.delimited import HEADER_SEARCH_LINES, find_header
from queuepretrain.data.tables.reader import SPREADSHEET_SUFFIXES
from queuepretrain.data.tables.text import open_text
from queuepretrain.errors import UserError

USUAL_NAMES = {
    "search_id": ("search_id", "search", "query_id", "request_id", "impression_id"),
    "query": ("query", "query_text", "search_query", "search_term", "keywords"),
    "query_image": ("query_image", "query_image_path", "query_img"),
    "image": ("result_image", *tables.image_column(None).usual_names, "result"),
    "clicked": ("clicked", "click", "is_clicked", "was_clicked", "clicks"),
}
NAMES_AN_IMAGE = f"(?i)({'|'.join(map(re.escape, MEDIA_SUFFIXES))})\\b"
YES, NO = ("true", "t", "yes", "y"), ("false", "f", "no", "n", "")


def load_log(database: Any, log: Path, chosen: Mapping[str, str | None], encoding: str, scratch: Path) -> int:
    """Fills `log(search, query, query_image, image, clicked)` and counts its rows. A search's id becomes a hash."""
    if not log.is_file():
        raise UserError(f"{log} does not exist")
    columns = [
        tables.Column(role, names, chosen.get(role), not role.startswith("query"), in_settings=False)
        for role, names in USUAL_NAMES.items()
    ]
    relation, cells = _open(database, log, columns, encoding, scratch / "log")
    text = {role: f"coalesce(trim({cells.get(role, 'NULL')}::VARCHAR, ' \t\xa0\ufeff'), '')" for role in USUAL_NAMES}
    relation.select(", ".join(f"{cell} AS {role}" for role, cell in text.items())).create_view("cells")
    database.execute(f"""
        CREATE TABLE log AS
        SELECT CASE WHEN search_id <> '' THEN hash(search_id) END AS search, query,
            nullif(replace(query_image, '\\', '/'), '') AS query_image, nullif(replace(image, '\\', '/'), '') AS image,
            CASE WHEN clicked IN ('0', '1') THEN clicked = '1'
                WHEN lower(clicked) IN {YES} THEN true WHEN lower(clicked) IN {NO} THEN false
                WHEN try_cast(replace(clicked, ',', '.') AS DOUBLE) BETWEEN 0 AND 1e9
                THEN replace(clicked, ',', '.')::DOUBLE > 0 END AS clicked,
            CASE WHEN clicked NOT IN ('0', '1') THEN clicked END AS as_written
        FROM cells WHERE search_id <> '' OR image <> ''
    """)
    names = [name for column in columns if column.role == "clicked" for name in (column.chosen, *column.usual_names)]
    database.execute(
        "DELETE FROM log WHERE clicked IS NULL AND lower(as_written) IN ?", [[n.lower() for n in names if n]]
    )
    faults = {
        "SELECT as_written FROM log WHERE clicked IS NULL": "clicked is '{}', not true/false, yes/no or 1/0",
        "SELECT image FROM log WHERE search IS NULL": "a row for {} has no search id",
    }
    for question, message in faults.items():
        if found := database.execute(f"{question} LIMIT 1").fetchone():
            raise UserError(f"{log}: {message.format(str(found[0])[:100])}")
    if "query" in cells and tables.suffix_of(log) not in (".parquet", *tables.JSON_SUFFIXES):
        swallowed = "SELECT query FROM log WHERE contains(query, chr(10)) AND regexp_matches(query, ?) LIMIT 1"
        if found := database.execute(swallowed, [NAMES_AN_IMAGE]).fetchone():
            raise UserError(f"{log}: the quote before '{found[0].splitlines()[0][:100]}' is not closed on its line")
    return database.execute("SELECT count(*) FROM log").fetchone()[0]


def _open(
    database: Any, log: Path, columns: Sequence[tables.Column], encoding: str, copy: Path
) -> tuple[Any, dict[str, str]]:
    """The file as a relation, and the SQL for each role's cell. Users' column names never enter the SQL unquoted."""
    suffix = tables.suffix_of(log)
    if suffix == ".parquet":
        relation = database.read_parquet(glob.escape(str(log)))
        return relation, {
            role: f"#{n + 1}" for role, n in tables.choose_columns(log, relation.columns, columns).items()
        }
    if suffix in (*SPREADSHEET_SUFFIXES, ".numbers"):
        raise UserError(f"{log} is a spreadsheet: save it as CSV")
    # DuckDB reads UTF-8 with one kind of line end and nothing but rows, so the log is copied into that form.
    with open_text(log, encoding, limited=False) as file:
        lines = list(itertools.islice(file, HEADER_SEARCH_LINES))
        lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
        if suffix not in tables.JSON_SUFFIXES:
            start, separator, header = find_header(log, lines, columns)
            places, lines = tables.choose_columns(log, header, columns), lines[start + 1 :]
        with copy.open("w", encoding="utf-8", newline="") as clean:
            clean.writelines(itertools.filterfalse(str.isspace, itertools.chain(lines, file)))
    path = glob.escape(str(copy))
    if suffix in tables.JSON_SUFFIXES:
        every_key = "SELECT DISTINCT unnest(json_keys(json)) FROM read_json_objects(?, format='auto') ORDER BY 1"
        keys = [key for (key,) in database.execute(every_key, [path]).fetchall()]
        places = tables.choose_columns(log, keys, columns)
        relation = database.read_json(
            path, columns={keys[place]: "VARCHAR" for place in places.values()}, format="auto"
        )
        return relation, {role: f"#{n + 1}" for n, role in enumerate(places)}
    if not copy.stat().st_size:
        raise UserError(f"{log} has no rows")
    types = {f"c{place}": "VARCHAR" for place in range(len(header))}
    options = {"header": False, "auto_detect": False, "quotechar": '"', "escapechar": '"', "null_padding": False}
    relation = database.read_csv(path, sep=separator, columns=types, **options)
    return relation, {role: f"c{place}" for role, place in places.items()}
