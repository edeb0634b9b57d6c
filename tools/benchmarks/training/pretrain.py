"""Train queuepretrain and open_clip alternately on a track, and print the ratios.

    python -m tools.benchmarks pretrain quality scratch data/products      recall, wall time, pairs/s, peak memory
    python -m tools.benchmarks pretrain throughput scratch data/products   short runs against the peer's fastest flags
    python -m tools.benchmarks pretrain tune scratch data/products --peer "--lr 1e-3" --ours "train.lr=1e-3"

A data folder holds train.csv and val.csv with `image,caption` columns. `tune` scores on a slice of train.csv.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from tools.benchmarks.peers import peer
from tools.benchmarks.shared.arguments import add_scorer, benchmark_parser
from tools.benchmarks.shared.contenders import (
    BEST_RECALL,
    FASTEST,
    recall_of,
    short_run_steps,
    train_ours,
    train_peer,
    tuned,
)
from tools.benchmarks.shared.machine import this_machine
from tools.benchmarks.shared.measure import OURS, print_table, spread, timed
from tools.benchmarks.shared.tracks import BATCH_SIZE, TRACKS, read_pairs, track_tables, write_sample

Results = dict[str, list[dict[str, float]]]


def mean_recall(run: Path, val: Path, is_peer: bool, scorer: Path | None) -> float:
    vectors = run / "val.npz"
    if is_peer:
        timed([*peer.COMMAND, "embed", run, val, vectors])
    else:
        timed([*OURS, "embed", run, val, "--out", vectors, "--precision", "auto"])
    return recall_of(val, vectors, scorer)


def compare(options: argparse.Namespace, contenders: dict, train: Path, val: Path | None) -> Results:
    """A contender is a peer recipe, or a list of our settings."""
    track, results = TRACKS[options.track], defaultdict(list)
    for seed in range(options.seeds):
        for name, how in contenders.items():
            is_peer = isinstance(how, peer.Recipe)
            run = options.work / ("peer" if is_peer else "ours")
            result = (train_peer if is_peer else train_ours)(track, train, run, seed, how)
            if val:
                result["mean_recall"] = mean_recall(run, val, is_peer, options.scorer)
            results[name].append(result)
            print(name, f"seed {seed}", json.dumps(result), file=sys.stderr, flush=True)
    digits = {"mean_recall": 2, "seconds": 1, "pairs_per_second": 0, "peak_mb": 0}
    shown = [key for key in digits if val or key in ("pairs_per_second", "peak_mb")]
    rows = [[name, *(spread((r[key] for r in runs), digits[key]) for key in shown)] for name, runs in results.items()]
    print_table([f"{options.track}, {options.data.name}", *shown], rows)
    return results


def mean(results: Results, name: str, key: str) -> float:
    return statistics.fmean(run[key] for run in results[name])


def print_cost_ratios(results: Results, ours: str, theirs: str) -> None:
    speed, memory = (mean(results, ours, key) / mean(results, theirs, key) for key in ("pairs_per_second", "peak_mb"))
    print(f"{ours} against {theirs}: {speed:.2f}x the pairs/s, {memory:.2f}x the peak memory")


def quality(options: argparse.Namespace) -> None:
    track = TRACKS[options.track]
    contenders: dict = {"open_clip, tuned": tuned(" ".join([BEST_RECALL[options.track], *options.peer]))}
    contenders |= {words: words.split() for words in options.ours or [f"train.steps={track.pairs // BATCH_SIZE}"]}
    if options.defaults:
        contenders["open_clip, defaults"] = peer.Recipe("", tuned=False, device=this_machine().device)
    results = compare(options, contenders, *track_tables(track, options.data, options.work, tuning=False))
    goal, peer_seconds = (mean(results, "open_clip, tuned", key) for key in ("mean_recall", "seconds"))
    for name in (name for name in results if not name.startswith("open_clip")):
        verdict = "reaches" if mean(results, name, "mean_recall") >= goal else "misses"
        print(f"{name} {verdict} the peer's recall, in {peer_seconds / mean(results, name, 'seconds'):.2f}x less time")
        print_cost_ratios(results, name, "open_clip, tuned")


def throughput(options: argparse.Namespace) -> None:
    """Both run one pass over a sample, so both decode every image."""
    track, steps = TRACKS[options.track], short_run_steps(options.track)
    pairs = read_pairs(track_tables(track, options.data, options.work, tuning=False)[0])
    table = write_sample(options.work / "sample.csv", pairs, steps)
    contenders: dict = {
        "ours, AdamW": [f"train.steps={steps}", "train.optimizer=adamw", "train.closed_form_pairs=0"],
        "open_clip, fastest": replace(tuned(FASTEST[options.track]), epochs=1),
    }
    for flags in options.peer:
        contenders[f"open_clip, {flags}"] = replace(tuned(f"{FASTEST[options.track]} {flags}"), epochs=1)
    if options.defaults:
        contenders["open_clip, defaults"] = peer.Recipe("", tuned=False, device=this_machine().device, epochs=1)
    results = compare(options, contenders, table, None)
    for theirs in list(contenders)[1:]:
        print_cost_ratios(results, "ours, AdamW", theirs)


def tune(options: argparse.Namespace) -> None:
    contenders = {flags: tuned(flags) for flags in options.peer} | {words: words.split() for words in options.ours}
    compare(options, contenders, *track_tables(TRACKS[options.track], options.data, options.work, tuning=True))


def main() -> None:
    modes = {"quality": quality, "throughput": throughput, "tune": tune}
    parser = benchmark_parser(__doc__, work="runs/benchmark", seeds=True)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("track", choices=TRACKS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ours", action="append", default=[], help="a run of ours, as 'key=value ...'")
    parser.add_argument(
        "--peer", action="append", default=[], help="flags of a further peer run; quality: added to its own"
    )
    parser.add_argument("--defaults", action="store_true", help="also train the peer at its defaults")
    add_scorer(parser)
    arguments = parser.parse_args()
    modes[arguments.mode](arguments)
