"""Pretrain a dual encoder."""

import logging
import os
from typing import Any

from queuepretrain.config.derived import derive_pretraining
from queuepretrain.config.loader import load_config
from queuepretrain.config.schema import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.training.run_folder import Run

log = logging.getLogger(__name__)


def pretrain_config(
    preset: str | os.PathLike[str] = "deit_roberta", resolve: bool = False, **settings: Any
) -> PretrainConfig:
    """A preset or YAML file with `settings` laid over it, as nested dicts or dotted keys.

    With `resolve`, the data is read, if it is there, to fill in the settings that follow from its size.
    """
    config = load_config(PretrainConfig, preset, settings)
    if resolve and config.data.train and config.data.train.exists():
        from queuepretrain.data.sources import read_splits

        return derive_pretraining(config, len(read_splits(config.data).train))
    return config


def pretrain(preset: str | os.PathLike[str] = "deit_roberta", **settings: Any) -> Run:
    """Train into `out`, or resume the run that is there."""
    config = pretrain_config(preset, **settings)
    if config.out is None or config.data.train is None:
        raise UserError("data.train and out are required, as in: data.train=pairs.csv out=runs/a")
    from queuepretrain.data.sources import read_splits

    splits = train, val, _ = read_splits(config.data)
    run = Run(config.out)
    with run.locked():
        if config.train.memory_gb:
            from queuepretrain.training.batch_finder import largest_batch

            # What fits depends on the card, and a resumed run must keep the batch that it began with.
            begun = run.has_progress and run.started_with()["settings"]["train.batch_size"]
            config.train.batch_size = begun or largest_batch(config, splits)
        config = derive_pretraining(config, len(train))
        if not run.claim(config, train.digest() + (val.digest() if val else "")):
            return run
        log.info("%d training pairs, %d validation pairs, queue of %d", len(train), len(val or ()), config.queue.size)
        from queuepretrain.training.pretrain_run import run_pretraining

        run_pretraining(run, config, splits)
    return run
