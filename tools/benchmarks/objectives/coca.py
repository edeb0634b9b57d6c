"""CoCa's speed against open_clip's at equal architecture: training, memory and generation.

python -m tools.benchmarks coca scratch data/products
python -m tools.benchmarks coca pretrained data/flickr8k
"""

import argparse
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from tools.benchmarks.peers import peer
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.contenders import FASTEST, short_run_steps, train_ours, train_peer, tuned
from tools.benchmarks.shared.measure import print_table, spread
from tools.benchmarks.shared.tracks import TRACKS, read_pairs, write_sample

DECODERS = {"scratch": {"layers": 1, "queries": 16}, "pretrained": {"layers": 3, "queries": 16}}
IMAGES, TOKENS = 64, 16
FUSED = "--fused-caption-loss --caption-loss-compute-dtype model --caption-loss-chunk-size 128"


def training(options: argparse.Namespace) -> None:
    track, steps = replace(TRACKS[options.track], decoder=DECODERS[options.track]), short_run_steps(options.track)
    everything = options.data / "train.csv"
    sample = write_sample(options.work / "sample.csv", read_pairs(everything), steps)
    common = f"objective=coca caption.queries=16 train.steps={steps} train.optimizer=adamw train.closed_form_pairs=0"
    contenders = {
        "ours, captioning alone": "caption.contrastive_weight=0",
        "ours, every token": "caption.vocabulary=all",
        "ours": "",
        "open_clip": replace(tuned(FASTEST[options.track]), epochs=1),
        "open_clip, fused loss": replace(tuned(f"{FASTEST[options.track]} {FUSED}"), epochs=1),
    }
    results = defaultdict(list)
    for seed in range(options.seeds):
        for name, how in contenders.items():
            if isinstance(how, str):  # on the whole table, which gives the real vocabulary
                words = f"{common} {how}".split()
                results[name].append(train_ours(track, everything, options.work / name, seed, words))
            else:
                results[name].append(train_peer(track, sample, options.work / "peer", seed, how))
    keys = ("pairs_per_second", "peak_mb")
    print_table(
        ["training", *keys], ([n, *(spread((r[k] for r in runs), 0) for k in keys)] for n, runs in results.items())
    )


def generation(options: argparse.Namespace) -> None:
    """From files to tokens. The end token is barred, so that every caption has the same length."""
    import open_clip
    import torch
    from PIL import Image

    import queuepretrain as qp

    paths = list(dict(read_pairs(options.data / "val.csv")))[:IMAGES]
    peer.one_mlp_a_layer()
    model, _, transform = open_clip.create_model_and_transforms(
        f"local-dir:{options.work}/peer/model", pretrained_text=False
    )
    ours = {name: qp.load(options.work / name, "cpu", "auto") for name in ("ours, every token", "ours")}
    for captioner in ours.values():
        captioner.network.head.bias.data[captioner.network.head.tokens == captioner.tokenizer.frame()[1]] = -torch.inf

    def theirs(beams: int) -> None:
        kind = {"generation_type": "beam_search", "num_beams": beams, "num_beam_groups": 1} if beams > 1 else {}
        pixels = torch.stack([transform(Image.open(path)) for path in paths])
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, ours["ours"].dtype == torch.bfloat16):
            lengths = {"seq_len": TOKENS + 1, "min_seq_len": TOKENS}
            tokens = model.eval().generate(pixels, **{"generation_type": "top_k", "top_k": 1} | kind | lengths)
        assert tokens.shape[1] == TOKENS + 1, tokens.shape

    calls = {"open_clip": theirs}
    calls |= {
        name: lambda beams, one=one: one.caption(paths, beams=beams, max_tokens=TOKENS) for name, one in ours.items()
    }
    rates = defaultdict(list)
    for _ in range(options.seeds + 1):
        for name, call in calls.items():
            for beams in (1, 3):
                started = time.perf_counter()
                call(beams)
                rates[name, beams].append(IMAGES * TOKENS / (time.perf_counter() - started))
    rows = ([name, *(f"{statistics.fmean(rates[name, beams][1:]):.0f}" for beams in (1, 3))] for name in calls)
    print_table(["tokens/s", "greedy", "3 beams"], rows)


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/benchmark", seeds=True)
    parser.add_argument("track", choices=TRACKS)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    training(arguments)
    generation(arguments)
