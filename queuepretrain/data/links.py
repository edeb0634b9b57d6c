"""What click training learns from: weighted links between images, and queries with their clicked images."""

import hashlib
import logging
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from queuepretrain.config.pretraining import ClickConfig
from queuepretrain.config.schema import ReadConfig
from queuepretrain.data import tables
from queuepretrain.data.click_rates import FORMULA_START, count_clicks, queries_beside
from queuepretrain.data.pairs import ImageFile, Pairs, distinct
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources import resolve_images
from queuepretrain.errors import UserError

log = logging.getLogger(__name__)

MAX_REPEATS = 10  # a query-image pair is a row for each click, up to this
SIDES = ("image_a", "image_b")
RATES = {"co_click_rate": "co_showings", "similar_click_rate": "similar_showings"}
ESCAPED_FORMULA = re.compile(f"^'(?={FORMULA_START[1:]})")


@dataclass(frozen=True)
class Links:
    images: list[ImageFile]
    rows: np.ndarray  # [n, 2] into `images`
    weights: np.ndarray  # [n]

    @classmethod
    def of(cls, pairs: list[tuple[ImageFile, ImageFile]], weights: np.ndarray) -> "Links":
        images, places = distinct(image for pair in pairs for image in pair)
        return cls(images, places.reshape(-1, 2), weights)

    def __len__(self) -> int:
        return len(self.rows)

    def renamed(self, names: Mapping[ImageFile, ImageFile]) -> "Links":
        """Without the links to an image that `names` lacks, and those between copies."""
        pairs = [(names.get(self.images[a]), names.get(self.images[b])) for a, b in self.rows.tolist()]
        keep = [a is not None and b is not None and a != b for a, b in pairs]
        return Links.of([pair for pair, kept in zip(pairs, keep, strict=True) if kept], self.weights[keep])  # type: ignore[misc]

    def digest(self) -> str:
        return hashlib.sha256(self.rows.tobytes() + self.weights.round(5).tobytes()).hexdigest()


def read_clicks(source: Path | str, reading: ReadConfig, config: ClickConfig, skips: Skips) -> tuple[Pairs, Links]:
    """`source` is a log, or the pairs that `data clicks` made of one."""
    if not isinstance(source, Path) or not source.is_file():
        raise UserError(f"{source} is not a file: data.train must be a click log, or the output of `data clicks`")
    with tempfile.TemporaryDirectory() as scratch:
        pairs, queries, root = source, config.queries or queries_beside(source), reading.image_root
        if not tables.has_columns(source, [tables.Column(side, (side,)) for side in SIDES], reading.encoding):
            pairs, root = Path(scratch, "pairs.parquet"), source.parent
            queries = queries_beside(pairs)
            count_clicks(source, pairs, root, reading, {"image": reading.image_column}, config.min_showings)
        links = _read_links(pairs, root, reading.encoding, config)
        asked = (
            _read_queries(queries, root, reading.encoding) if config.queries or queries.exists() else Pairs.of([], [])
        )
    if not len(asked) and not len(links):
        raise UserError(f"{source} has no click to learn from")
    log.info("%d query-image pairs and %d image pairs", len(asked), len(links))
    skips.total += len({*asked.images, *links.images})
    return asked, links


def _read_links(path: Path, root: Path | None, encoding: str, config: ClickConfig) -> Links:
    names = (*SIDES, *RATES, *RATES.values())
    table = tables.read_table(path, [tables.Column(n, (n,), required=n in SIDES) for n in names], encoding)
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
    paths = resolve_images(table["image_a"] + table["image_b"], path, root)
    rows = [row for row in np.flatnonzero(weights > 0) if paths[row] and paths[count + row]]
    # Relative to the mean rate, so that `clicks.weight` means the same for a log with few clicks as with many.
    mean = (rates[0] + rates[1])[rows].mean() if rows else 1
    return Links.of([(paths[row], paths[count + row]) for row in rows], (weights[rows] / mean).astype(np.float32))


def _read_queries(path: Path, root: Path | None, encoding: str) -> Pairs:
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    columns = [
        tables.image_column(None),
        tables.text_column(None),
        tables.Column("clicks", ("clicks",), required=False),
    ]
    table = tables.read_table(path, columns, encoding)
    images, queries = resolve_images(table["image"], path, root), [ESCAPED_FORMULA.sub("", q) for q in table["text"]]
    clicks = _numbers(path, "clicks", table.get("clicks", ["1"] * len(images))).clip(max=MAX_REPEATS).astype(int)
    rows = [row for row in np.repeat(np.arange(len(images)), clicks) if images[row] and queries[row]]
    return Pairs.of([images[row] for row in rows], [queries[row] for row in rows])


def _numbers(path: Path, column: str, cells: list[str], most: float = 1e18) -> np.ndarray:
    """A blank is 0. Spreadsheets may write a decimal comma or a percentage."""
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        try:
            values[row] = float(cell.replace(",", ".").removesuffix("%") or 0) / (100 if cell.endswith("%") else 1)
            if not 0 <= values[row] <= most:
                raise ValueError
        except (ValueError, AttributeError):
            wanted = "a rate from 0 to 1" if most == 1 else "a count"
            raise UserError(f"{path}, row {row + 1}: {column} is '{cell}', not {wanted}") from None
    return values
