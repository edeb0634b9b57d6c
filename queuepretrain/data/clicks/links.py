"""What click training learns from: weighted links between images, and queries with their clicked images."""

import hashlib
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.config.pretraining import ClickConfig
from queuepretrain.data import tables
from queuepretrain.data.clicks.rates import FORMULA_START, count_clicks, queries_beside
from queuepretrain.data.layout.image_paths import resolve_images
from queuepretrain.data.layout.walk import walk
from queuepretrain.data.pairs import Pairs, distinct, renumbered, taken
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

MAX_REPEATS = 10  # a query-image pair is a row for each click, up to this
SIDES = ("image_a", "image_b")
RATES = {"co_click_rate": "co_showings", "similar_click_rate": "similar_showings"}
GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.'\s]\d{3})+")
ESCAPED_FORMULA = re.compile(f"^'(?={FORMULA_START[1:]})")


@dataclass(frozen=True)
class Links:
    images: list[ImageFile]
    rows: np.ndarray  # [n, 2] into `images`
    weights: np.ndarray  # [n]
    marks: np.ndarray | None = None  # each image's fingerprint, once known

    @classmethod
    def of(cls, pairs: list[tuple[ImageFile, ImageFile]], weights: np.ndarray) -> "Links":
        images, places = distinct(image for pair in pairs for image in pair)
        return cls(images, places.reshape(-1, 2), weights)

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, keep: np.ndarray) -> "Links":
        """These links, with the images that they use."""
        used, ids = renumbered(self.rows[keep].ravel())
        marks = None if self.marks is None else self.marks[used]
        return Links(taken(self.images, used), ids.reshape(-1, 2), self.weights[keep], marks)

    def digest(self) -> str:
        return hashlib.sha256(self.rows.tobytes() + self.weights.round(5).tobytes()).hexdigest()


def click_tables(source: Data, reading: ReadConfig, config: ClickConfig) -> tuple[tables.Table, tables.Table]:
    """The image pairs and the queries, with absolute paths. `source` is a log, or what `data clicks` made of one."""
    if isinstance(source, Path) and source.is_dir():
        source = _only_table(source)
    if not isinstance(source, Path) or not source.is_file():
        raise UserError(f"{source} is not a file: data.train must be a click log, or the output of `data clicks`")
    pair_columns = [tables.Column(n, (n,), required=n in SIDES) for n in (*SIDES, *RATES, *RATES.values())]
    query_columns = [
        tables.image_column(None),
        tables.Column("text", ("query", *tables.text_column(None).usual_names)),
        tables.Column("clicks", ("clicks",), required=False),
    ]
    if config.queries and not config.queries.is_file():
        raise UserError(f"{config.queries} does not exist")
    with tempfile.TemporaryDirectory() as scratch:
        pairs, queries, root = source, config.queries or queries_beside(source), reading.image_root
        if not tables.has_columns(source, pair_columns, reading.encoding):
            pairs, root = Path(scratch, "pairs.parquet"), source.parent
            queries = queries_beside(pairs)
            count_clicks(source, pairs, root, reading, {"image": reading.image_column}, config.min_showings)
        linked = tables.read_table(pairs, pair_columns, reading.encoding)
        asked = (
            tables.read_table(queries, query_columns, reading.encoding)
            if queries.exists()
            else {"image": [], "text": []}
        )
    paths, count = resolve_images(linked["image_a"] + linked["image_b"], pairs, root), len(linked["image_a"])
    linked |= {"image_a": paths[:count], "image_b": paths[count:]}
    return linked, asked | {"image": resolve_images(asked["image"], queries, root)}


def _only_table(folder: Path) -> Path:
    found = [Path(file) for file in walk(folder, depth=0) if tables.suffix_of(file) in tables.TABLE_SUFFIXES]
    found = [path for path in found if path not in map(queries_beside, found)]
    if len(found) > 1:
        raise UserError(f"{folder} has several tables ({', '.join(path.name for path in found[:5])}): set data.train")
    return found[0] if found else folder


def read_clicks(source: Data, reading: ReadConfig, config: ClickConfig, skips: Skips) -> tuple[Pairs, Links]:
    linked, queries = click_tables(source, reading, config)
    links, asked = _links_of(linked, source, config), _pairs_of(queries, source)
    if not len(asked) and not len(links):
        raise UserError(f"{source} has no click to learn from")
    skips.found("a click log")
    skips.total += len({*asked.images, *links.images})
    return asked, links


def _links_of(table: tables.Table, path: object, config: ClickConfig) -> Links:
    if not RATES.keys() & table.keys():
        raise UserError(f"{path} has neither a co_click_rate nor a similar_click_rate column")
    count, rates = len(table["image_a"]), []
    for name, showings in RATES.items():
        rate = _numbers(path, name, table.get(name, [""] * count), most=1)
        if showings in table:
            shown = _numbers(path, showings, table[showings])
            rate *= shown / (shown + config.prior_showings).clip(1e-9)
        rates.append(rate)
    weights = config.co_click * rates[0] + config.similar_click * rates[1]
    pairs = list(zip(table["image_a"], table["image_b"], strict=True))
    rows = [row for row in np.flatnonzero(weights > 0) if all(pairs[row])]
    # Relative to the mean rate, so that `clicks.weight` means the same for a log with few clicks as with many.
    mean = (rates[0] + rates[1])[rows].mean() if rows else 1
    return Links.of([pairs[row] for row in rows], (weights[rows] / mean).astype(np.float32))


def _pairs_of(table: tables.Table, path: object) -> Pairs:
    images, queries = table["image"], [ESCAPED_FORMULA.sub("", str(query)) for query in table["text"]]
    clicks = _numbers(path, "clicks", table.get("clicks", ["1"] * len(images))).clip(max=MAX_REPEATS).astype(int)
    rows = [row for row in np.repeat(np.arange(len(images)), clicks) if images[row] and queries[row]]
    return Pairs.of([images[row] for row in rows], [queries[row] for row in rows])


def _numbers(path: object, column: str, cells: list[str], most: float = 1e18) -> np.ndarray:
    """A blank is 0. Spreadsheets may write a rate with a decimal comma or in %, and a count in groups of thousands."""
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        try:
            if most > 1 and GROUPED_THOUSANDS.fullmatch(cell):
                cell = re.sub(r"\D", "", cell)
            values[row] = float(cell.replace(",", ".").removesuffix("%") or 0) / (100 if cell.endswith("%") else 1)
            if not 0 <= values[row] <= most:
                raise ValueError
        except ValueError, AttributeError, TypeError:
            wanted = "a rate from 0 to 1" if most == 1 else "a count"
            raise UserError(f"{path}, row {row + 1}: {column} is '{cell}', not {wanted}") from None
    return values
