"""Progress on the terminal, and metrics in `metrics.jsonl`, TensorBoard and any other loggers."""

import json
import math
import time
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger
from torch.utils.tensorboard import SummaryWriter

from queuepretrain.config.launch import is_first_rank
from queuepretrain.data.skips import Skips
from queuepretrain.files import write_text
from queuepretrain.models.hardware import peak_memory_mb
from queuepretrain.progress import SECONDS_BETWEEN_PLAIN_LINES, step_bar
from queuepretrain.training.module import Task
from queuepretrain.training.run import Run


class Reporter(pl.Callback):
    def __init__(self, run: Run, task: Task, unit: str, skips: Skips) -> None:
        self.run, self.task, self.unit, self.skips = run, task, unit, skips
        self.loggers: list[Logger] = []
        self.progress = step_bar(quiet=not is_first_rank())
        self.board: SummaryWriter | None = None
        self.status = self.score = ""
        self.printed_at = -math.inf
        self.validated = _validated_steps(run.history())

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        step = trainer.global_step
        kept = [line for line in self.run.history() if line["step"] <= step]  # later steps are about to be redone
        self.validated = _validated_steps(kept)
        if trainer.is_global_zero:
            write_text(self.run.path / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        self.loggers = trainer.loggers
        for logger in self.loggers:
            logger.log_hyperparams(self.run.started_with()["settings"])
        if step == 0:
            self.report_scores(0, self.task.scores)  # of a task that has scored its start
        self.bar = self.progress.add_task("", total=self.task.total_steps, completed=step)
        self.progress.start()
        self.mark: tuple[int, float] | None = None

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        self.mark = self.mark or (trainer.global_step, time.perf_counter())

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        step, now = trainer.global_step, time.perf_counter()
        if self.task.is_log_step(step) and self.mark:
            steps_per_second = (step - self.mark[0]) / (now - self.mark[1])
            rate = steps_per_second * self.task.loop.total_batch
            self.mark = (step, now)
            costs = {f"{self.unit}_per_second": rate, "peak_memory_mb": peak_memory_mb(self.task.device)}
            self._write(step, "train", self.task.summary | costs | {"skipped_images": self.skips.count})
            self.status = f"loss {self.task.summary['loss']:.3f}  {rate:.0f} {self.unit}/s"
            if self.progress.disable and now - self.printed_at > SECONDS_BETWEEN_PLAIN_LINES:
                left = (self.task.total_steps - step) / steps_per_second
                self.progress.console.print(f"step {step}/{self.task.total_steps}  {self.status}  {left:.0f} s left")
                self.printed_at = now
        if not self.progress.disable and now - self.printed_at > 0.2:
            self.progress.update(self.bar, completed=step, description=self.status + self.score, refresh=True)
            self.printed_at = now

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.mark = None
        self.report_scores(trainer.global_step, self.task.scores)

    def report_scores(self, step: int, scores: dict[str, float]) -> None:
        if not scores or step in self.validated:
            return
        self.validated.add(step)
        self._write(step, "val", scores)
        self.score = f"  {self.task.monitor} {scores[self.task.monitor]:.4g}"
        if "images" in scores:  # recall falls as the gallery grows
            self.score += f" among {scores['images']:.0f} images"
        self.progress.console.print(f"step {step}{self.score}")

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.progress.update(self.bar, completed=trainer.global_step)
        self.progress.stop()

    def close(self) -> None:
        if self.progress.live.is_started:
            self.progress.stop()
        if self.board:
            self.board.close()

    def _write(self, step: int, section: str, values: dict[str, float]) -> None:
        if not is_first_rank():
            return
        named = {f"{section}/{name}": value for name, value in values.items() if math.isfinite(value)}
        with (self.run.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **named}) + "\n")
        self.board = self.board or SummaryWriter(self.run.path / "tensorboard", purge_step=step)
        for name, value in named.items():
            self.board.add_scalar(name, value, step)
        for logger in self.loggers:
            logger.log_metrics(named, step)


def _validated_steps(history: list[dict[str, Any]]) -> set[int]:
    return {line["step"] for line in history if any(key.startswith("val/") for key in line)}
