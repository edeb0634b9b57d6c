"""Learning from simulated clicks, counting a large log, and searching a million vectors.

python -m tools.benchmarks clicks learning data/products    what the click terms add; each core trains a run
python -m tools.benchmarks clicks counting data/products    time and memory of `data clicks`
python -m tools.benchmarks clicks search data/flickr8k --run runs/tiny
"""

import argparse
import json
import os
import random
import subprocess
import time
from pathlib import Path

import numpy as np

import queuepretrain as qp
from tools.benchmarks.objectives.simulate_clicks import write_log
from tools.benchmarks.shared.arguments import CORES, benchmark_parser
from tools.benchmarks.shared.measure import ONE_CORE, OURS, print_table, side_by_side, spread, timed
from tools.benchmarks.shared.tracks import TUNING_IMAGES, read_records, write_rows

VARIANTS = {
    "random start": "clicks.weight=0 clicks.contrast=0 train.steps=1 train.lr=1e-12 text.lr=1e-12 text.word_lr=1e-12",
    "query-image InfoNCE": "clicks.weight=0 clicks.contrast=0",
    "with co-clicks": "clicks.similar_click=0",
    "with both rates": "",
    "both rates, distance alone": "clicks.contrast=0",
}
SCORES = ("knn_accuracy", "triplet_accuracy")


def learning(options: argparse.Namespace) -> None:
    train, val = (read_records(options.data / f"{split}.csv") for split in ("train", "val"))
    if options.tuning:
        random.Random(0).shuffle(train)
        train, val = train[TUNING_IMAGES:], train[:TUNING_IMAGES]
    work = options.work / ("tuning" if options.tuning else "report")
    labelled = write_rows(work / "val.csv", ("image", "label"), ((row["image"], row["articleType"]) for row in val))
    timed([*OURS, "data", "clicks", write_log(train, work / "log.csv", 20_000), "--out", work / "pairs.csv"])
    variants = {words: words for words in options.variants} or VARIANTS

    def run(job: tuple[str, int]) -> list[float]:
        (name, seed), out = job, work / f"{job[0].replace(' ', '-').replace('=', '')}-{job[1]}"
        fixed = [f"data.train={work}/pairs.csv", "data.holdout=0", "train.steps=600", f"train.seed={seed}"]
        timed([*OURS, "pretrain", "clicks_micro", *fixed, *variants[name].split(), f"out={out}"], ONE_CORE)
        scores = json.loads(
            subprocess.check_output([*OURS, "evaluate", out, labelled, "--json"], env=os.environ | ONE_CORE)
        )
        last = qp.Run(out).history()[-1]
        return [*(100 * scores[key] for key in SCORES), last["train/spread"]]

    jobs = [(name, seed) for name in variants for seed in range(options.seeds)]
    results = side_by_side(run, jobs, CORES)
    columns = {name: zip(*(results[name, seed] for seed in range(options.seeds)), strict=True) for name in variants}
    print_table(["simulated clicks", *SCORES, "spread"], ([n, *(spread(c, 2) for c in columns[n])] for n in variants))


def counting(options: argparse.Namespace) -> None:
    records, rows = read_records(options.data / "train.csv"), []
    for millions in (1, 10):
        log = options.work / f"log{millions}.csv"
        if not log.exists():
            write_log(records, log, millions * 50_000)
        cost = timed([*OURS, "data", "clicks", log, "--out", options.work / "pairs.csv"])
        rows.append(
            [f"{millions} million", log.stat().st_size >> 20, f"{cost['seconds']:.1f}", f"{cost['peak_mb']:.0f}"]
        )
    print_table(["simulated rows", "MB", "seconds", "peak MB"], rows)


def search(options: argparse.Namespace) -> None:
    """The million are noisy mixtures of real images' vectors. The queries are real captions and images."""
    os.environ["QUEUEPRETRAIN_CACHE"] = str(options.work)
    model, chance = qp.load(options.run), np.random.default_rng(0)
    real = model.encode_images(list({row["image"]: 0 for row in read_records(options.data / "train.csv")})).numpy()
    vectors = np.empty((1_000_000, model.dim), np.float32)
    for block in np.split(vectors, 100):
        first, second = (real[chance.integers(len(real), size=len(block))] for _ in range(2))
        block[:] = first + 0.5 * second + 0.5 * real.std(0) * chance.standard_normal(block.shape)
        block /= np.linalg.norm(block, axis=1, keepdims=True)
    np.savez(options.work / "million.npz", image=vectors)
    started = time.perf_counter()
    index = qp.open_index(options.run, options.work / "million.npz")
    print(f"indexed in {time.perf_counter() - started:.1f} s")
    rows, asked = [], read_records(options.data / "val.csv")[::5][:100]
    for side, column, encode in (("text", "caption", model.encode_texts), ("image", "image", model.encode_images)):
        queries, times, found = [row[column] for row in asked], [], []
        for query in queries[:1] + queries:
            started = time.perf_counter()
            found.append({match["row"] for match in index.search(**{side: query})})
            times.append(1000 * (time.perf_counter() - started))
        exact = np.argpartition(-(encode(queries).numpy() @ vectors.T), 10)[:, :10]
        recall = np.mean([len(ours & set(best)) / 10 for ours, best in zip(found[1:], exact, strict=True)])
        rows.append([side, *(f"{ms:.1f}" for ms in np.percentile(times[1:], [50, 95])), f"{recall:.3f}"])
    print_table(["query, encoding included", "median ms", "95th percentile", "recall@10"], rows)


def main() -> None:
    modes = {mode.__name__: mode for mode in (learning, counting, search)}
    parser = benchmark_parser(__doc__, work="runs/benchmark_clicks", seeds=True)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("data", type=Path)
    parser.add_argument("--run", type=Path, help="search: the model")
    parser.add_argument("--tuning", action="store_true", help="learning: score on a slice of train.csv")
    parser.add_argument("--variants", nargs="+", default=[], help="learning: other runs, each as 'key=value ...'")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    modes[arguments.mode](arguments)
