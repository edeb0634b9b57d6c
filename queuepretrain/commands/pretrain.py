"""Pretrain a dual encoder or a CoCa."""

import logging
import os
from typing import Any

from queuepretrain.config.derived import derive_pretraining
from queuepretrain.config.loader import flatten, load_config, own_settings
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.runs.start import start_run
from queuepretrain.training.run import Run

log = logging.getLogger(__name__)


def pretrain_config(
    preset: str | os.PathLike[str] | None = "deit_roberta", resolve: bool = False, **settings: Any
) -> PretrainConfig:
    """A preset or YAML file with `settings` laid over it, as nested dicts or dotted keys.

    With `resolve`, the data is read, if it is there, to fill in the settings that follow from its size.
    """
    config = load_config(PretrainConfig, preset, settings)
    if config.init and config.init.exists():
        from queuepretrain.models.folder import ModelFolder

        described = ModelFolder(config.init).description
        config.embed_dim = getattr(described, "embed_dim", config.embed_dim)
        if "image.size" not in own_settings(preset) | flatten(settings):
            config.image.size = described.image.size[0]
    if resolve and config.data.train and os.path.exists(config.data.train):
        from queuepretrain.data.splits import read_splits

        splits = read_splits(config)
        return derive_pretraining(config, splits.samples, splits.has_clips)
    return config


def pretrain(preset: str | os.PathLike[str] | None = "deit_roberta", **settings: Any) -> Run:
    """Train into `out`, or resume the run that is there."""
    config = pretrain_config(preset, **settings)
    if config.out is None or config.data.train is None:
        raise UserError("data.train and out are required, as in: data.train=pairs.csv out=runs/a")
    from queuepretrain.data.splits import read_splits

    splits = read_splits(config)

    def complete(run: Run) -> PretrainConfig:
        if config.train.memory_gb:
            from queuepretrain.training.batch_finder import largest_batch

            # What fits depends on the card, and a resumed run must keep the batch that it began with.
            begun = run.has_progress and run.started_with()["settings"]["train.batch_size"]
            config.train.batch_size = begun or largest_batch(config, splits)
        return derive_pretraining(config, splits.samples, splits.has_clips)

    def train(run: Run, config: PretrainConfig) -> None:
        log.info("queue of %d", config.queue.size)
        from queuepretrain.runs.pretraining import run_pretraining

        run_pretraining(run, config, splits)

    return start_run("pretrain", config, splits.digest(), complete, train)
