"""Fine-tune an image encoder for classification, detection, segmentation or question answering."""

import logging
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
from queuepretrain.config.loader import Settings, merge, read_settings, validate
from queuepretrain.errors import UserError
from queuepretrain.runs.encoder_settings import follow_init
from queuepretrain.runs.start import start_run
from queuepretrain.training.run import Run

if TYPE_CHECKING:
    from pytorch_lightning import Callback
    from pytorch_lightning.loggers import Logger
    from torch import Tensor

    from queuepretrain.data.annotations.sets import Annotated
    from queuepretrain.runs.comparison import Comparison

log = logging.getLogger(__name__)

MIN_DEFAULT_STEPS = 150  # a few epochs of a small set are too few steps to learn from


def finetune_config(
    preset: str | os.PathLike[str] | None = None, resolve: bool = False, **settings: Any
) -> FinetuneConfig:
    """The task's defaults under a YAML file and `settings`. With `resolve`, the run's length follows from the data."""
    from queuepretrain.data.history import format_1_digest
    from queuepretrain.runs.former_defaults import FINETUNING, former_defaults
    from queuepretrain.tasks.choice import task_named
    from queuepretrain.tasks.splits import read_annotated_splits

    given = merge(read_settings(preset) if preset else {}, settings)
    if len(inits := inits_in(given.get("init"))) > 1:
        raise UserError(f"init names {len(inits)} starts, and a run has one. In Python, qp.compare_inits takes several")
    if inits:
        given["init"] = _resolved(inits[0])
    config = validate(FinetuneConfig, given)
    task = task_named(config.task)
    task.check(config)
    defaults: Settings = {"train.batch_size": task.defaults.batch_size, "head.lr": task.defaults.head_lr}
    if format_1_digest(config.out):  # such a run goes on with the settings that it recorded
        typed = {key: value for key, value in given.items() if value is not None}
        defaults |= {"image.tile": 0} | former_defaults(config.out, FINETUNING, typed)
        config = validate(FinetuneConfig, defaults | typed)
    else:
        config = validate(FinetuneConfig, defaults | given)
        follow_init(config, merge({}, settings))
    source = config.data.train
    if resolve and source and (not isinstance(source, Path) or source.exists()):
        derive_finetuning(config, read_annotated_splits(config).train)
    return config


def inits_in(value: object) -> list[str]:
    """A list, or a text with commas between them, unless a folder has that whole name."""
    if isinstance(value, list | tuple):
        return [os.fspath(init) if isinstance(init, os.PathLike) else str(init) for init in value]
    if isinstance(value, str) and not os.path.exists(os.path.expanduser(value)):
        return [init.strip() for init in value.strip("[]").split(",") if init.strip()]
    return [] if value is None else inits_in([value])


def _resolved(init: str) -> str:
    path = Path(init).expanduser()
    return str(path.resolve()) if path.exists() and init != "random" else init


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

    return start_run("finetune", config, splits.digest(), lambda _: derive_finetuning(config, splits.train), train)


def compare_inits(preset: str | os.PathLike[str] | None = None, *, seeds: int = 1, **settings: Any) -> "Comparison":
    """Fine-tune from each start in the list `init`, into a folder under `out`, and compare each with the first.

    All are scored on the same images, which none was trained on if they are held out. A rerun resumes.
    """
    from queuepretrain.tasks.splits import read_annotated_splits

    given = merge(read_settings(preset) if preset else {}, settings)
    inits = inits_in(given.get("init"))
    if len({*map(_resolved, inits)}) < max(2, len(inits)) or seeds < 1:
        raise UserError("a comparison needs at least one seed, and two different starts or more, as init=runs/a,random")
    out, first = given.get("out"), finetune_config(**_settings_for(inits[0], inits, given))
    if out is None or first.out is None or first.data.train is None:
        raise UserError("data.train and out are required, as in: data.train=flowers out=runs/b")
    if (first.out / "run.json").exists():
        raise UserError(f"{first.out} holds a run of its own: choose another out")
    splits = read_annotated_splits(first)
    if splits.val is None:
        raise UserError("a comparison needs validation images that no start was trained on: set data.val")

    from queuepretrain.runs import comparison

    towers = comparison.pretrained_towers([_resolved(init) for init in inits])
    own = {init: _settings_for(init, inits, given) for init in inits}
    if "random" in own and "image.model" not in given:
        keeps_size = first.image.typed_size is None and not splits.task.takes_tiles
        own["random"] = comparison.untrained_twin(towers[0], keeps_size) | own["random"]
    results: dict[str, list[comparison.Scored]] = {init: [] for init in inits}
    for seed in range(first.train.seed, first.train.seed + seeds):
        for init, name in zip(inits, comparison.folder_names(inits), strict=True):
            log.info("run %d of %d: init=%s", sum(map(len, results.values())) + 1, seeds * len(inits), init)
            own[init] |= {"out": first.out / f"{name}-seed{seed}", "train.seed": seed}
            run = finetune(**own[init])
            results[init].append(comparison.scored(run, splits.val, first.train.accelerator))
    return comparison.compared(results, splits.task.main_score)


def _settings_for(init: str, inits: list[str], given: Settings) -> Settings:
    """Only `random` takes an architecture, and every start holds out the same images."""
    if init != "random" and "random" in inits:
        given = {key: value for key, value in given.items() if not key.startswith(("image.model", "image.options"))}
    models = [*inits_in(given.get("data.unseen_by")), *(_resolved(one) for one in inits if one != "random")]
    return given | {"init": init, "data.unseen_by": models}


def _head_start(config: FinetuneConfig, classes: list[str]) -> "tuple[Tensor, Tensor] | None":
    if not config.head.from_text:
        return None
    from queuepretrain.inference.zero_shot import as_linear_layer

    return as_linear_layer(load(config.init, "cpu"), classes)


def derive_finetuning(config: FinetuneConfig, data: "Annotated[Any]") -> FinetuneConfig:
    """In place."""
    from queuepretrain.data.clips import mostly_clips
    from queuepretrain.tasks.choice import task_named

    image, task = config.image, task_named(config.task)
    if image.tile is None:
        image.tile = task.default_tile(image, data.targets)
    derive_finetuning_length(config, task.samples(image, data))
    if image.frames is None:
        image.frames = DEFAULT_FRAMES if task.takes_clips and mostly_clips(data.images) else 1
    if image.min_crop is None:  # tiles come from random places already, and a crop would enlarge their objects
        image.min_crop = 1 if image.tile else task.defaults.min_crop
    if image.flip is None:
        image.flip = task.defaults.flip and image.frames == 1
    return config


def derive_finetuning_length(config: FinetuneConfig, samples: int) -> None:
    from queuepretrain.tasks.choice import task_named

    loop = config.train
    if loop.steps is None and loop.epochs is None:
        steps = math.ceil(task_named(config.task).defaults.epochs * samples / min(loop.total_batch, samples))
        loop.steps = max(steps, MIN_DEFAULT_STEPS)
    derive_length(loop, samples)
