"""Write a very small model of each kind with its answers, and stopped runs, for later releases to open.

python tools/write_kinds_fixture.py tests/stored_kinds_2
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

import queuepretrain as qp
from queuepretrain.generated.scenes import SHAPES, random_scenes, write_captioned
from queuepretrain.generated.text_model import write_blank_text_model

VIT = {"depth": 1, "embed_dim": 8, "num_heads": 2, "patch_size": 8}
LOOP = {"batch_size": 4, "steps": 4, "checkpoint_every": 2, "precision": "fp32", "accelerator": "cpu"}
PRETRAINING = {"embed_dim": 4, "image": {"size": 16, "options": VIT}, "text": {"model": "text"}, "queue": {"size": 8}}
RANDOM_VIT = {"init": "random", "image": {"options": VIT, "size": 16}}
# Paths are relative to the fixture's folder. Every run holds out a slice of its data.
RUNS = {
    "contrastive": {"preset": "micro", **PRETRAINING, "data": {"train": "pairs.csv"}},
    "momentum": {"preset": "micro", **PRETRAINING, "queue.method": "momentum", "data": {"train": "pairs.csv"}},
    "coca": {"preset": "coca_micro", **PRETRAINING, "caption": {"queries": 2}, "data": {"train": "pairs.csv"}},
    "clicks": {"preset": "clicks_micro", **PRETRAINING, "data": {"train": "log.csv"}},
    "classification": {"task": "classification", **RANDOM_VIT, "data": {"train": "labels.csv"}},
    "attention": {"task": "classification", **RANDOM_VIT, "head.pooler": "attention", "data": {"train": "labels.csv"}},
    "detection": {"task": "detection", **RANDOM_VIT, "data": {"train": "boxes.json"}},
    "segmentation": {"task": "segmentation", **RANDOM_VIT, "data": {"train": "boxes.json"}},
    "vqa": {"task": "vqa", "init": "coca/model", "data": {"train": "labels.csv"}},
}
STOPPED = ("contrastive", "momentum", "coca", "clicks", "classification")  # the other heads' checkpoints are large


def write_data() -> None:
    scenes = random_scenes(44, 0, (16, 16), most_things=1)
    write_captioned(Path("pairs.csv"), scenes)
    write_blank_text_model(Path("text"), [scene.caption for scene in scenes], width=8, layers=2)
    names = [f"pairs/{number:05}.png" for number in range(len(scenes))]
    labels, log, notes = ["image,question,label"], ["search_id,query,image,clicked"], []
    for number, (name, scene) in enumerate(zip(names, scenes, strict=True)):
        thing = scene.things[0]
        labels.append(f"{name},on,{scene.background}")
        log += [f"{number},{scene.caption},{image},1" for image in (name, names[number - 1])]
        left, top, right, bottom = thing.box
        note = {"id": number, "image_id": number, "category_id": SHAPES.index(thing.shape)}
        note["bbox"] = [left, top, right - left, bottom - top]
        notes.append(note | {"segmentation": [[left, top, right, top, right, bottom, left, bottom]]})
    Path("labels.csv").write_text("\n".join(labels))
    Path("log.csv").write_text("\n".join(log))
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES)]
    Path("boxes.json").write_text(json.dumps({"images": images, "annotations": notes, "categories": categories}))


def answers_of(folder: Path) -> dict:
    model, image = qp.load(folder), "pairs/00000.png"
    if model.task == "retrieval":
        answers = {"image": model.encode_images(image), "text": model.encode_texts("a red circle")}
        return answers | ({"caption": model.caption(image)} if folder.parent.name == "coca" else {})
    return model.predict(image, min_score=0, question="on" if model.task == "vqa" else None)[0]


def write_run(name: str, settings: dict) -> None:
    verb = qp.finetune if "task" in settings else qp.pretrain
    run = verb(**settings, train=LOOP, out="scratch")
    shutil.copytree(run.model, Path(name, "model"))
    expected = {
        "settings": settings | {"train": LOOP},
        "metrics": run.metrics,
        "answers": answers_of(Path(name, "model")),
    }
    Path(name, "expected.json").write_text(json.dumps(expected, default=lambda array: np.asarray(array).tolist()))
    if name in STOPPED:
        Path(name, "stopped/checkpoints").mkdir(parents=True)
        shutil.copy(run.checkpoints / "previous.ckpt", Path(name, "stopped/checkpoints/last.ckpt"))
        record = (run.path / "run.json").read_text().replace(f"{Path.cwd()}/", "")  # no folder of this machine
        Path(name, "stopped/run.json").write_text(record)
    shutil.rmtree(run.path)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_data()
    for run_name, run_settings in RUNS.items():
        write_run(run_name, run_settings)
