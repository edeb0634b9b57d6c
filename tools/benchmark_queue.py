"""What the queue is worth: recall at equal pairs against queue-free losses and true large batches.

    python tools/benchmark_queue.py scratch data/products
    python tools/benchmark_queue.py pretrained data/flickr8k --only "default queue" "no queue"

Nothing here is timed, so each core trains a run of its own. Finished runs are kept, and a rerun resumes.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import OURS, print_table, spread, timed
from tracks import BATCH_SIZE, TRACKS, track_tables

import queuepretrain as qp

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


def main(options: argparse.Namespace) -> None:
    track, one_core = TRACKS[options.track], {"OMP_NUM_THREADS": "1"}
    train, val = track_tables(track, options.data, options.work, tuning=False)

    def run(job: tuple[str, int]) -> tuple[float, float]:
        (name, seed), (batch, settings) = job, CONTENDERS[job[0]]
        out = options.work / f"{options.data.name}-{track.preset}" / f"{name.replace(' ', '-')}-{seed}"
        if not (out / "val.npz").exists():
            fixed = f"data.holdout=0 train.seed={seed} train.batch_size={batch} train.steps={track.pairs // batch}"
            paths = [f"data.train={train}", f"out={out}"]
            timed([*OURS, "pretrain", track.preset, *paths, *fixed.split(), *settings.split()], one_core)
            timed([*OURS, "embed", out, val, "--out", out / "val.npz", "--precision", "auto"], one_core)
        scores = json.loads(subprocess.check_output([sys.executable, options.scorer, val, out / "val.npz"]))
        return scores["mean_recall"], qp.Run(out).history()[-1]["train/peak_memory_mb"]

    jobs = [(name, seed) for name in options.only for seed in range(options.seeds)]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = dict(zip(jobs, pool.map(run, jobs), strict=True))
    rows = []
    for name in options.only:
        recalls, peaks = zip(*(results[name, seed] for seed in range(options.seeds)), strict=True)
        rows.append([name, spread(recalls, 2), spread(peaks, 0)])
    print_table([f"{options.track}, {options.data.name}", "mean recall", "peak MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("track", choices=TRACKS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--scorer", type=Path, default=Path(__file__).with_name("score.py"), help="TABLE NPZ -> JSON")
    parser.add_argument("--work", type=lambda name: Path(name).resolve(), default="runs/benchmark")
    main(parser.parse_args())
