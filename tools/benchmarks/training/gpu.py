"""The GPU track: pairs/s of `deit_roberta` and of open_clip, each at its largest batch under a memory cap.

    python -m tools.benchmarks gpu

It needs no network. Without a GPU it runs a few steps of 8 on the CPU, which checks the script and nothing else.
"""

import argparse
import os
from dataclasses import replace

import torch

from queuepretrain.training.pairs.batch_finder import largest_fitting
from tools.benchmarks.shared import peer
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.contenders import train_ours, train_peer
from tools.benchmarks.shared.generated_track import write_generated_track
from tools.benchmarks.shared.measure import print_table, spread
from tools.benchmarks.shared.tracks import read_pairs, write_pairs

# Python imports `sitecustomize` at start-up, which puts both toolkits under the same cap without changing either.
CAP = """import torch
torch.cuda.set_per_process_memory_fraction(min(1.0, {gb} * 2**30 / torch.cuda.get_device_properties(0).total_memory))
"""


def measure(options: argparse.Namespace) -> None:
    work, on_gpu = options.work, torch.cuda.is_available()
    os.environ["HF_HUB_OFFLINE"] = "1"
    steps = options.steps if on_gpu else 2
    track, table, settings = write_generated_track(work, steps * 1024, 1024 if on_gpu else 16)
    pairs, recipe = read_pairs(table), peer.Recipe("--workers 0", batch_size=8, epochs=1)

    def run_peer(recipe: peer.Recipe, steps: int) -> dict[str, float]:
        sample = write_pairs(work / "sample.csv", pairs[: steps * recipe.batch_size])
        return train_peer(track, sample, work / "peer", 0, recipe)

    def peer_fits(size: int) -> bool:
        try:
            run_peer(replace(recipe, batch_size=size), 3)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            return False
        return True

    if on_gpu:
        (work / "sitecustomize.py").write_text(CAP.format(gb=options.memory_gb))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(work), os.environ.get("PYTHONPATH")]))
        precision = "amp_bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "amp"
        flags = f"--precision {precision} --workers 8 --grad-clip-norm 1 --opt-kwargs fused=True"
        recipe = replace(recipe, flags=flags, device="cuda")
        recipe = replace(recipe, batch_size=largest_fitting(peer_fits, 1024))
    settings += [f"train.steps={steps}", f"train.memory_gb={options.memory_gb}" if on_gpu else "train.batch_size=8"]

    rows = []
    for compiled in (False, True) if on_gpu else (False,):
        flags = f"{recipe.flags} --torchcompile --text-pad-multiple 16" if compiled else recipe.flags
        rates = [
            (
                run_peer(replace(recipe, flags=flags), steps)["pairs_per_second"],
                train_ours(track.preset, table, work / "ours", seed, [*settings, f"train.compile={compiled}"])[
                    "pairs_per_second"
                ],
            )
            for seed in range(options.seeds if on_gpu else 1)
        ]
        ratios = (ours / theirs for theirs, ours in rates)
        rows.append(["compiled" if compiled else "eager", *map(spread, zip(*rates, strict=True)), spread(ratios, 2)])
    device = torch.cuda.get_device_name() if on_gpu else "no GPU: a check of the script only"
    print_table([device, "open_clip pairs/s", "ours pairs/s", "ratio"], rows)


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/benchmark-gpu", seeds=True)
    parser.add_argument("--memory-gb", type=float, default=8)
    parser.add_argument("--steps", type=int, default=100)
    measure(parser.parse_args())
