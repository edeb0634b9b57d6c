"""Adapt a published CLIP with queuepretrain, open_clip and sentence-transformers, and compare recall and cost.

    python -m tools.benchmarks adapt data/products --kept data/flickr8k
    python -m tools.benchmarks adapt data/products --contenders ours --ours "" --ours adapt.blocks=0 --only train
    python -m tools.benchmarks adapt data/products --kept data/flickr8k --only score
    python -m tools.benchmarks adapt data/products --tuning --contenders open_clip --lr 1e-5 3e-5

A data folder holds train.csv and val.csv with `image,caption` columns. Each finished run is added to a results.json,
of which there is one for each model and choice of data. Scoring fills in what its runs lack; the table shows them all.
Peers train for one epoch. Their default rates and batches are starting points: search them with --tuning.
"""

import argparse
import json
import random
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools.benchmarks.shared import adapting
from tools.benchmarks.shared.arguments import add_scorer, benchmark_parser
from tools.benchmarks.shared.contenders import recall_of
from tools.benchmarks.shared.measure import print_table
from tools.benchmarks.shared.tracks import first_captions, read_pairs, track_pairs, write_pairs

MODEL = "timm/vit_base_patch32_clip_224.openai"
PEERS = {"open_clip": (1e-5, 32), "open_clip_locked": (5e-5, 32), "sentence_transformers": (2e-5, 128)}  # rate, batch
CONTENDERS = ["untouched", "ours", *PEERS]

Record = dict[str, Any]  # of one run


class Results:
    """Saved after every step, since a run takes most of an hour."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "results.json"
        self.records: list[Record] = json.loads(self.path.read_bytes()) if self.path.exists() else []

    def save(self, changed: Record) -> None:
        print(json.dumps(changed), file=sys.stderr, flush=True)
        fresh = self.path.with_suffix(".new")
        fresh.write_text(json.dumps(self.records, indent=2))
        fresh.replace(self.path)


def folder_of(options: argparse.Namespace) -> Path:
    """Runs share a folder only if they can be compared."""
    choices = {"tuning": options.tuning, "one-caption": options.one_caption, f"{options.limit}-pairs": options.limit}
    name = "-".join([options.data.resolve().name, *(word for word, is_on in choices.items() if is_on)])
    return options.work / Path(options.model).name / name


def limited(pairs: list[tuple[str, str]], limit: int | None) -> list[tuple[str, str]]:
    return random.Random(0).sample(pairs, limit) if limit and limit < len(pairs) else pairs


def write_tables(options: argparse.Namespace, folder: Path) -> tuple[Path, dict[str, Path]]:
    """The training table, and those to score by their column's name."""
    train, val = track_pairs(options.data, options.tuning)
    train = first_captions(train) if options.one_caption else train
    scored = {"recall": val}
    if options.kept:
        scored[f"kept on {options.kept.resolve().name}"] = track_pairs(options.kept, options.tuning)[1]
    tables = {name: write_pairs(folder / f"{name}.csv", limited(rows, options.limit)) for name, rows in scored.items()}
    return write_pairs(folder / "train.csv", limited(train, options.limit)), tables


def planned_runs(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    for contender in options.contenders:
        if contender == "untouched":
            yield contender, {}
        elif contender == "ours":
            yield from ((contender, {"settings": words}) for words in options.ours or [""])
        else:
            lr, batch_size = PEERS[contender]
            own = {"scale": options.scale} if contender == "sentence_transformers" else {"flags": options.peer}
            for rate in options.lr or [lr]:
                yield contender, {"lr": rate, "batch_size": options.batch_size or batch_size} | own


def train(options: argparse.Namespace, table: Path, results: Results) -> None:
    for contender, settings in planned_runs(options):
        if contender == "untouched" and any(record["contender"] == contender for record in results.records):
            continue
        out = table.with_name(f"{len(results.records):02}-{contender}")
        shutil.rmtree(out, ignore_errors=True)  # what an interrupted run left
        costs = adapting.train(contender, adapting.Job(options.model, table, out, options.seed), settings)
        record = {"contender": contender, "settings": settings, "seed": options.seed, "folder": out.name}
        results.records.append(record | {"pairs": len(read_pairs(table)), **costs, "scores": {}})
        results.save(results.records[-1])


def score(options: argparse.Namespace, tables: dict[str, Path], results: Results) -> None:
    for record in (record for record in results.records if record["contender"] in options.contenders):
        for name in (name for name in tables if name not in record["scores"]):
            run = results.path.with_name(record["folder"])
            vectors = run / f"{name}.npz"
            adapting.embed(record["contender"], options.model, run, tables[name], vectors)
            record["scores"][name] = recall_of(tables[name], vectors, options.scorer)
            results.save(record)


def label(record: Record) -> str:
    settings = record["settings"].items()
    words = [value if isinstance(value, str) else f"{key}={value:g}" for key, value in settings if value]
    return " ".join([record["contender"], *words, *([f"(seed {record['seed']})"] if record["seed"] else [])])


def report(title: str, records: list[Record]) -> None:
    columns = list(dict.fromkeys(name for record in records for name in record["scores"]))
    rows = []
    for record in records:
        scores = [f"{record['scores'][name]:.2f}" if name in record["scores"] else "" for name in columns]
        costs = [f"{record[key]:.0f}" if key in record else "" for key in ("seconds", "peak_mb")]
        rows.append([label(record), *scores, *costs])
    print_table([title, *columns, "seconds", "peak MB"], rows)

    scored = [record for record in records if "recall" in record["scores"]]
    ours = sorted((record for record in scored if record["contender"] == "ours"), key=lambda record: record["seconds"])
    for theirs in (record for record in scored if ours and record["contender"] in PEERS):
        # Only whole runs count: a point on a run's curve would leave out the time that it takes to finish.
        first = next((record for record in ours if record["scores"]["recall"] >= theirs["scores"]["recall"]), None)
        if first is None:
            print(f"{label(theirs)}: no run of ours reaches its recall")
            continue
        time, memory = (first[key] / theirs[key] for key in ("seconds", "peak_mb"))
        print(f"{label(theirs)}: reached by {label(first)}, in {time:.3f} of its time and {memory:.2f} of its memory")


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/benchmark/adapt")
    parser.add_argument("data", type=Path)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="default: all")
    parser.add_argument("--only", choices=["train", "score", "table"], help="default: one after the other")
    parser.add_argument("--kept", type=Path, metavar="FOLDER", help="also score on this set, to show forgetting")
    parser.add_argument("--model", default=MODEL, help=f"a CLIP; default: {MODEL}")
    parser.add_argument("--ours", action="append", default=[], help="a run of ours, as 'key=value ...'; repeatable")
    parser.add_argument("--lr", type=float, nargs="+", help="the peers' rates: a run for each")
    parser.add_argument("--batch-size", type=int, help="the peers' batch")
    parser.add_argument("--peer", default="", help="more flags for open_clip, as --peer='--wd 0'")
    parser.add_argument("--scale", type=float, default=100, help="sentence-transformers'; default: CLIP's own, 100")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tuning", action="store_true", help="score on slices of train.csv, and read no val.csv")
    parser.add_argument("--one-caption", action="store_true", help="train on each image's first caption only")
    parser.add_argument("--limit", type=int, metavar="N", help="only N pairs of each table, to check the script")
    add_scorer(parser)
    options = parser.parse_args()

    folder = folder_of(options)
    table, scored = write_tables(options, folder)
    results = Results(folder)
    if options.only in (None, "train"):
        train(options, table, results)
    if options.only in (None, "score"):
        score(options, scored, results)
    report(folder.name, results.records)
