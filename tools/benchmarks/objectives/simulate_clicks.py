"""A simulated search log over a products table. No real shopper made any of it.

    python -m tools.benchmarks simulate_clicks data/products/train.csv runs/log.csv --searches 20000

A shopper has one product in mind. They type part of what describes it, or search with its picture. The engine shows
products that match the words, or the picture's subCategory, with a few strays. Each result is looked at less often the
lower it stands, and is then clicked by how well its attributes match the wanted product's, or by accident.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.tracks import read_records, write_rows

ATTRIBUTES = ("gender", "baseColour", "subCategory", "articleType")
TYPED = [((2,), 0.2), ((0, 2), 0.3), ((1, 2), 0.2), ((0, 1, 2), 0.1), ((3,), 0.1), ((1, 3), 0.1)]  # attributes, share
BY_PICTURE, STRAYS, ACCIDENTS = 0.25, 0.15, 0.02
APPEAL_IF_DIFFERENT = np.array([0.4, 0.4, 0.3, 0.15])  # by attribute; these multiply
POSITION_BIAS = 0.5  # the chance of being looked at is rank ** -this
HEADER = ("search_id", "query", "query_image", "image", "clicked")


def simulate(records: list[dict[str, str]], searches: int, shown: int, seed: int) -> Iterator[tuple]:
    chance, images = np.random.default_rng(seed), [record["image"] for record in records]
    codes = np.stack([np.unique([r[name] for r in records], return_inverse=True)[1] for name in ATTRIBUTES], 1)
    looked_at, matching = np.arange(1, shown + 1) ** -POSITION_BIAS, {}
    kinds = chance.choice(len(TYPED), searches, p=[share for _, share in TYPED])
    for search, (wanted, kind) in enumerate(zip(chance.integers(len(records), size=searches), kinds, strict=True)):
        by_picture = chance.random() < BY_PICTURE
        typed = [2] if by_picture else [a for a in TYPED[kind][0] if records[wanted][ATTRIBUTES[a]]] or [2]
        words = " ".join(records[wanted][ATTRIBUTES[attribute]] for attribute in typed)
        if (key := (*typed, words)) not in matching:
            matching[key] = np.flatnonzero((codes[:, typed] == codes[wanted, typed]).all(1))
        strays = chance.integers(len(records), size=shown)
        results = np.where(chance.random(shown) < STRAYS, strays, chance.choice(matching[key], shown))
        appeal = np.where(codes[results] == codes[wanted], 1, APPEAL_IF_DIFFERENT).prod(1)
        clicked = chance.random(shown) < looked_at * np.maximum(appeal, ACCIDENTS)
        asked = (f"s{search}", "", images[wanted]) if by_picture else (f"s{search}", words, "")
        yield from ((*asked, images[row], int(click)) for row, click in zip(results.tolist(), clicked, strict=True))


def write_log(records: list[dict[str, str]], log: Path, searches: int, shown: int = 20, seed: int = 0) -> Path:
    nearby = [record | {"image": os.path.relpath(record["image"], log.resolve().parent)} for record in records]
    return write_rows(log, HEADER, simulate(nearby, searches, shown, seed))


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("products", type=Path)
    parser.add_argument("log", type=Path)
    parser.add_argument("--searches", type=int, default=20_000)
    parser.add_argument("--shown", type=int, default=20, help="results a search")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    write_log(read_records(options.products), options.log, options.searches, options.shown, options.seed)
