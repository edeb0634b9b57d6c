"""Fine-tune an image encoder for classification, detection, segmentation or question answering."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from queuepretrain.commands.load import load
from queuepretrain.config.data import is_in_memory
from queuepretrain.config.derived import DEFAULT_FRAMES, derive_length
from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.config.launch import current_launch
from queuepretrain.config.loader import merge, read_settings, validate
from queuepretrain.errors import UserError
from queuepretrain.runs.encoder_settings import follow_init
from queuepretrain.runs.start import start_run
from queuepretrain.training.run import Run

if TYPE_CHECKING:
    from pytorch_lightning import Callback
    from pytorch_lightning.loggers import Logger
    from torch import Tensor

    from queuepretrain.data.refs import ImageFile

MIN_DEFAULT_STEPS = 150  # a few epochs of a small set are too few steps to learn from


def finetune_config(
    preset: str | os.PathLike[str] | None = None, resolve: bool = False, **settings: Any
) -> FinetuneConfig:
    """The task's defaults under a YAML file and `settings`. With `resolve`, the run's length follows from the data."""
    from queuepretrain.data.history import format_1_digest
    from queuepretrain.tasks.choice import task_named
    from queuepretrain.tasks.splits import read_annotated_splits

    given = merge(read_settings(preset) if preset else {}, settings)
    if given.get("init") is not None:
        init = Path(given["init"]).expanduser()
        given["init"] = str(init.resolve()) if init.exists() and str(init) != "random" else os.fspath(given["init"])
    config = validate(FinetuneConfig, given)
    task = task_named(config.task)
    task.check(config)
    if "train.batch_size" not in given:
        config.train.batch_size = task.defaults.batch_size
    if not format_1_digest(config.out):  # such a run goes on with the settings that it recorded
        follow_init(config, merge({}, settings))
    source = config.data.train
    if resolve and source and (not isinstance(source, Path) or source.exists()):
        derive_finetuning(config, read_annotated_splits(config).train.images)
    return config


def finetune(
    preset: str | os.PathLike[str] | None = None,
    *,
    logger: "Logger | Sequence[Logger] | None" = None,
    callbacks: "Callback | Sequence[Callback] | None" = None,
    **settings: Any,
) -> Run:
    """Train into `out`, or resume the run that is there. `logger` and `callbacks` are those of Lightning."""
    from queuepretrain.tasks.splits import read_annotated_splits

    if isinstance(logger, str) or isinstance(callbacks, str):
        raise UserError("logger and callbacks take Python objects. For W&B or MLflow, set train.logger")
    config = finetune_config(preset, **settings)
    if config.out is None or config.data.train is None:
        raise UserError("data.train and out are required, as in: data.train=flowers out=runs/b")
    has_objects = logger or callbacks or is_in_memory(config.data.train) or is_in_memory(config.data.val)
    if has_objects and config.train.ranks > 1 and not current_launch():
        raise UserError("Python objects cannot be sent to other ranks: start your script on each with torchrun")
    splits = read_annotated_splits(config)

    def train(run: Run, config: FinetuneConfig) -> None:
        splits.report()
        from queuepretrain.runs.finetuning import run_finetuning
        from queuepretrain.training.observers import Observers

        if splits.of_format_1 and config.init == "random":
            config.train.layer_decay = 1.0  # it recorded a decay that it did not apply
        run_finetuning(run, config, splits, _head_start(config, splits.train.classes), Observers.of(logger, callbacks))

    images = splits.train.images
    return start_run("finetune", config, splits.digest(), lambda _: derive_finetuning(config, images), train)


def _head_start(config: FinetuneConfig, classes: list[str]) -> "tuple[Tensor, Tensor] | None":
    if not config.head.from_text:
        return None
    from queuepretrain.inference.zero_shot import as_linear_layer

    return as_linear_layer(load(config.init, "cpu"), classes)


def derive_finetuning(config: FinetuneConfig, images: "Sequence[ImageFile]") -> FinetuneConfig:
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
    if image.min_crop is None:
        image.min_crop = task.defaults.min_crop
    if image.flip is None:
        image.flip = task.defaults.flip and image.frames == 1
    return config
