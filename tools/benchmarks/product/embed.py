"""Time `embed` against an open_clip loop, as whole processes, and time the command line's quick answers.

    python -m tools.benchmarks embed data/flickr8k

Both embed with a track's towers, trained for one step: the weights' values do not change the time.
"""

import argparse
import itertools
import subprocess
import time
from pathlib import Path

from tools.benchmarks.shared import peer
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.contenders import train_ours, train_peer
from tools.benchmarks.shared.measure import OURS, print_table, spread, timed
from tools.benchmarks.shared.tracks import TRACKS, read_pairs, write_pairs, write_sample


def measure(options: argparse.Namespace) -> None:
    track, work, pairs = TRACKS[options.track], options.work, read_pairs(options.data / "train.csv")
    sample = write_sample(work / "sample.csv", pairs, 1)
    train_ours(track, sample, work / "ours", 0, ["train.steps=1"])
    train_peer(track, sample, work / "peer", 0, peer.Recipe("--workers 0", tuned=False, epochs=1))

    photos = list(dict(pairs).items())[: options.photos]
    # Both skip repeats, so past the set's own captions each gets a number.
    distinct = list(dict.fromkeys(caption for _, caption in pairs))
    texts = (f"{text} {lap}" if lap else text for lap in itertools.count() for text in distinct)
    captions = [("", text) for text in itertools.islice(texts, options.captions)]
    rows = []
    for side, items in (("image", photos), ("text", captions)):
        table, out = write_pairs(work / "both.csv", items), work / "vectors.npz"
        cells = ('"' + item[side == "text"].replace('"', '""') + '"' for item in items)
        (work / "one.csv").write_text("\n".join([side, *cells]), encoding="utf-8")
        ours = [*OURS, "embed", work / "ours", work / "one.csv", "--out", out]
        theirs = [*peer.COMMAND, "embed", work / "peer", table, out, side]
        commands = {
            "ordinary loop, default": ([*theirs, False], ours),
            "hand-tuned loop, --precision auto": ([*theirs, True], [*ours, "--precision", "auto"]),
        }
        for name, pair in commands.items():
            if name.split()[0] not in options.loops:
                continue
            times = [[timed(command)["seconds"] for command in pair] for _ in range(options.repeats)]
            ratios = (peer_time / our_time for peer_time, our_time in times)
            rows.append([f"{len(items)} {side}s", name, *map(spread, zip(*times, strict=True)), spread(ratios, 2)])
    print_table(["input", "open_clip, ours", "open_clip s", "ours s", "ratio"], rows)

    for words in (["--help"], ["pretrain", "micro", "queue.sise=1"]):
        started = time.perf_counter()
        for _ in range(5):
            subprocess.run([*OURS, *words], capture_output=True)
        print(f"{' '.join(words)}: {(time.perf_counter() - started) / 5:.2f} s")


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/benchmark")
    parser.add_argument("data", type=Path)
    parser.add_argument("--photos", type=int, default=5_000)
    parser.add_argument("--captions", type=int, default=50_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--track", choices=TRACKS, default="pretrained")
    parser.add_argument("--loops", nargs="+", choices=["ordinary", "hand-tuned"], default=["ordinary", "hand-tuned"])
    measure(parser.parse_args())
