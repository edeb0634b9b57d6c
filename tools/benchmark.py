"""Train queuepretrain and open_clip alternately on a track, and print the ratios.

    python tools/benchmark.py quality scratch data/products      recall against wall time, pairs/s, peak memory
    python tools/benchmark.py throughput scratch data/products   short runs against the peer's fastest flags
    python tools/benchmark.py tune scratch data/products --peer "--lr 1e-3" --ours "train.lr=1e-3"

A data folder holds train.csv and val.csv with `image,caption` columns. `tune` scores on a slice of train.csv.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import peer
from measure import OURS, print_table, spread, timed, train_ours, train_peer
from tracks import BATCH_SIZE, TRACKS, read_pairs, track_tables, write_pairs

ADAMW = "--opt-kwargs fused=True"
MUON = "--opt timm/muon --opt-kwargs adjust_lr_fn=match_rms_adamw --opt-fallback-list *embeddings*"
BEST_RECALL = {"scratch": f"--lr 2e-3 {MUON}", "pretrained": f"--lr 1e-4 {ADAMW}"}
FASTEST = {"scratch": f"--lr 2.5e-4 {ADAMW}", "pretrained": f"--lr 1e-4 {ADAMW}"}
SHORT_RUN_STEPS = {"scratch": 50, "pretrained": 15}

Results = dict[str, list[dict[str, float]]]


def tuned(flags: str) -> peer.Recipe:
    probe = "import torch; print(torch.cpu._is_avx512_bf16_supported())"
    native = "True" in subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout
    return peer.Recipe(f"--precision {'amp_bf16' if native else 'fp32'} --workers 0 --grad-clip-norm 1 {flags}")


def mean_recall(run: Path, val: Path, is_peer: bool, scorer: Path) -> float:
    vectors = run / "val.npz"
    if is_peer:
        timed([sys.executable, peer.__file__, "embed", run, val, vectors, "image,text", True])
    else:
        timed([*OURS, "embed", run, val, "--out", vectors, "--precision", "auto"])
    return json.loads(subprocess.check_output([sys.executable, scorer, val, vectors]))["mean_recall"]


def compare(options: argparse.Namespace, contenders: dict, train: Path, val: Path | None) -> Results:
    """A contender is a peer recipe, or a list of our settings."""
    track, results = TRACKS[options.track], defaultdict(list)
    for seed in range(options.seeds):
        for name, how in contenders.items():
            is_peer = isinstance(how, peer.Recipe)
            run = options.work / ("peer" if is_peer else "ours")
            if is_peer:
                result = train_peer(track, train, run, seed, how)
            else:
                result = train_ours(track.preset, train, run, seed, how)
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
        contenders["open_clip, defaults"] = peer.Recipe("", tuned=False)
    results = compare(options, contenders, *track_tables(track, options.data, options.work, tuning=False))
    goal, peer_seconds = (mean(results, "open_clip, tuned", key) for key in ("mean_recall", "seconds"))
    for name in (name for name in results if not name.startswith("open_clip")):
        verdict = "reaches" if mean(results, name, "mean_recall") >= goal else "misses"
        print(f"{name} {verdict} the peer's recall, in {peer_seconds / mean(results, name, 'seconds'):.2f}x less time")
        print_cost_ratios(results, name, "open_clip, tuned")


def throughput(options: argparse.Namespace) -> None:
    """Both run one pass over a sample, so both decode every image."""
    track, steps = TRACKS[options.track], SHORT_RUN_STEPS[options.track]
    pairs = read_pairs(track_tables(track, options.data, options.work, tuning=False)[0])
    table = write_pairs(options.work / "sample.csv", pairs[:: len(pairs) // (steps * BATCH_SIZE)][: steps * BATCH_SIZE])
    contenders: dict = {
        "ours, AdamW": [f"train.steps={steps}", "train.optimizer=adamw", "train.closed_form_pairs=0"],
        "open_clip, fastest": replace(tuned(FASTEST[options.track]), epochs=1),
    }
    for flags in options.peer:
        contenders[f"open_clip, {flags}"] = replace(tuned(f"{FASTEST[options.track]} {flags}"), epochs=1)
    if options.defaults:
        contenders["open_clip, defaults"] = peer.Recipe("", tuned=False, epochs=1)
    results = compare(options, contenders, table, None)
    for theirs in list(contenders)[1:]:
        print_cost_ratios(results, "ours, AdamW", theirs)


def tune(options: argparse.Namespace) -> None:
    contenders = {flags: tuned(flags) for flags in options.peer} | {words: words.split() for words in options.ours}
    compare(options, contenders, *track_tables(TRACKS[options.track], options.data, options.work, tuning=True))


if __name__ == "__main__":
    modes = {"quality": quality, "throughput": throughput, "tune": tune}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("track", choices=TRACKS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ours", action="append", default=[], help="a run of ours, as 'key=value ...'")
    parser.add_argument(
        "--peer", action="append", default=[], help="flags of a further peer run; quality: added to its own"
    )
    parser.add_argument("--defaults", action="store_true", help="also train the peer at its defaults")
    parser.add_argument("--scorer", type=Path, default=Path(__file__).with_name("score.py"), help="TABLE NPZ -> JSON")
    parser.add_argument("--work", type=lambda name: Path(name).resolve(), default="runs/benchmark")
    arguments = parser.parse_args()
    modes[arguments.mode](arguments)
