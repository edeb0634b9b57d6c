"""What a CoCa has learned, each time against a baseline that cannot see the image.

python -m tools.benchmarks coca_checks captions runs/coca data/flickr8k/val.csv --sheet captions.png
python -m tools.benchmarks coca_checks colours runs/coca_micro data/products
python -m tools.benchmarks coca_checks questions runs/coca_micro data/products
python -m tools.benchmarks coca_checks clips
"""

import argparse
import random
import re
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import queuepretrain as qp
from queuepretrain.generated.scenes import DIRECTIONS, moving_frames, random_scenes, write_clip
from queuepretrain.inference.search.contact_sheet import draw_results
from queuepretrain.metrics.captions import caption_scores
from queuepretrain.process import tune_process
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.measure import print_table
from tools.benchmarks.shared.tracks import read_pairs, read_records, write_rows

QUESTIONS = {
    "baseColour": "What colour is it?",
    "articleType": "What kind of product is this?",
    "gender": "Who is it for?",
}


def captions(options: argparse.Namespace) -> None:
    references = defaultdict(list)
    for image, caption in read_pairs(options.data):
        references[image].append(caption)
    written = qp.load(options.run).caption(list(references))
    versions = {"as written": written, "shuffled": random.Random(0).sample(written, len(written))}
    scores = {name: caption_scores(texts, list(references.values())) for name, texts in versions.items()}
    print_table(
        ["captions", *scores["shuffled"]], ([n, *(f"{s:.3f}" for s in row.values())] for n, row in scores.items())
    )
    if options.sheet:
        draw_results(options.sheet, "", list(zip(references, written, strict=True))[:18], lines=3)


def colours(options: argparse.Namespace) -> None:
    train, val = (read_records(options.data / f"{split}.csv") for split in ("train", "val"))
    val = [row for row in val if row["baseColour"]]
    commonest = Counter(row["baseColour"] for row in train).most_common(1)[0][0]
    written = qp.load(options.run).caption([row["image"] for row in val])

    def share_named(texts: list[str]) -> str:
        named = (bool(re.search(rf"\b{row['baseColour']}\b", t, re.I)) for row, t in zip(val, texts, strict=True))
        return f"{100 * fmean(named):.1f}"

    rows = [["the captions", share_named(written)], [f"always {commonest}", share_named([commonest] * len(val))]]
    print_table(["names the colour", "%"], rows)


def questions(options: argparse.Namespace) -> None:
    """Half of the questions about a colour are yes-or-no, so that the answer turns on the question's words too."""
    chance, tables, rows = random.Random(0), {}, {}
    for split in ("train", "val"):
        records, rows[split] = read_records(options.data / f"{split}.csv"), []
        for record in records:
            rows[split] += [(record["image"], text, record[key]) for key, text in QUESTIONS.items() if record[key]]
            asked = (record if chance.random() < 0.5 else chance.choice(records))["baseColour"]
            if asked and record["baseColour"]:
                rows[split].append(
                    (record["image"], f"Is it {asked}?", "yes" if asked == record["baseColour"] else "no")
                )
        tables[split] = write_rows(
            options.work / f"questions-{split}.csv", ("image", "question", "answer"), rows[split]
        )
    answers = defaultdict(Counter)
    for _, question, answer in rows["train"]:
        answers[question][answer] += 1
    blind = fmean(answer == max(answers[q], key=answers[q].get, default="") for _, q, answer in rows["val"])
    loop = {"epochs": 1, "keep": "last"}  # val only reports
    run = qp.finetune(task="vqa", init=options.run, data=tables, train=loop, out=options.work / "vqa")
    scores = {"task=vqa": run.metrics["accuracy"], "each question's commonest answer": blind}
    print_table(["answers", "accuracy"], ([name, f"{score:.3f}"] for name, score in scores.items()))


def clips(options: argparse.Namespace) -> None:
    """A shape slides in one of four directions. One frame shows its colour and shape, and never the direction."""
    tables, truths = {}, []
    for seed, (split, count) in enumerate({"train": 2000, "val": 200}.items()):
        rows, chance = [], random.Random(seed)
        for number, scene in enumerate(random_scenes(count, seed, most_things=1)):
            thing, way, path = scene.things[0], chance.choice(list(DIRECTIONS)), options.work / f"{split}/{number}.mp4"
            if not path.exists():
                write_clip(path, moving_frames(scene, way))
            rows.append((path, f"a {thing.colour} {thing.shape} moving {way}", way))
        tables[split], truths = (
            write_rows(options.work / f"clips-{split}.csv", ("video", "caption", "label"), rows),
            rows,
        )
    results = []
    for frames in (1, 4):
        settings = {"data": tables, "image.frames": frames, "train.steps": 600, "train.batch_size": 16}
        run = qp.pretrain("coca_micro", **settings, out=options.work / f"clips{frames}")
        written = qp.load(run).caption([path for path, _, _ in truths])
        named = fmean(text.endswith(way) for text, (_, _, way) in zip(written, truths, strict=True))
        settings |= {"train.steps": 300, "train.keep": "last"}
        tuned = qp.finetune(task="classification", init=run, **settings, out=options.work / f"clips{frames}-classes")
        results.append(
            [frames, f"{run.metrics['mean_recall']:.1f}", f"{named:.2f}", f"{tuned.metrics['accuracy']:.2f}"]
        )
    print_table(["frames", "mean recall", "direction in the caption", "direction classified"], results)


def main() -> None:
    checks = {check.__name__: check for check in (captions, colours, questions, clips)}
    parser = benchmark_parser(__doc__, work="runs/check_coca")
    parser.add_argument("check", choices=checks)
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--sheet", type=Path)
    arguments = parser.parse_args()
    tune_process()
    checks[arguments.check](arguments)
