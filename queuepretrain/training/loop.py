"""The one training loop: a Lightning Trainer with this project's checkpoints and reports."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ProgressBar

from queuepretrain.errors import TrainingDivergedError, UserError
from queuepretrain.models.hardware import choose_device, is_out_of_memory, training_dtype
from queuepretrain.training.checkpoints import BEST, AtomicCheckpointIO, Checkpoints, newest_whole_checkpoint
from queuepretrain.training.curves import plot_curves
from queuepretrain.training.data_module import CountingDataModule
from queuepretrain.training.module import Task
from queuepretrain.training.observers import Observers, close_named, named_logger
from queuepretrain.training.ranks import (
    close_group_at_exit,
    from_all_ranks,
    is_lost_rank,
    skip_lightnings_vote,
    trainer_options,
)
from queuepretrain.training.reporting import Reporter
from queuepretrain.training.run import Run

log = logging.getLogger(__name__)

LIGHTNING_PRECISION = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}


def train(
    run: Run,
    task: Task,
    data: CountingDataModule,
    save_model: Callable[[Path], None],
    unit: str,
    observers: Observers | None = None,
) -> None:
    """Train from the newest checkpoint, if there is one. `model/` is written last and marks the run as finished."""
    loop = task.loop
    device = choose_device(loop.accelerator)
    dtype = training_dtype(loop.precision, device)
    own_loggers, callbacks = observers or Observers()
    task.replays = uses_graphs(task, device, has_callbacks=bool(callbacks))
    resume_from = newest_whole_checkpoint(run.checkpoints)
    verb = f"resuming from {resume_from.name}:" if resume_from else "training"
    place = f"{loop.ranks} x {device}" if loop.ranks > 1 else device
    log.info("%s %s steps of %d on %s in %s", verb, loop.steps, loop.total_batch, place, str(dtype)[6:])
    reporter, checkpoints = Reporter(run, task, unit, data.skips), Checkpoints(run.checkpoints, task, save_model)
    validates = len(data.val_dataloader()) > 0
    named = named_logger(loop.logger, run)
    task.writes_to_loggers = False  # the reporter does, with the lines of metrics.jsonl
    options = trainer_options(loop, device)
    options["plugins"].append(AtomicCheckpointIO(run.checkpoints, task.frozen_names()))
    with _quiet_lightning():
        trainer = pl.Trainer(
            accelerator=device.type,
            precision=LIGHTNING_PRECISION[dtype],  # type: ignore[arg-type]
            max_steps=loop.steps or -1,
            val_check_interval=loop.validate_every,
            check_val_every_n_epoch=None,
            limit_val_batches=None if validates else 0,
            num_sanity_val_steps=0,
            inference_mode=False,
            callbacks=[reporter, *callbacks, checkpoints],
            logger=[*named, *own_loggers] or False,
            enable_checkpointing=any(isinstance(one, Checkpoint) for one in callbacks),
            enable_progress_bar=any(isinstance(one, ProgressBar) for one in callbacks),
            enable_model_summary=False,
            default_root_dir=run.path,
            **options,
        )
        skip_lightnings_vote(trainer)
        try:
            trainer.fit(task, datamodule=data, ckpt_path=resume_from)
            if scores := task.conclude():
                reporter.report_scores(trainer.global_step, scores)
            if validates and task.scored_at != trainer.global_step:
                trainer.validate(task, trainer.val_dataloaders or data, verbose=False)  # with the workers it has
            for lost in from_all_ranks(data.skips.lost):
                data.skips.lost |= lost
            if trainer.is_global_zero:
                _finish(run, data, checkpoints, trainer.global_step)
            trainer.strategy.barrier()
            close_group_at_exit()
        except TrainingDivergedError as error:
            kept = f"The last good checkpoint is in {run.checkpoints}" if run.has_progress else "Nothing was saved"
            raise TrainingDivergedError(f"{error}. {kept}") from None
        except RuntimeError as error:
            if is_out_of_memory(error):
                advice = "lower train.batch_size, or set train.checkpoint_activations=true"
                raise UserError(f"out of GPU memory: {advice}") from None
            if loop.ranks == 1 or not is_lost_rank(error):
                raise
            raise UserError("another rank stopped or fell silent; the same command resumes the run") from None
        finally:
            data.end_workers()
            reporter.close()
            close_named(named)
            if trainer.is_global_zero:
                plot_curves(run, task.monitor)


def uses_graphs(task: Task, device: torch.device, has_callbacks: bool) -> bool:
    """A replay runs no Python, so a user's own code gets one only on request."""
    loop = task.loop
    is_possible = device.type == "cuda" and loop.ranks == 1 and task.can_replay
    if loop.cuda_graphs is None:
        return is_possible and task.is_known_to_replay and not has_callbacks
    if loop.cuda_graphs and not is_possible:
        others = "adapt, train.chunk_size, train.memory_gb or train.checkpoint_activations"
        raise UserError(f"train.cuda_graphs needs one CUDA GPU, and does not work with {others}")
    return loop.cuda_graphs


def _finish(run: Run, data: CountingDataModule, checkpoints: Checkpoints, steps: int | None) -> None:
    if data.skips.count:
        log.warning("skipped %d of %d images", data.skips.count, data.skips.total)
    if checkpoints.best_step not in (0, steps):
        log.info("step %d scored better than the last: its model is %s", checkpoints.best_step, run.checkpoints / BEST)
    checkpoints.save_model(run.model)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Its hints are about Trainer arguments, which a user of this loop cannot set."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
