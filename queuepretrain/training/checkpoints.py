"""Checkpoints: written atomically, read without running pickled code, and taken when a signal arrives."""

import logging
import math
import pickle
import signal
import threading
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO
from safetensors import SafetensorError
from safetensors.torch import load_file

from queuepretrain.config.launch import is_first_rank
from queuepretrain.errors import TrainingInterrupted, UserError
from queuepretrain.files import atomic
from queuepretrain.models.folder import save_weights
from queuepretrain.models.hardware import return_free_memory
from queuepretrain.process import STOP_SIGNALS
from queuepretrain.training.module import Task
from queuepretrain.training.ranks import from_all_ranks

log = logging.getLogger(__name__)

LAST, PREVIOUS, BEST = "last.ckpt", "previous.ckpt", "best"
FROZEN = "frozen.safetensors"
MIN_SECONDS_BETWEEN = 60
MAX_SHARE_OF_TIME = 0.02


class AtomicCheckpointIO(TorchCheckpointIO):
    """Streams to disk, where Lightning's own writer first builds the whole file in memory.

    The weights named in `frozen` never change, so the run's own checkpoints share one file of them.
    """

    def __init__(self, folder: Path, frozen: set[str]) -> None:
        super().__init__()
        self.folder, self.frozen = folder, frozen
        self._has_frozen_file = False  # one that an attempt left with no checkpoint may be of other settings

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        target, previous = Path(path), None
        return_free_memory()
        if target == self.folder / LAST:  # a user's callback may save others, which must be whole in themselves
            checkpoint, previous = self._without_frozen(checkpoint), self.folder / PREVIOUS
        with atomic(target, keep_old_as=previous) as fresh, fresh.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch buries the OSError of a full disk
                raise OSError(f"cannot write {target}: {error.__context__ or error}") from error

    def _without_frozen(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        state = checkpoint["state_dict"]
        if not self.frozen:
            return checkpoint
        if not self._has_frozen_file:
            with atomic(self.folder / FROZEN) as fresh:
                save_weights({name: state[name] for name in self.frozen}, fresh)
            self._has_frozen_file = True
        changing = {name: tensor for name, tensor in state.items() if name not in self.frozen}
        return checkpoint | {"state_dict": changing, "has_frozen_file": True}

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if checkpoint.get("has_frozen_file"):
            try:
                checkpoint["state_dict"] |= load_file(self.folder / FROZEN)
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} needs {FROZEN} beside it ({error}): delete both to start again") from None
            self._has_frozen_file = True
        return checkpoint


def newest_whole_checkpoint(folder: Path) -> Path | None:
    present = [folder / name for name in (LAST, PREVIOUS) if (folder / name).exists()]
    for path in present:
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise zipfile.BadZipFile("wrong checksum")
            torch.load(path, map_location="meta", weights_only=True)
        except zipfile.BadZipFile, RuntimeError, pickle.UnpicklingError, FileNotFoundError:
            log.warning("%s is damaged", path)
        else:
            if path != present[0] and is_first_rank():  # or the next save would rotate it over the good one
                present[0].replace(folder / "damaged")
            return path
    if present:
        raise UserError(f"every checkpoint in {folder} is damaged: delete them to start again")
    return None


class Checkpoints(pl.Callback):
    """Keeps `last.ckpt`, the one before it, and the best-scoring model."""

    def __init__(self, folder: Path, task: Task, save_model: Callable[[Path], None]) -> None:
        self.folder, self.task, self.save_model = folder, task, save_model
        self.every = task.loop.checkpoint_every
        self.best_score, self.best_step = -math.inf, 0
        self._signal: int | None = None
        self._handlers: dict[int, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "best_step": self.best_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score, self.best_step = state_dict["best_score"], state_dict["best_step"]

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        first_wait = MIN_SECONDS_BETWEEN if trainer.world_size == 1 else 0  # a job of many ranks fails sooner
        self._due = time.monotonic() + first_wait
        self._listen()

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._listen()  # in the one after the last step, Lightning would answer SIGTERM with exit code 0

    def _listen(self) -> None:
        if not self._handlers and threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    def _note(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise TrainingInterrupted(128 + number)
        self._signal = number

    def restore_signals(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else handler)
        self._handlers = {}

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.restore_signals()

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        self.restore_signals()

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        # A checkpoint taken just before a validation would resume just after it.
        every = self.task.loop.validate_every
        if not (trainer.enable_validation and every and trainer.global_step % every == 0):
            self._save_if_due(trainer)

    def _save_if_due(self, trainer: pl.Trainer) -> None:
        step, started = trainer.global_step, time.monotonic()
        due = step % self.every == 0 if self.every else started >= self._due
        stop = self._signal
        if trainer.world_size > 1:  # clocks and signals differ by rank, and asking makes each wait for its GPU
            asks = self.task.is_log_step(step) or (self.every and due)
            votes = from_all_ranks((due, stop)) if asks else [(False, None)]
            due, stop = votes[0][0], next((vote[1] for vote in votes if vote[1]), None)
        if stop or ((due or step == self.task.total_steps) and not self.task.skipped_in_a_row):
            trainer.save_checkpoint(self.folder / LAST, weights_only=False)
            now = time.monotonic()
            self._due = now + max(MIN_SECONDS_BETWEEN, (now - started) / MAX_SHARE_OF_TIME)
        _stop_for(stop, step)

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        score = self.task.scores.get(self.task.monitor, math.nan)
        if score >= self.best_score:
            self.best_score, self.best_step = score, trainer.global_step
            if trainer.is_global_zero:
                self.save_model(self.folder / BEST)
        if trainer.state.fn == "fit":
            self._save_if_due(trainer)
        else:  # the last step has its checkpoint
            self.restore_signals()
            _stop_for(next(filter(None, from_all_ranks(self._signal)), None), trainer.global_step)


def _stop_for(number: int | None, step: int) -> None:
    if number:
        log.warning("stopped at step %d; the same command resumes", step)
        raise TrainingInterrupted(128 + number)
