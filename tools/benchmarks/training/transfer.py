"""What pretraining is worth as a start: `micro` from random, and pretrained without and with a queue.

    python -m tools.benchmarks transfer data runs/sweep

`data` holds products, flowers, bccd and camvid. `runs/sweep` is a sweep of `micro` on products with sizes 0 and 1024.
Nothing here is timed, so each core trains a run of its own. A rerun resumes.
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path

import queuepretrain as qp
from tools.benchmarks.shared.arguments import CORES, benchmark_parser
from tools.benchmarks.shared.measure import ONE_CORE, OURS, print_table, side_by_side, spread, timed
from tools.benchmarks.shared.tracks import read_records, write_rows

LABELS_A_CLASS = 10
RANDOM_MICRO = ["init=random", "image.model=deit_tiny_distilled_patch16_224", "image.options.depth=4"]
STARTS = {"random": None, "no queue": "batch32-noqueue-seed{}", "queue": "batch32-corrected1024-seed{}"}


def few_label_tables(products: Path, work: Path) -> tuple[Path, Path]:
    """Ten training images of each `articleType` that has ten, and the validation images of those types."""
    rows = {split: defaultdict(list) for split in ("train", "val")}
    for split, by_label in rows.items():
        for row in read_records(products / f"{split}.csv"):
            by_label[row["articleType"]].append(row["image"])
    kept = [label for label, images in rows["train"].items() if label and len(images) >= LABELS_A_CLASS]
    rows["train"] = {label: random.Random(0).sample(rows["train"][label], LABELS_A_CLASS) for label in kept}
    for split, by_label in rows.items():
        write_rows(work / f"{split}.csv", ("image", "label"), ((i, label) for label in kept for i in by_label[label]))
    return work / "train.csv", work / "val.csv"


def measure(options: argparse.Namespace) -> None:
    data, few = options.data, few_label_tables(options.data / "products", options.work)
    sets = {  # task, score, training and validation data, settings
        "products": ("classification", "accuracy", *few, "image.size=64"),
        "flowers": ("classification", "accuracy", data / "flowers", data / "flowers", "image.size=64"),
        "bccd": ("detection", "map_50", data / "bccd", data / "bccd", ""),
        "camvid": ("segmentation", "miou", data / "camvid", data / "camvid", "data.ignore_index=11"),
    }

    def run(job: tuple[str, str, int]) -> float:
        name, start, seed = job
        (task, score, train, val, settings), out = sets[name], options.work / f"{name}-{start}-{seed}"
        init = [f"init={options.sweep / STARTS[start].format(seed)}"] if STARTS[start] else RANDOM_MICRO
        words = [f"task={task}", f"data.train={train}", f"data.val={val}", f"out={out}", f"train.seed={seed}"]
        words.append("train.keep=last")  # val only reports
        timed([*OURS, "finetune", *init, *words, *settings.split(), *options.set], ONE_CORE)
        return qp.Run(out).metrics[score]

    names, seeds = options.only or list(sets), range(options.seeds)
    jobs = [(name, start, seed) for name in names for start in STARTS for seed in seeds]
    scores = side_by_side(run, jobs, options.jobs)
    rows = [[n, sets[n][1], *(spread((scores[n, start, s] for s in seeds), 3) for start in STARTS)] for n in names]
    print_table(["set", "score", *STARTS], rows)


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/transfer", seeds=True)
    parser.add_argument("data", type=Path)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("--only", nargs="+", choices=["products", "flowers", "bccd", "camvid"])
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="further settings for every run")
    parser.add_argument("--jobs", type=int, default=CORES)
    measure(parser.parse_args())
