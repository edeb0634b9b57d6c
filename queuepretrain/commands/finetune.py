"""Fine-tune an image encoder for classification, detection, segmentation or question answering."""

import logging
import math
import os
from pathlib import Path
from typing import Any

from queuepretrain.commands.load import load
from queuepretrain.config.derived import DEFAULT_FRAMES, derive_length
from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.config.loader import merge, read_settings, validate
from queuepretrain.errors import UserError
from queuepretrain.runs.start import start_run
from queuepretrain.training.run import Run

log = logging.getLogger(__name__)

MIN_DEFAULT_STEPS = 150  # a few epochs of a small set are too few steps to learn from


def finetune_config(
    preset: str | os.PathLike[str] | None = None, resolve: bool = False, **settings: Any
) -> FinetuneConfig:
    """The task's defaults under a YAML file and `settings`. With `resolve`, the run's length follows from the data."""
    given = merge(read_settings(preset) if preset else {}, settings)
    if given.get("init") is not None:
        init = Path(given["init"]).expanduser()
        given["init"] = str(init.resolve()) if init.exists() and str(init) != "random" else os.fspath(given["init"])
    config = validate(FinetuneConfig, given)
    from queuepretrain.tasks.choice import task_named

    task = task_named(config.task)
    task.check(config)
    if "train.batch_size" not in given:
        config.train.batch_size = task.defaults.batch_size
    if resolve and config.data.train and config.data.train.exists():
        from queuepretrain.tasks.splits import read_annotated_splits

        derive_finetuning(config, read_annotated_splits(config).train.images)
    return config


def finetune(preset: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Train into `out`, or resume the run that is there."""
    config = finetune_config(preset, **settings)
    if config.out is None or config.data.train is None:
        raise UserError("data.train and out are required, as in: data.train=flowers/train out=runs/b")
    from queuepretrain.tasks.splits import read_annotated_splits

    splits = read_annotated_splits(config)

    def train(run: Run, config: FinetuneConfig) -> None:
        log.info("%d training images, %d validation images", len(splits.train), len(splits.val or ()))
        from queuepretrain.runs.finetuning import run_finetuning

        run_finetuning(run, config, splits, _head_start(config, splits.train.classes))

    images = splits.train.images
    return start_run("finetune", config, splits.digest(), lambda _: derive_finetuning(config, images), train)


def _head_start(config: FinetuneConfig, classes: list[str]) -> Any:
    if not config.head.from_text:
        return None
    from queuepretrain.inference.zero_shot import as_linear_layer

    return as_linear_layer(load(config.init, "cpu"), classes)


def derive_finetuning(config: FinetuneConfig, images: list[str]) -> FinetuneConfig:
    """In place."""
    from queuepretrain.data.clips import mostly_clips
    from queuepretrain.tasks.choice import task_named

    loop, image, task = config.train, config.image, task_named(config.task)
    if loop.steps is None and loop.epochs is None:
        steps = math.ceil(task.defaults.epochs * len(images) / min(loop.total_batch, len(images)))
        loop.steps = max(steps, MIN_DEFAULT_STEPS)
    derive_length(loop, len(images))
    if image.frames is None:
        image.frames = DEFAULT_FRAMES if task.takes_clips and mostly_clips(images) else 1
    image.min_crop = image.min_crop or task.defaults.min_crop
    if image.flip is None:
        image.flip = task.defaults.flip and image.frames == 1
    return config
