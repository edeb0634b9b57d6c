"""Time and peak memory of each verb through the command line, Python and HTTP, on a small and a large input.

    python -m tools.benchmarks verbs

The data is generated scenes with a different caption each, and the towers are `micro`'s. Training takes 20 steps, so
its figures show what the size of the data costs. Each run starts from, or is taught by, a model whose features are not
yet cached. The command line and Python are whole processes; HTTP is one warm server, whose peak memory so far is shown.
"""

import argparse
import os
import shutil
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import queuepretrain as qp
from queuepretrain.generated.scenes import random_scenes, write_captioned
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.measure import OURS, print_table, timed
from tools.benchmarks.shared.serving import peak_mb, running_server
from tools.benchmarks.shared.tracks import read_pairs, write_pairs, write_rows

FILES_A_CALL = 64


class Training(NamedTuple):
    preset: str | None  # None fine-tunes
    data: str
    earlier: dict[str, str]  # settings that name another of the runs
    task: str | None = None

    def settings(self, places: dict[str, Any]) -> dict[str, Any]:
        """`places` has each earlier run's folder or job."""
        starts = {key: str(places[name]) for key, name in self.earlier.items()}
        return starts | {"train.steps": 20} | ({"task": self.task} if self.task else {})


TRAININGS = {
    "pretrain": Training("micro", "pairs.csv", {}),
    "finetune": Training(None, "labels.csv", {"init": "pretrain"}, "classification"),
    "multilabel": Training(None, "tags.csv", {"init": "pretrain"}, "multilabel"),
    "teach": Training("micro", "pairs.csv", {"teacher.model": "pretrain"}),
    "teach-uncaptioned": Training("micro", "images", {"teacher.model": "finetune"}),
    "adapt": Training("adapt", "pairs.csv", {"init": "teach"}),
}


def write_inputs(folder: Path, count: int) -> None:
    scenes = random_scenes(count, count)
    pairs = read_pairs(write_captioned(folder / "images.csv", scenes))
    write_pairs(folder / "pairs.csv", [(image, f"{text}, item {n}") for n, (image, text) in enumerate(pairs)])
    shown = dict(zip((image for image, _ in pairs), scenes, strict=True))
    write_rows(folder / "labels.csv", ("image", "label"), ((image, one.background) for image, one in shown.items()))
    tags = ((image, "|".join(thing.colour for thing in one.things)) for image, one in shown.items())
    write_rows(folder / "tags.csv", ("image", "labels"), tags)
    log = (
        (row // 20, f"query {row // 20 % 500}", f"images/{row * 7919 % count:05}.png", int(row % 7 == 0))
        for row in range(20 * count)
    )
    write_rows(folder / "log.csv", ("search_id", "query", "image", "clicked"), log)


def training_verb(name: str, data: Path, out: Path) -> tuple[str, str]:
    training = TRAININGS[name]
    settings = training.settings({other: out / other for other in TRAININGS})
    settings |= {"data.train": str(data / training.data), "out": str(out / name)}
    verb = "pretrain" if training.preset else "finetune"
    words = " ".join(f"{key}={value}" for key, value in settings.items())
    return f"{verb} {training.preset or ''} {words}", f"{verb}({training.preset!r}, **{settings})"


def verbs(data: Path, out: Path) -> dict[str, tuple[str, str]]:
    """Each as command-line words and as a Python call. Later ones use the runs of earlier ones."""
    pairs, images, run, tuned = data / "pairs.csv", data / "images", out / "pretrain", out / "finetune"
    return {
        "data check": (f"data check {pairs}", f"check_data('{pairs}')"),
        "data pack": (f"data pack {pairs} --out {out}/packed", f"pack_data('{pairs}', '{out}/packed')"),
        "data clicks": (
            f"data clicks {data}/log.csv --out {out}/c.csv",
            f"count_clicks('{data}/log.csv', '{out}/c.csv')",
        ),
        **{name: training_verb(name, data, out) for name in TRAININGS},
        "embed": (f"embed {run} {pairs} --out {out}/v.npz", f"embed('{run}', '{pairs}', '{out}/v.npz')"),
        "embed, int8 to Parquet": (
            f"embed {run} {pairs} --out {out}/v.parquet --precision int8",
            f"embed('{run}', '{pairs}', '{out}/v.parquet', precision='int8')",
        ),
        "evaluate": (f"evaluate {run} {pairs}", f"evaluate('{run}', '{pairs}')"),
        "evaluate, compared in a report": (
            f"evaluate {run} {pairs} --against {out}/teach --report {out}/r.html",
            f"evaluate('{run}', '{pairs}', against='{out}/teach', report='{out}/r.html')",
        ),
        "search, first": (f"search {run} {images} --text red", f"search('{run}', '{images}', 'red')"),
        "search, again": (f"search {run} {images} --text blue", f"search('{run}', '{images}', 'blue')"),
        "predict": (f"predict {tuned} {images}", f"predict('{tuned}', '{images}')"),
        "export": (f"export {run} --to timm --out {out}/timm", f"export('{run}', 'timm', '{out}/timm')"),
        "export, ONNX in int8": (
            f"export {run} --to onnx --int8 --out {out}/onnx",
            f"export('{run}', 'onnx', '{out}/onnx', int8=True)",
        ),
        "doctor": ("doctor", "doctor()"),
    }


def over_http(data: Path, out: Path) -> dict[str, str]:
    pairs, cells = read_pairs(data / "pairs.csv"), {}
    with running_server(out / "server") as (api, pid):

        def train(name: str) -> str:
            one = TRAININGS[name]
            return qp.submit(str(api.base_url), data / one.data, out / name, one.preset, **one.settings(results))["job"]

        def post_all(path: str, with_texts: bool) -> None:
            for start in range(0, len(pairs), FILES_A_CALL):
                part = pairs[start : start + FILES_A_CALL]
                files = [("images", ("a.png", Path(image).read_bytes())) for image, _ in part]
                api.post(
                    path, files=files, data={"texts": [text for _, text in part]} if with_texts else {}
                ).raise_for_status()

        def search() -> None:
            api.post(f"/api/jobs/{results['pretrain']}/search", data={"text": "red"}).raise_for_status()

        calls = {
            **{name: partial(train, name) for name in TRAININGS},
            "embed": lambda: post_all(f"/api/jobs/{results['pretrain']}/embed", True),
            "search, first": search,
            "search, again": search,
            "predict": lambda: post_all(f"/api/jobs/{results['finetune']}/predict", False),
            "export": lambda: api.get(f"/api/jobs/{results['pretrain']}/model?to=timm").raise_for_status(),
        }
        results: dict[str, Any] = {}
        for name, call in calls.items():
            started = time.perf_counter()
            results[name] = call()
            cells[name] = f"{time.perf_counter() - started:.2f} s, {peak_mb(pid)} MB"
    return cells


def measure(options: argparse.Namespace) -> None:
    table, header = defaultdict(dict), []
    os.environ["QUEUEPRETRAIN_CACHE"] = str(options.work / "out/cache")
    for count in options.sizes:
        data, out = options.work / str(count), options.work / "out"
        if not (data / "log.csv").exists():
            write_inputs(data, count)
        for interface in options.interfaces:
            header.append(column := f"{interface}, {count:,}")
            shutil.rmtree(out, ignore_errors=True)
            if interface == "HTTP":
                for name, cell in over_http(data, out).items():
                    table[name][column] = cell
                continue
            for name, (words, call) in verbs(data, out).items():
                python = [sys.executable, "-c", f"import queuepretrain as qp; qp.{call}"]
                cost = timed(python if interface == "Python" else [*OURS, *words.split()])
                table[name][column] = f"{cost['seconds']:.1f} s, {cost['peak_mb']:.0f} MB"
    print_table(
        ["verb", *header], ([name, *(cells.get(column, "") for column in header)] for name, cells in table.items())
    )


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/benchmark_verbs")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1_000, 20_000])
    parser.add_argument("--interfaces", nargs="+", choices=["CLI", "Python", "HTTP"], default=["CLI", "Python", "HTTP"])
    measure(parser.parse_args())
