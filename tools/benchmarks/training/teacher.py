"""What a teacher and its queue add to recall, and what they cost a step.

    python -m tools.benchmarks teacher quality pretrained data/flickr8k --batch-sizes 32 8
    python -m tools.benchmarks teacher quality scratch data/products --teacher runs/a --set train.steps=550
    python -m tools.benchmarks teacher speed pretrained data/flickr8k

The track gives the student's towers, and every batch size sees the same pairs. Each score is saved in --work, so the
same command goes on after a stop. The teacher's features stay in the usual cache.
"""

import json
import shutil
import statistics
from argparse import Namespace
from pathlib import Path

import queuepretrain as qp
from tools.benchmarks.peers import distilling_peer
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.measure import OURS, print_table, spread, steady, timed
from tools.benchmarks.shared.tracks import BATCH_SIZE, TRACKS, read_pairs, track_tables

TEACHER = "timm/vit_base_patch32_clip_224.openai"
NONE, LIVE = "no teacher", "open_clip's loss, live teacher"
CONTENDERS = {  # the program, and its settings
    NONE: (OURS, []),
    "no teacher, no queue": (OURS, ["queue.size=0"]),
    "open_clip's loss": ([*distilling_peer.COMMAND, "cached"], ["queue.size=0"]),
    "teacher, batch alone": (OURS, ["teacher.queue_size=0"]),
    "teacher": (OURS, []),
    LIVE: ([*distilling_peer.COMMAND, "live"], ["queue.size=0"]),
}
TIMED_STEPS = {"scratch": 60, "pretrained": 20}
LIVE_STEPS = 20  # each takes seconds, on either track


def train(options: Namespace, contender: str, words: list[str]) -> qp.Run:
    program, own = CONTENDERS[contender]
    track, out = TRACKS[options.track], options.work / "run"
    teacher = [] if contender.startswith(NONE) else [f"teacher.model={options.teacher}"]
    given = [word for word in options.set if teacher or not word.startswith("teacher.")]
    shutil.rmtree(out, ignore_errors=True)
    timed([*program, "pretrain", *track.words, f"out={out}", *teacher, *given, *own, *words])
    return qp.Run(out)


def quality(options: Namespace, table: Path, val: Path) -> None:
    path = options.work / "recalls.json"
    recalls = json.loads(path.read_bytes()) if path.exists() else {}
    steps = [int(word.partition("=")[2]) for word in options.set if word.startswith("train.steps=")]
    pairs = steps[0] * BATCH_SIZE if steps else min(TRACKS[options.track].pairs, 10 * len(read_pairs(table)))

    def recall(contender: str, batch_size: int, seed: int) -> float:
        key = json.dumps([table.name, str(options.teacher), options.set, contender, batch_size, seed])
        if key not in recalls:
            length = pairs // batch_size
            loop = {"batch_size": batch_size, "steps": length, "validate_every": length, "seed": seed}
            words = [f"data.train={table}", f"data.val={val}", *(f"train.{name}={n}" for name, n in loop.items())]
            recalls[key] = train(options, contender, words).metrics["mean_recall"]
            path.write_text(json.dumps(recalls, indent=2))
        return recalls[key]

    def row(contender: str) -> list[str]:
        seeds = range(options.seeds)
        return [contender, *(spread(recall(contender, size, seed) for seed in seeds) for size in options.batch_sizes)]

    chosen = options.only or [contender for contender in CONTENDERS if contender != LIVE]
    print_table(["Mean recall", *(f"batch {size}" for size in options.batch_sizes)], list(map(row, chosen)))


def speed(options: Namespace, table: Path) -> None:
    """Short runs, in turn, on the whole table: the teacher's queues are then full from the first step."""
    words = [f"data.train={table}", "data.holdout=0", "train.log_every=5", "train.closed_form_pairs=0"]
    rates: dict[str, list[float]] = {contender: [] for contender in options.only or (NONE, "teacher", LIVE)}
    for _ in range(options.seeds):
        for contender, found in rates.items():
            steps = LIVE_STEPS if contender == LIVE else TIMED_STEPS[options.track]
            lines = train(options, contender, [*words, f"train.steps={steps}"]).history()
            found.append(steady([line["train/pairs_per_second"] for line in lines]))
    fastest = max(map(statistics.fmean, rates.values()))
    rows = [[name, spread(found), f"{fastest / statistics.fmean(found):.2f}x"] for name, found in rates.items()]
    print_table(["", "Pairs/s", "A step's time"], rows)


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/benchmark/teacher", seeds=True)
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("track", choices=TRACKS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--teacher", default=TEACHER, help=f"default: {TEACHER}")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[BATCH_SIZE])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for every run")
    parser.add_argument("--tuning", action="store_true", help="score on a slice of train.csv, and read no val.csv")
    options = parser.parse_args()
    table, val = track_tables(TRACKS[options.track], options.data, options.work, options.tuning)
    if options.measure == "quality":
        quality(options, table, val)
    else:
        speed(options, table)
    shutil.rmtree(options.work / "run", ignore_errors=True)
