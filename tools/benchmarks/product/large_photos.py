"""Large photos: the peak memory of `predict` on one, and what tiles gain where objects are small.

    python -m tools.benchmarks large_photos memory
    python -m tools.benchmarks large_photos scores

The photos are generated shapes. `memory` has untrained heads of 11 classes on one block of `tiny`'s tower at 512 px.
`scores` trains a far smaller tower from random weights, for the same steps with tiles and without.
"""

import json
import random
from dataclasses import replace
from pathlib import Path

import queuepretrain as qp
from queuepretrain.generated.scenes import COLOURS, SHAPES, Scene, Thing
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.labelled_sets import write_records
from tools.benchmarks.shared.measure import OURS, print_table, timed

SIDE, INPUT, CLASSES = 8192, 512, 11
CASES = (("segmentation", None), ("segmentation", 512), ("detection", 1024))  # each with its tile
SMALL_TOWER = {"depth": 2, "embed_dim": 64, "num_heads": 2}


def scattered(seed: int, side: int, count: int, sizes: tuple[int, int]) -> Scene:
    """Each shape has a colour of its own."""
    chance, things = random.Random(seed), []
    for shape, colour in chance.choices(list(zip(SHAPES, COLOURS, strict=False)), k=count):
        size = chance.randint(*sizes)
        left, top = (chance.randint(0, side - size) for _ in range(2))
        things.append(Thing(shape, colour, "", (left, top, left + size, top + size)))
    return Scene((side, side), "grey", tuple(things))


def write_inputs(work: Path) -> None:
    from queuepretrain.models.description import FinetunedDescription
    from queuepretrain.models.folder import save_model
    from queuepretrain.models.towers.image import ImageTower
    from queuepretrain.models.towers.timm_backbone import create_backbone
    from queuepretrain.tasks.choice import task_named

    for task, tile in CASES:
        tower = ImageTower(*create_backbone("vit_tiny_patch16_224", False, (INPUT, INPUT), {"depth": 1}))
        numbers = list(range(CLASSES))
        described = FinetunedDescription(task=task, image=tower.description, classes=list(map(str, numbers)), tile=tile)
        described = described.changed(mask_values=numbers if task == "segmentation" else None)
        save_model(work / f"{task}-{tile}", task_named(task).build(tower, described), described, {})
    scene = scattered(0, SIDE, 2000, (16, 200))
    scene.image().save(work / "large.jpg")
    replace(scene, size=(INPUT, INPUT)).image().save(work / "small.jpg")


def memory(work: Path) -> None:
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(1) as apart:  # a child's peak starts at its parent's
        apart.submit(write_inputs, work).result()
    rows = []
    for photo, (task, tile) in [("small", CASES[0]), *(("large", case) for case in CASES)]:
        cost = timed([*OURS, "predict", work / f"{task}-{tile}", work / f"{photo}.jpg", "--json"])
        rows.append([task, SIDE if photo == "large" else INPUT, tile or "none", f"{cost['peak_mb']:.0f}"])
    print_table(["task", "photo, px a side", "tile", "peak MB"], rows)


def write_set(folder: Path, seeds: range) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    records = []
    for seed in seeds:
        scene = scattered(seed, 768, 30, (14, 24))
        scene.image().save(folder / f"{seed}.png", compress_level=1)
        scene.mask().save(folder / f"{seed}.mask.png", compress_level=1)
        boxes = [[*thing.box[:2], thing.box[2] - thing.box[0], thing.box[3] - thing.box[1]] for thing in scene.things]
        objects = {"bbox": boxes, "category": [thing.shape for thing in scene.things]}
        records.append({"image": f"{seed}.png", "mask": f"{seed}.mask.png", "objects": objects})
    return write_records(folder / "set.jsonl", records)


def scores(work: Path, steps: int) -> None:
    train, val, rows = write_set(work / "train", range(24)), write_set(work / "val", range(100, 106)), []
    for task, score in (("detection", "map_50"), ("segmentation", "miou")):
        for tile in (0, None):
            image = {"options": SMALL_TOWER, "size": 128, "tile": tile}
            settings = {"data": {"train": train, "holdout": 0}, "train": {"steps": steps, "lr": 2e-3}}
            run = qp.finetune(task=task, init="random", image=image, **settings, out=work / f"{task}-{tile}-{steps}")
            chosen = json.loads((run.model / "model.json").read_bytes())["tile"]
            rows.append([task, chosen or "none", score, f"{qp.evaluate(run, val)[score]:.2f}"])
    print_table(["task", "tile", "score", "value"], rows)


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/large_photos")
    parser.add_argument("what", choices=["memory", "scores"])
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if options.what == "memory":
        memory(options.work)
    else:
        scores(options.work, options.steps)
