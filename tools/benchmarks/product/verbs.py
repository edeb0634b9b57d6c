"""Time and peak memory of each verb through the command line, Python and HTTP, on a small and a large input.

    python -m tools.benchmarks verbs

The data is generated scenes with a different caption each, and the towers are `micro`'s. Training takes 20 steps, so
its figures show what the size of the data costs. The command line and Python are whole processes; HTTP is one warm
server, whose peak memory so far is shown.
"""

import argparse
import os
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path

import queuepretrain as qp
from queuepretrain.generated.scenes import random_scenes, write_captioned
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.measure import OURS, print_table, timed
from tools.benchmarks.shared.serving import peak_mb, running_server
from tools.benchmarks.shared.tracks import read_pairs, write_pairs, write_rows

FILES_A_CALL = 64


def write_inputs(folder: Path, count: int) -> None:
    scenes = random_scenes(count, count)
    pairs = read_pairs(write_captioned(folder / "images.csv", scenes))
    write_pairs(folder / "pairs.csv", [(image, f"{text}, item {n}") for n, (image, text) in enumerate(pairs)])
    write_rows(
        folder / "labels.csv", ("image", "label"), ((p[0], s.background) for p, s in zip(pairs, scenes, strict=True))
    )
    log = (
        (row // 20, f"query {row // 20 % 500}", f"images/{row * 7919 % count:05}.png", int(row % 7 == 0))
        for row in range(20 * count)
    )
    write_rows(folder / "log.csv", ("search_id", "query", "image", "clicked"), log)


def verbs(data: Path, out: Path) -> dict[str, tuple[str, str]]:
    """Each as command-line words and as a Python call. Later ones use the runs of earlier ones."""
    pairs, labels, images, run = data / "pairs.csv", data / "labels.csv", data / "images", out / "run"
    short, steps = "train.steps=20", "train={'steps': 20}"
    return {
        "data check": (f"data check {pairs}", f"check_data('{pairs}')"),
        "data pack": (f"data pack {pairs} --out {out}/packed", f"pack_data('{pairs}', '{out}/packed')"),
        "data clicks": (
            f"data clicks {data}/log.csv --out {out}/c.csv",
            f"count_clicks('{data}/log.csv', '{out}/c.csv')",
        ),
        "pretrain": (
            f"pretrain micro data.train={pairs} {short} out={run}",
            f"pretrain('micro', data={{'train': '{pairs}'}}, {steps}, out='{run}')",
        ),
        "finetune": (
            f"finetune task=classification init={run} data.train={labels} {short} out={out}/tuned",
            f"finetune(task='classification', init='{run}', data={{'train': '{labels}'}}, {steps}, out='{out}/tuned')",
        ),
        "embed": (f"embed {run} {pairs} --out {out}/v.npz", f"embed('{run}', '{pairs}', '{out}/v.npz')"),
        "evaluate": (f"evaluate {run} {pairs}", f"evaluate('{run}', '{pairs}')"),
        "search, first": (f"search {run} {images} --text red", f"search('{run}', '{images}', 'red')"),
        "search, again": (f"search {run} {images} --text blue", f"search('{run}', '{images}', 'blue')"),
        "predict": (f"predict {out}/tuned {images}", f"predict('{out}/tuned', '{images}')"),
        "export": (f"export {run} --to timm --out {out}/timm", f"export('{run}', 'timm', '{out}/timm')"),
    }


def over_http(data: Path, out: Path) -> dict[str, str]:
    pairs, cells = read_pairs(data / "pairs.csv"), {}
    with running_server(out / "server") as (api, pid):

        def train(table: str, folder: str, **settings) -> str:
            return qp.submit(str(api.base_url), data / table, out / folder, **settings, train={"steps": 20})["job"]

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
            "pretrain": lambda: train("pairs.csv", "run", preset="micro"),
            "finetune": lambda: train("labels.csv", "tuned", task="classification", init=results["pretrain"]),
            "embed": lambda: post_all(f"/api/jobs/{results['pretrain']}/embed", True),
            "search, first": search,
            "search, again": search,
            "predict": lambda: post_all(f"/api/jobs/{results['finetune']}/predict", False),
            "export": lambda: api.get(f"/api/jobs/{results['pretrain']}/model?to=timm").raise_for_status(),
        }
        results = {}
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
    parser.add_argument("--sizes", nargs="+", type=int, default=[1_000, 60_000])
    parser.add_argument("--interfaces", nargs="+", choices=["CLI", "Python", "HTTP"], default=["CLI", "Python", "HTTP"])
    measure(parser.parse_args())
