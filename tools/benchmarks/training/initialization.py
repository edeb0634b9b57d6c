"""Is pretraining a better start than ImageNet weights, and do our heads beat the usual scripts in the same time?

    python -m tools.benchmarks initialization data
    python -m tools.benchmarks initialization data --work runs/trial --limit 24 --seeds 1 --set train.steps=2 \
        --pretrain-set train.steps=2

`data` holds products, flickr8k, flowers, bccd and camvid. `tiny`'s image tower starts from its ImageNet weights, from
pretraining on captions (the products' own titles, and for the other sets Flickr8k), and from a teacher on the set's own
training photos. Each peer gets the wall time that ours took from ImageNet weights, and the best of --rates.
Steps, thresholds and rates are chosen on a slice of train, and val only reports.
Runs go one at a time, since they are timed. Each result is saved at once, and the same command goes on after a stop.
"""

import argparse
import json
import shutil
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import queuepretrain as qp
from queuepretrain.files import write_text
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.labelled_sets import TASKS, LabelledSet, Tables, at_most, read_set
from tools.benchmarks.shared.measure import OURS, print_table, spread, timed
from tools.benchmarks.shared.tracks import TRACKS, read_pairs, write_pairs

TOWER = TRACKS["pretrained"]
TEACHER = "timm/vit_base_patch32_clip_224.openai"
IMAGENET, HALF = "ImageNet", "ImageNet, half the steps"
STARTS = {"imagenet": IMAGENET, "half": HALF, "captions": "captions", "taught": "taught"}
PEERS = {"classification": ["resnet18"], "detection": ["fcos", "faster_rcnn"], "segmentation": ["unet", "fpn"]}
SHOWN = {"classification": ["accuracy"], "detection": ["map", "map_50", "f1"], "segmentation": ["miou"]}
DECIDING = ("limit", "set", "pretrain_set", "teacher", "rates")  # results of other values do not mix

Result = dict[str, Any]


class Results:
    def __init__(self, options: argparse.Namespace) -> None:
        self.file, self.runs = options.work / "results.json", dict[str, Result]()
        self.options = {name: getattr(options, name) for name in DECIDING}
        if self.file.exists():
            saved = json.loads(self.file.read_bytes())
            if saved["options"] != self.options and not options.show:
                raise SystemExit(f"{self.file} was measured with {saved['options']}: choose another --work")
            self.runs, self.options = saved["runs"], saved["options"]

    def get(self, key: str, measure: Callable[[], Result]) -> Result:
        if key not in self.runs:
            print(key, file=sys.stderr, flush=True)
            self.runs[key] = measure()
            write_text(self.file, json.dumps({"options": self.options, "runs": self.runs}, indent=1))
        return self.runs[key]


class Track:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work, self.results = options, options.work, Results(options)
        self.labelled = cache(partial(read_set, data=options.data, limit=options.limit))

    def measure(self, name: str, labels: str, seed: int) -> None:
        data, chosen = self.labelled(name), self.options.contenders
        tables, place = data.tables(labels, self.work / "tables" / name / labels), f"{name}/{labels}"

        def ours(start: str, init: Callable[[], object], *settings: str) -> Result:
            key = f"{place}/{start}/{seed}"
            return self.results.get(key, lambda: self._finetuned(data, tables, init(), seed, settings))

        base = ours(IMAGENET, lambda: TOWER.image_model)
        if "half" in chosen:
            ours(HALF, lambda: TOWER.image_model, f"train.steps={max(1, base['steps'] // 2)}")
        for start in ("captions", "taught"):
            if start in chosen:
                ours(start, partial(self._pretrained, start, name))
        for peer in [peer for peer in PEERS[data.task] if peer in chosen or "peers" in chosen]:
            first = self.results.runs[f"{place}/{IMAGENET}/0"]
            trials = [
                self.results.get(
                    f"trial/{place}/{peer}/{rate}", partial(self._peer, peer, data, tables, first, rate, 0)
                )
                for rate in self.options.rates
            ]
            best = max(trials, key=lambda trial: trial["on_slice"])
            again = partial(self._peer, peer, data, tables, base, best["rate"], seed)
            self.results.get(f"{place}/{peer}/{seed}", again if seed else best.copy)

    def _pretrained(self, start: str, name: str) -> Path:
        """One run serves every seed of fine-tuning. Its image tower trains whole, or it would stay ImageNet's."""
        source = name if start == "taught" or name == "products" else "flickr8k"
        out = self.work / f"{start}-{source}"

        def pretrain() -> Result:
            if start == "taught":
                photos = self.labelled(name).photo_folder(self.work / "photos" / name)
                data = [f"teacher.model={self.options.teacher}", f"data.train={photos}"]
            else:
                pairs = at_most(read_pairs(self.options.data / source / "train.csv"), self.options.limit)
                data = [f"data.train={write_pairs(self.work / 'tables' / f'{source}.csv', pairs)}"]
            for folder in (out, self.work / "cache"):  # it is timed whole, with nothing cached
                shutil.rmtree(folder, ignore_errors=True)
            words = [*data, "data.holdout=0", "image.freeze=0", *self.options.pretrain_set, f"out={out}"]
            cost = timed([*OURS, "pretrain", TOWER.preset, *words], {"QUEUEPRETRAIN_CACHE": str(self.work / "cache")})
            shutil.rmtree(qp.Run(out).checkpoints, ignore_errors=True)
            return cost

        self.results.get(f"pretraining/{start}/{source}", pretrain)
        return out

    def _finetuned(self, data: LabelledSet, tables: Tables, init: object, seed: int, more: tuple[str, ...]) -> Result:
        run = qp.Run(self.work / "run")
        shutil.rmtree(run, ignore_errors=True)
        size = [f"image.size={TOWER.image_size}"] if data.task == "classification" else []
        words = [*data.settings, *size, f"init={init}", f"data.train={tables.train}", f"data.val={tables.slice}"]
        cost = timed([*OURS, "finetune", *words, f"train.seed={seed}", *self.options.set, *more, f"out={run.path}"])
        scores = {name: score for name, score in qp.evaluate(run, tables.val).items() if isinstance(score, float)}
        settings, described = run.started_with()["settings"], json.loads((run.model / "model.json").read_bytes())
        shape = {"steps": settings["train.steps"], "batch_size": settings["train.batch_size"]}
        return {"seconds": cost["seconds"], "scores": scores, "size": described["image"]["size"], **shape}

    def _peer(self, peer: str, data: LabelledSet, tables: Tables, ours: Result, rate: float, seed: int) -> Result:
        file = self.work / "peer.json"
        plan = {key: ours[key] for key in ("size", "batch_size", "seconds")}
        plan |= {"peer": peer, "task": data.task, "classes": data.classes, "tables": list(map(str, tables))}
        plan |= {"rate": rate, "seed": seed, "started": time.time(), "result": str(file)}
        timed([sys.executable, "-m", "tools.benchmarks.peers.head_peers", json.dumps(plan)])
        return json.loads(file.read_bytes())


def report(results: Results) -> None:
    if any(results.options[name] for name in ("limit", "set", "pretrain_set")):
        print(f"Not the track's defaults: {results.options}\n")
    for name, task in TASKS.items():
        rows, main = [], SHOWN[task][0]
        for labels in ("few", "all"):
            base = _seeds(results, f"{name}/{labels}/{IMAGENET}/")
            for contender in [*STARTS.values(), *PEERS[task]]:
                if seeds := _seeds(results, f"{name}/{labels}/{contender}/"):
                    scores = [spread((run["scores"][score] for run in seeds.values()), 3) for score in SHOWN[task]]
                    gaps = [run["scores"][main] - base[seed]["scores"][main] for seed, run in seeds.items()]
                    costs = [spread((run[cost] for run in seeds.values()), 0) for cost in ("seconds", "steps")]
                    gap = "" if contender == IMAGENET else spread(gaps, 3)
                    rows.append([labels, contender, len(seeds), *scores, gap, *costs])
        if rows:
            print_table(
                [f"{name}: labels", "start or peer", "seeds", *SHOWN[task], f"less {IMAGENET}'s", "s", "steps"], rows
            )
            print()
    if pretraining := _seeds(results, "pretraining/"):
        print_table(["pretraining", "s"], ([key, f"{run['seconds']:.0f}"] for key, run in pretraining.items()))


def _seeds(results: Results, prefix: str) -> dict[str, Result]:
    return {key.removeprefix(prefix): run for key, run in results.runs.items() if key.startswith(prefix)}


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/initialization", seeds=True)
    parser.add_argument("data", type=lambda name: Path(name).resolve())
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--labels", nargs="+", choices=["few", "all"], default=["few", "all"])
    contenders = [*STARTS, "peers"]
    choices = [*contenders, *(peer for peers in PEERS.values() for peer in peers)]
    parser.add_argument("--contenders", nargs="+", choices=choices, default=contenders, help="imagenet always runs")
    parser.add_argument("--teacher", default=TEACHER)
    parser.add_argument("--rates", nargs="+", type=float, default=[3e-4, 1e-3], help="the peers' learning rates")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="for every fine-tuning run")
    parser.add_argument("--pretrain-set", nargs="+", default=[], metavar="key=value", help="for every pretraining run")
    parser.add_argument("--limit", type=int, metavar="N", help="images in each part, for a trial")
    parser.add_argument("--show", action="store_true", help="print the results so far, and run nothing")
    options = parser.parse_args()
    track = Track(options)
    for seed in range(0 if options.show else options.seeds):
        for labels in options.labels:
            for name in options.only:
                track.measure(name, labels, seed)
    report(track.results)
