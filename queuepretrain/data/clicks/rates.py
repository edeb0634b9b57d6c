"""Co-click and similar-image click rates, counted in DuckDB, which spills to disk."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from queuepretrain.config.data import ReadConfig
from queuepretrain.data.clicks.log import load_log
from queuepretrain.data.layout.image_paths import image_root_of
from queuepretrain.errors import UserError

MAX_RESULTS_A_SEARCH = 2000  # the pairs in a search grow as its square
MEMORY_MB, MEMORY_MB_A_THREAD = 800, 125
FORMULA_START = "^[=+@-]"

SEARCHES = r"""
    CREATE TABLE spellings AS
    SELECT query, nullif(trim(regexp_replace(lower(nfc_normalize(query)), '[\s\p{Z}]+', ' ', 'g')), '') AS plain
    FROM (SELECT DISTINCT query FROM log);
    CREATE TABLE names AS SELECT name, (row_number() OVER (ORDER BY name))::INT AS id
    FROM (SELECT image AS name FROM log UNION SELECT query_image FROM log) WHERE name IS NOT NULL;
    CREATE TABLE asked AS SELECT search, plain, id FROM (SELECT DISTINCT search, query, query_image FROM log)
    JOIN spellings USING (query) LEFT JOIN names ON name = query_image;
    CREATE TABLE searches AS SELECT search, min(plain) AS query, min(id) AS asked,
        min(plain) <> max(plain) OR min(id) <> max(id) AS is_mixed, max(plain) AS other FROM asked GROUP BY search;
    CREATE TABLE shown AS SELECT search, id AS image, bool_or(clicked) AS clicked
    FROM log JOIN names ON name = image GROUP BY ALL;
    DROP TABLE log;
"""
# Showings are counted only for the pairs that some search clicked, which are few beside all that were shown.
RATES = """
    CREATE TABLE similar_pairs AS SELECT least(asked, image) AS a, greatest(asked, image) AS b,
        count(*) AS showings, count_if(clicked)::BIGINT AS clicks
    FROM shown JOIN searches USING (search) WHERE asked <> image GROUP BY ALL;
    CREATE TABLE wanted AS
    SELECT x.image AS a, y.image AS b FROM shown x JOIN shown y USING (search)
    WHERE x.image < y.image AND {both_clicked} UNION SELECT a, b FROM similar_pairs WHERE {clicked};
    SET disabled_optimizers = 'join_order';
    CREATE TABLE co_pairs AS SELECT a, b, count(*) AS showings, count_if(together)::BIGINT AS clicks FROM (
        SELECT x.image AS a, y.image AS b, x.clicked AND y.clicked AS together
        FROM shown x JOIN shown y USING (search) WHERE x.image < y.image
    ) SEMI JOIN wanted USING (a, b) GROUP BY ALL;
    RESET disabled_optimizers;
    CREATE VIEW rates AS SELECT x.name AS image_a, y.name AS image_b,
        coalesce(c.clicks / c.showings, 0) AS co_click_rate, coalesce(s.clicks / s.showings, 0) AS similar_click_rate,
        coalesce(c.clicks, 0) AS co_clicks, coalesce(c.showings, 0) AS co_showings,
        coalesce(s.clicks, 0) AS similar_clicks, coalesce(s.showings, 0) AS similar_showings
    FROM wanted LEFT JOIN (FROM co_pairs WHERE showings >= {least}) c USING (a, b)
    LEFT JOIN (FROM similar_pairs WHERE showings >= {least}) s USING (a, b)
    JOIN written x ON x.id = a JOIN written y ON y.id = b WHERE {kept} ORDER BY a, b;
    CREATE VIEW queries AS
    SELECT CASE WHEN regexp_matches(query, '{formula}') THEN '''' || query ELSE query END AS query,
        name AS image, clicks, showings FROM (
        SELECT query, image AS id, count_if(clicked)::BIGINT AS clicks, count(*) AS showings
        FROM shown JOIN searches USING (search) WHERE query IS NOT NULL GROUP BY ALL
    ) JOIN written USING (id) WHERE clicks > 0 AND showings >= {least} ORDER BY 1, 2;
"""


def queries_beside(pairs: Path) -> Path:
    return pairs.with_name(f"{pairs.stem}.queries{pairs.suffix}")


def count_clicks(
    log: Path,
    pairs: Path,
    home: Path,
    reading: ReadConfig,
    columns: Mapping[str, str | None],
    min_showings: int = 1,
    unclicked: bool = False,
) -> dict[str, int]:
    """Writes `pairs` and `queries_beside` it, in a scratch folder. Their image paths will start from `home`."""
    import duckdb

    scratch, threads = pairs.parent, min(8, os.cpu_count() or 1)
    limits = {"threads": threads, "memory_limit": f"{MEMORY_MB + MEMORY_MB_A_THREAD * threads}MB"}
    offline = {"autoinstall_known_extensions": False, "preserve_insertion_order": False}
    try:
        with duckdb.connect(scratch / "log.duckdb", config=limits | offline) as database:  # type: ignore[arg-type]
            database.execute("SET enable_progress_bar = false")
            rows = load_log(database, log, columns, reading.encoding, scratch)
            database.execute(SEARCHES)
            searches = _check_searches(database, log)
            _name_images(database, log, home, reading.image_root)
            conditions = {"both_clicked": "x.clicked AND y.clicked", "clicked": "clicks > 0"}
            conditions["kept"] = "c.clicks > 0 OR s.clicks > 0"
            if unclicked:
                conditions = {"both_clicked": "true", "clicked": "true", "kept": "c.showings > 0 OR s.showings > 0"}
            database.execute(RATES.format(least=int(min_showings), formula=FORMULA_START, **conditions))
            counts = {"rows": rows, "searches": searches}
            form = "parquet" if pairs.suffix.lower() == ".parquet" else "csv"
            for name, view, path in (
                ("image_pairs", "rates", pairs),
                ("query_pairs", "queries", queries_beside(pairs)),
            ):
                counts[name] = database.execute(f"COPY {view} TO ? (FORMAT {form})", [str(path)]).fetchall()[0][0]
            return counts
    except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException) as error:
        cause = re.split(r"\n\s*(?:Possible|Try )|\n\n", str(error))[0].replace(str(scratch / "log"), str(log))
        raise UserError(
            f"cannot count {log} (line numbers leave out any header and blank lines): {cause[:600]}"
        ) from None


def _check_searches(database: Any, log: Path) -> int:
    if mixed := database.execute("SELECT query, other FROM searches WHERE is_mixed LIMIT 1").fetchone():
        which = f"{mixed[0]!r} and {mixed[1]!r}" if mixed[0] != mixed[1] else "by different images"
        raise UserError(f"{log}: one search id has several queries, {which}. Is it a session's id?")
    sizes = "SELECT count(*), max(results) FROM (SELECT count(*) AS results FROM shown GROUP BY search)"
    searches, largest = database.execute(sizes).fetchone()
    if not searches:
        raise UserError(f"{log} has no rows")
    if largest > MAX_RESULTS_A_SEARCH:
        raise UserError(f"{log}: one search shows {largest} images, and the limit is {MAX_RESULTS_A_SEARCH}")
    return searches


def _name_images(database: Any, log: Path, home: Path, image_root: Path | None) -> None:
    """Names stay as the log has them, unless the images are there and could then not be found from `home`."""
    sample = [name for (name,) in database.execute("SELECT name FROM names LIMIT 100").fetchall()]
    root, prefix = image_root_of(sample, log, image_root), ""
    if root != home and any(os.path.exists(root / name) for name in sample):
        way = Path(os.path.relpath(root, home)) if root.drive == home.drive else root  # none leads to another drive
        prefix = f"{way.as_posix()}/"
    database.execute(
        """CREATE TABLE written AS SELECT id, regexp_replace(
            CASE WHEN regexp_matches(name, '^(/|[A-Za-z]+:/)') THEN name ELSE ? || name END, ?, './\\0') AS name
        FROM names""",
        [prefix, FORMULA_START],
    )
