"""The runs that are checked: one for each objective, task and way to take a step, on generated data."""

from functools import cached_property
from pathlib import Path
from typing import Any

import queuepretrain as qp
from queuepretrain.generated.scenes import random_scenes, write_captioned
from queuepretrain.generated.text_model import write_blank_text_model
from tests.support.annotated_scenes import write_classes, write_coco, write_masks
from tests.support.click_logs import write_csv, write_log

Settings = dict[str, Any]  # with `task` for `finetune`, and else with `preset`

SHORT = {
    "train.steps": 4,
    "train.batch_size": 16,
    "train.log_every": 1,
    "train.optimizer": "adamw",
    "train.cuda_graphs": False,
    "data.workers": 0,
}
ON_CPU = {"train.accelerator": "cpu", "train.precision": "fp32"}
NO_CROPS = {"image.min_crop": 1, "image.flip": False}  # each device draws other numbers
CROPS = {"image.min_crop": 0.5, "image.flip": True}
# A hundredth of the usual. At full rates a dense head turns rounding noise into another run, even on one CPU.
GENTLE = {"head.lr": 5e-5, "train.lr": 2e-6}
RESNET = {"image.model": "test_resnet", "image.options": {}}


class Cases:
    def __init__(self, folder: Path) -> None:
        self.folder, self._runs = folder, 0
        self.scenes = random_scenes(200, 0, (32, 32), most_things=1)
        self.data = {
            "data.train": write_captioned(folder / "train.csv", self.scenes),
            "data.val": write_captioned(folder / "val.csv", random_scenes(24, 1, (32, 32), most_things=1)),
        }
        self.photos = sorted((folder / "val").iterdir())[:8]
        text = write_blank_text_model(folder / "text", (scene.caption for scene in self.scenes), width=64)
        towers = {
            "image.size": 32,
            "image.options": {"depth": 2, "embed_dim": 64, "num_heads": 2},
            "text.model": str(text),
        }
        self.micro = {"preset": "micro", "embed_dim": 32, **towers, **self.data, **SHORT}

    def fresh_folder(self) -> Path:
        self._runs += 1
        return self.folder / f"run{self._runs}"

    def train(self, settings: Settings, callbacks: Any = None) -> qp.Run:
        verb = qp.finetune if "task" in settings else qp.pretrain
        return verb(**{"out": self.fresh_folder()} | settings, callbacks=callbacks)

    @cached_property
    def encoder(self) -> str:
        return str(self.train(self.micro | ON_CPU | {"train.steps": 30, "train.lr": 2e-3, "train.log_every": 30}).path)

    @cached_property
    def captioner(self) -> str:
        return str(self.train(self.micro | ON_CPU | {"preset": "coca_micro"}).path)

    def pretraining(self) -> dict[str, Settings]:
        micro, log = self.micro, write_log(self.folder, self.folder / "log.csv", words=True)
        taught = micro | {"teacher.model": self.encoder, "teacher.queue_size": 64}
        return {
            "contrastive": micro,
            "muon": micro | {"train.optimizer": "muon"},
            "sigmoid, with batch norm": micro | RESNET | {"loss.kind": "sigmoid"},
            "momentum, in chunks": micro | {"queue.method": "momentum", "train.chunk_size": 8},
            "frozen, checkpointed": micro | {"image.freeze": "all", "train.checkpoint_activations": True},
            "coca": micro | {"preset": "coca_micro"},
            "clicks": micro | {"preset": "clicks_micro", "data.train": log, "queue.size": 32},
            "adapt": {"preset": "adapt", "init": self.encoder, "adapt.blocks": 1, **self.data, **SHORT},
            "teacher": taught,
            # A teacher's crops follow from the images, so they are the same on every device.
            "teacher, uncaptioned": taught | {"data.train": self.folder / "train", **CROPS},
        }

    def finetuning(self) -> dict[str, Settings]:
        def sets(task: str, write: Any) -> Settings:
            train, val = (write(self.folder / task / part, 16, seed) for seed, part in enumerate(("train", "val")))
            return {"task": task, "init": self.encoder, "data.train": train, "data.val": val, **SHORT, **NO_CROPS}

        wide = {"image.height": 64, "image.width": 96, "train.batch_size": 4} | GENTLE
        return {
            "classification": sets("classification", write_classes),
            "multilabel": sets("multilabel", _write_tags),
            "detection": sets("detection", write_coco) | wide,
            "segmentation": sets("segmentation", write_masks) | wide,
            "vqa": sets("vqa", _write_questions) | {"init": self.captioner},
        }


def _write_tags(folder: Path, count: int, seed: int) -> Path:
    scenes = random_scenes(count, seed, (32, 32), most_things=1)
    write_captioned(folder / "images.csv", scenes)
    rows = [(f"images/{place:05}.png", f"{one.background};{one.things[0].shape}") for place, one in enumerate(scenes)]
    return write_csv(folder / "tags.csv", [("image", "labels"), *rows])


def _write_questions(folder: Path, count: int, seed: int) -> Path:
    scenes = random_scenes(count, seed, (32, 32), most_things=1)
    write_captioned(folder / "images.csv", scenes)
    rows = [(f"images/{place:05}.png", "on", scene.background) for place, scene in enumerate(scenes)]
    return write_csv(folder / "questions.csv", [("image", "question", "answer"), *rows])
