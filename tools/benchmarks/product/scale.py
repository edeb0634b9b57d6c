"""Memory as the data grows: a stream of 100,000 samples against one of 1,000,000, and recall over 50,000 x 250,000.

    python -m tools.benchmarks scale

The streams repeat one packed shard of generated scenes, under many names.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.measure import OURS, print_table, timed

WORK = Path("runs/benchmark_scale").resolve()
SHARD = 2000


def write_stream(samples: int) -> Path:
    from queuepretrain.generated.scenes import random_scenes, write_captioned

    one, folder = WORK / "one", WORK / str(samples)
    if not one.exists():  # 5% of these go to the held-out shard
        # In its own process: a child's peak memory starts at its parent's.
        table = write_captioned(WORK / "scenes.csv", random_scenes(2105, 0))
        timed([*OURS, "data", "pack", table, "--out", one, "--shard-size", SHARD])
    entry = json.loads((one / "manifest.json").read_text())["shards"][0]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    entries = [entry | {"name": f"{number:06}.tar"} for number in range(samples // entry["samples"])]
    for copy in entries:
        os.link(one / entry["name"], folder / copy["name"])
    (folder / "manifest.json").write_text(json.dumps({"shards": entries}))
    return folder


def read_an_epoch(folder: str) -> None:
    import queuepretrain as qp
    from queuepretrain.data.splits import read_splits

    stream = read_splits(qp.pretrain_config(data={"train": folder, "holdout": 0})).stream
    for place in range(len(stream)):
        stream.sample(stream.shuffled(place, 0, 0), [])[0].read()


def recall() -> None:
    import torch

    from queuepretrain.metrics.retrieval import retrieval_scores
    from queuepretrain.models.hardware import peak_memory_mb

    images, texts = (torch.randn(count, 256).div_(16) for count in (50_000, 250_000))
    pairs, cpu = torch.stack([torch.arange(250_000) // 5, torch.arange(250_000)], 1), torch.device("cpu")
    before, started = peak_memory_mb(cpu), time.perf_counter()
    retrieval_scores(images, texts, pairs)
    print(f"50,000 x 250,000: {time.perf_counter() - started:.0f} s, {peak_memory_mb(cpu) - before:.0f} MB more")


def main() -> None:
    benchmark_parser(__doc__).parse_args()
    rows = []
    for samples in (100_000, 1_000_000):
        folder, out = write_stream(samples), WORK / "run"
        shutil.rmtree(out, ignore_errors=True)
        settings = ["train.steps=100", "data.holdout=0"]  # every image has copies, which would be held out with it
        training = timed([*OURS, "pretrain", "micro", f"data.train={folder}", *settings, f"out={out}"])
        epoch = timed([sys.executable, "-m", __name__, folder])
        rows.append([samples, *(f"{cost[key]:.0f}" for cost in (training, epoch) for key in ("seconds", "peak_mb"))])
    print_table(["samples", "100 steps: s", "peak MB", "reading an epoch: s", "peak MB"], rows)
    recall()


if __name__ == "__main__":  # the timed child
    read_an_epoch(sys.argv[1])
