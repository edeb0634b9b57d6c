"""Pretrain a dual encoder or a CoCa."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from queuepretrain.config.launch import current_launch
from queuepretrain.config.loader import Settings, flatten, load_config, merge, own_settings
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.runs.start import start_run
from queuepretrain.training.run import Run

if TYPE_CHECKING:
    from pytorch_lightning import Callback
    from pytorch_lightning.loggers import Logger

    from queuepretrain.objectives.pair_loss import AnyPairLoss
    from queuepretrain.training.pairs.augment import Augment


def pretrain_config(
    preset: str | os.PathLike[str] | None = "deit_roberta", resolve: bool = False, **settings: Any
) -> PretrainConfig:
    """A preset or YAML file with `settings` laid over it, as nested dicts or dotted keys.

    With `resolve`, the data is read, if it is there, to fill in the settings that follow from its size.
    """
    config = load_config(PretrainConfig, preset, settings)
    if not config.init and (former := former_settings(config.out, preset, settings)):
        config = load_config(PretrainConfig, preset, flatten(settings) | former)
    has_data = config.data.train is not None and not _is_missing(config.data.train)
    if config.init and (has_data or os.path.exists(config.init)):  # a download waits until there is data to train on
        from queuepretrain.data.history import format_1_digest
        from queuepretrain.runs.init_settings import with_init

        keys = _typed(preset, settings)
        if format_1_digest(config.out):  # that run began with init's towers, whatever was typed
            keys &= {"image.size"}
        config = with_init(config, keys)
    if resolve and has_data:
        from queuepretrain.data.splits import read_splits

        return read_splits(config).derive(config)
    return config


def former_settings(out: Path | None, preset: str | os.PathLike[str] | None, settings: Settings) -> Settings:
    """What a preset gave the run in `out`, and gives no longer."""
    if out is None or not (out / "run.json").is_file():
        return {}
    from queuepretrain.runs.former_defaults import PRETRAINING, former_defaults

    return former_defaults(out, PRETRAINING, _typed(preset, settings))


def _typed(preset: str | os.PathLike[str] | None, settings: Settings) -> set[str]:
    return {key for key, value in merge(own_settings(preset), settings).items() if value is not None}


def pretrain(
    preset: str | os.PathLike[str] | None = "deit_roberta",
    *,
    loss: "AnyPairLoss | Mapping[str, Any] | None" = None,
    augment: "Augment | None" = None,
    logger: "Logger | Sequence[Logger] | None" = None,
    callbacks: "Callback | Sequence[Callback] | None" = None,
    **settings: Any,
) -> Run:
    """Train into `out`, or resume the run that is there.

    `loss` is the `loss` section as a dict, or a loss of your own: `(image, text, ids)` to a tensor, or to a tensor
    and a dict of figures. `augment` changes one image's uint8 pixels [3, H, W]. `logger` and `callbacks` are those
    of Lightning.
    """
    own_loss = loss if callable(loss) else None
    if loss is not None and own_loss is None:
        settings["loss"] = loss
    if not (augment is None or callable(augment)) or isinstance(logger, str) or isinstance(callbacks, str):
        raise UserError("augment, logger and callbacks take Python objects. For W&B or MLflow, set train.logger")
    names = {"own.loss": _name_of(own_loss), "own.augment": _name_of(augment)}
    settings |= {key: name for key, name in names.items() if name}
    config = pretrain_config(preset, **settings)
    if flatten(config.own.model_dump(), "own.") != names:
        raise UserError("this run has a loss or an augmentation of its own: pass it to qp.pretrain, from Python")
    if config.out is None or config.data.train is None:
        raise UserError("data.train and out are required, as in: data.train=pairs.csv out=runs/a")
    has_objects = any(part is not None for part in (own_loss, augment, logger, callbacks))
    if has_objects and config.train.ranks > 1 and not current_launch():
        raise UserError("Python objects cannot be sent to other ranks: start your script on each with torchrun")
    from queuepretrain.data.splits import read_splits

    splits = read_splits(config)

    def complete(run: Run) -> PretrainConfig:
        if config.train.memory_gb:
            from queuepretrain.training.pairs.batch_finder import largest_batch

            # What fits depends on the card, and a resumed run must keep the batch that it began with.
            begun = run.has_progress and run.started_with()["settings"]["train.batch_size"]
            config.train.batch_size = begun or largest_batch(config, splits)
        return splits.derive(config)

    def train(run: Run, config: PretrainConfig) -> None:
        from queuepretrain.runs.pretraining import run_pretraining
        from queuepretrain.training.observers import Observers

        run_pretraining(run, config, splits, own_loss, augment, Observers.of(logger, callbacks))

    return start_run("pretrain", config, splits.digest(), complete, train)


def _is_missing(source: object) -> bool:
    return isinstance(source, Path) and not source.exists() and not re.search(r"[*?{\[]", str(source))


def _name_of(part: Callable[..., Any] | None) -> str | None:
    return None if part is None else getattr(part, "__name__", type(part).__name__)
