"""The GPU track: our pairs/s and open_clip's, each at its largest batch under the same memory cap.

    python -m tools.benchmarks gpu
    python -m tools.benchmarks gpu --batch-size 32 --steps 600   # both at one batch

It needs no network. Both batches come from one search with one budget, and both runs have as many loader workers.
With --cpu it takes a few steps of toy towers, which checks the script and nothing else.
"""

import argparse
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace

import torch

from queuepretrain.models.hardware import best_device
from queuepretrain.training.pairs.batch_finder import MAX_BATCH
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.contenders import ADAMW, GRAPHS, peer_model, train_ours, train_peer, tuned
from tools.benchmarks.shared.generated_track import SHAPES, write_generated_track
from tools.benchmarks.shared.measure import print_table, spread
from tools.benchmarks.shared.tracks import read_pairs, write_pairs

# Python imports `sitecustomize` at start-up, which puts both toolkits under the same cap without changing either.
CAP = "import torch; torch.cuda.set_per_process_memory_fraction({share})"
CONTEXT_GB = 1  # what CUDA takes for a process, outside torch's count


def cap_memory(options: argparse.Namespace) -> float:
    """For every process started from here on. Gives the cap in GB, which a small card lowers."""
    free, total = torch.cuda.mem_get_info()
    gigabytes = round(min(options.memory_gb, free / 2**30 - CONTEXT_GB), 1)
    (options.work / "sitecustomize.py").write_text(CAP.format(share=gigabytes * 2**30 / total))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(options.work), os.environ.get("PYTHONPATH")]))
    return gigabytes


def rows_of(shape: str, options: argparse.Namespace, device: str, gigabytes: float) -> Iterator[list[object]]:
    work, on_gpu, steps = options.work / shape, device == "cuda", options.steps
    track, table, settings = write_generated_track(work, 4 * MAX_BATCH, 1024 if on_gpu else 16, shape)
    recipe = replace(tuned(ADAMW), epochs=1)
    search = ["-m", "tools.benchmarks.peers.peer_memory", peer_model(track, work, recipe), table, device, gigabytes]
    size = options.batch_size or int(subprocess.check_output([sys.executable, *map(str, search)]).split()[-1])
    if not size:
        raise SystemExit(f"no batch of open_clip's {shape} fits {gigabytes} GB")
    sample = write_pairs(work / "sample.csv", list(itertools.islice(itertools.cycle(read_pairs(table)), steps * size)))
    settings += [f"train.steps={steps}", f"train.accelerator={device}"]
    searches = on_gpu and not options.batch_size
    settings += [f"train.memory_gb={gigabytes}" if searches else f"train.batch_size={size}"]

    for compiled in (False,) if options.eager_only else (False, True):
        flags = f"{recipe.flags} {GRAPHS}" if compiled else recipe.flags
        theirs, ours = [], []
        for seed in range(options.seeds):
            theirs.append(train_peer(track, sample, work / "peer", seed, replace(recipe, flags=flags, batch_size=size)))
            ours.append(train_ours(track, table, work / "ours", seed, [*settings, f"train.compile={compiled}"]))
        rates = [[run["pairs_per_second"] for run in side] for side in (theirs, ours)]
        ratio = spread((our / their for their, our in zip(*rates, strict=True)), 2)
        name = f"{shape}, {'compiled' if compiled else 'eager'}"
        seconds = [spread((run["seconds"] for run in side), 0) for side in (theirs, ours)]
        yield [name, size, spread(rates[0]), seconds[0], ours[-1]["batch_size"], spread(rates[1]), seconds[1], ratio]


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/benchmark-gpu", seeds=True)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["deit_roberta", "vit_b_32"])
    parser.add_argument("--memory-gb", type=float, default=8)
    parser.add_argument("--batch-size", type=int, help="for both, in place of the largest")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--eager-only", action="store_true")
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    options.work.mkdir(parents=True, exist_ok=True)
    found, problem = best_device()
    if options.cpu:
        vars(options).update(shapes=["toy"], steps=10, seeds=1, eager_only=True)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        device, gigabytes, title = "cpu", 0.0, "No GPU: a check of the script only"
    elif found.type == "cuda":
        device, gigabytes = "cuda", cap_memory(options)
        title = f"{torch.cuda.get_device_name()}, {gigabytes:g} GB"
    else:
        parser.exit(2, f"error: {problem or 'torch sees no CUDA GPU'}. --cpu checks the script alone\n")
    rows = (row for shape in options.shapes for row in rows_of(shape, options, device, gigabytes))
    print()
    columns = ["open_clip's batch", "pairs/s", "seconds", "Our batch", "pairs/s", "seconds", "Ratio of pairs/s"]
    print_table([title, *columns], rows)
