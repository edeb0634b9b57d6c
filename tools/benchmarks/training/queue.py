"""What the queue is worth: recall at equal pairs against queue-free losses and true large batches.

    python -m tools.benchmarks queue scratch data/products
    python -m tools.benchmarks queue pretrained data/flickr8k --only "default queue" "no queue"

Nothing here is timed, so each core trains a run of its own. Finished runs are kept, and a rerun resumes.
"""

import argparse
from pathlib import Path

import queuepretrain as qp
from tools.benchmarks.shared.arguments import CORES, add_scorer, benchmark_parser
from tools.benchmarks.shared.contenders import recall_of
from tools.benchmarks.shared.measure import ONE_CORE, OURS, print_table, side_by_side, spread, timed
from tools.benchmarks.shared.tracks import BATCH_SIZE, TRACKS, track_tables

# Each queue-free rival's settings are its best on the tuning slices.
CONTENDERS = {
    "default queue": (BATCH_SIZE, ""),
    "no queue": (BATCH_SIZE, "queue.size=0"),
    "no queue, decoupled": (BATCH_SIZE, "queue.size=0 loss.decoupled=true loss.temperature=0.07"),
    "true batch 256": (256, "queue.size=0 train.lr=1e-3 text.lr=4.5e-4 text.word_lr=4e-2"),
    "true batch 1024": (1024, "queue.size=0 train.lr=2e-3 text.lr=9e-4 text.word_lr=6e-2"),
    "queue 256": (BATCH_SIZE, "queue.size=256"),
    "queue 1024": (BATCH_SIZE, "queue.size=1024"),
    "queue 4096": (BATCH_SIZE, "queue.size=4096"),
}


def measure(options: argparse.Namespace) -> None:
    track = TRACKS[options.track]
    train, val = track_tables(track, options.data, options.work, tuning=False)

    def run(job: tuple[str, int]) -> tuple[float, float]:
        (name, seed), (batch, settings) = job, CONTENDERS[job[0]]
        out = options.work / f"{options.data.name}-{track.preset}" / f"{name.replace(' ', '-')}-{seed}"
        if not (out / "val.npz").exists():
            fixed = f"data.holdout=0 train.seed={seed} train.batch_size={batch} train.steps={track.pairs // batch}"
            paths = [f"data.train={train}", f"out={out}"]
            timed([*OURS, "pretrain", *track.words, *paths, *fixed.split(), *settings.split()], ONE_CORE)
            timed([*OURS, "embed", out, val, "--out", out / "val.npz", "--precision", "auto"], ONE_CORE)
        return recall_of(val, out / "val.npz", options.scorer), qp.Run(out).history()[-1]["train/peak_memory_mb"]

    jobs = [(name, seed) for name in options.only for seed in range(options.seeds)]
    results = side_by_side(run, jobs, options.jobs)
    rows = []
    for name in options.only:
        recalls, peaks = zip(*(results[name, seed] for seed in range(options.seeds)), strict=True)
        rows.append([name, spread(recalls, 2), spread(peaks, 0)])
    print_table([f"{options.track}, {options.data.name}", "mean recall", "peak MB"], rows)


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/benchmark", seeds=True)
    parser.add_argument("track", choices=TRACKS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--jobs", type=int, default=CORES)
    add_scorer(parser)
    measure(parser.parse_args())
