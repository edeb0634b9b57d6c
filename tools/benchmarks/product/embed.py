"""Time `embed` against an open_clip loop, ONNX Runtime and OpenVINO, as whole processes, with each one's recall.

    python -m tools.benchmarks embed timm/vit_base_patch32_clip_224.openai data/flickr8k/val.csv

The peers run the model's exports, whose making is not timed. The command line's quick answers are timed too.
"""

import argparse
import shutil
import subprocess
import time
from collections import defaultdict
from pathlib import Path

from tools.benchmarks.peers import peer, runtimes
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.contenders import recall_of
from tools.benchmarks.shared.measure import OURS, print_table, spread, timed
from tools.benchmarks.shared.tracks import read_pairs, write_pairs


def export(model: str, work: Path) -> None:
    """What an earlier call has made is kept."""
    for name, words in (("open_clip", ["open_clip"]), ("fp32", ["onnx"]), ("our int8", ["onnx", "--int8"])):
        if not (work / name).exists():
            timed([*OURS, "export", model, "--out", work / name, "--to", *words])
    if not (work / "its int8").exists():
        timed([*runtimes.COMMAND, "quantise", shutil.copytree(work / "fp32", work / "its int8")])


def contenders(model: str, work: Path, table: Path, out: Path) -> dict[str, list]:
    ours = [*OURS, "embed", model, table, "--out", out, "--precision"]
    commands = {"ours, auto": [*ours, "auto"], "ours, int8": [*ours, "int8"]}
    commands["open_clip, hand-tuned"] = [*peer.COMMAND, "embed_export", work / "open_clip", table, out]
    for runtime, graphs in (("onnxruntime", "fp32"), ("onnxruntime", "our int8"), ("onnxruntime", "its int8")):
        commands[f"{runtime}, {graphs}"] = [*runtimes.COMMAND, runtime, work / graphs, table, out]
    for graphs in ("fp32", "its int8"):
        commands[f"openvino, {graphs}"] = [*runtimes.COMMAND, "openvino", work / graphs, table, out]
    return commands


def measure(options: argparse.Namespace) -> None:
    work, pairs = options.work / Path(options.model).name, read_pairs(options.table)
    export(options.model, work)
    for rows in options.rows or [len(pairs)]:
        table, out = write_pairs(work / "pairs.csv", pairs[:rows]), work / "vectors.npz"
        commands = contenders(options.model, work, table, out)
        seconds, recalls = defaultdict(list), {}
        for _ in range(options.repeats):
            for name in options.only or commands:
                seconds[name].append(timed(commands[name])["seconds"])
                recalls[name] = recalls.get(name) or recall_of(table, out, None)
        title = f"{len(dict(pairs[:rows]))} images, {len(pairs[:rows])} captions"
        print_table([title, "Seconds", "Recall"], ([n, spread(s), f"{recalls[n]:.2f}"] for n, s in seconds.items()))

    for words in (["--help"], ["pretrain", "micro", "queue.sise=1"]):
        started = time.perf_counter()
        for _ in range(5):
            subprocess.run([*OURS, *words], capture_output=True)
        print(f"{' '.join(words)}: {(time.perf_counter() - started) / 5:.2f} s")


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/benchmark-embed")
    parser.add_argument("model", help="a run, or a published model")
    parser.add_argument("table", type=Path)
    parser.add_argument("--rows", nargs="+", type=int, help="sizes to time; default: the whole table")
    parser.add_argument("--only", nargs="+", help="contenders, as the table names them")
    parser.add_argument("--repeats", type=int, default=3)
    measure(parser.parse_args())
