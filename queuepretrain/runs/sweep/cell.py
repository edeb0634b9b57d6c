"""One run of a sweep. It has a process of its own, so that its peak memory is its own."""

import json
import shutil
import signal
import statistics
import subprocess
import sys
import threading
from dataclasses import dataclass

from queuepretrain.config.loader import to_yaml
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import TrainingDivergedError, TrainingInterrupted, UserError
from queuepretrain.files import write_text
from queuepretrain.process import STOP_SIGNALS
from queuepretrain.runs.claims import claim, locked
from queuepretrain.runs.sweep.grid import Value
from queuepretrain.runs.sweep.outcome import Outcome, Setting
from queuepretrain.training.run import Run


@dataclass(frozen=True)
class Cell:
    run: Run
    config: PretrainConfig  # with its derived settings
    varied: dict[str, Value]  # beside the queue, the batch and the seed
    data_digest: str
    gallery: int  # the same for cells that validate on the same images

    def claim(self) -> None:
        """Refuses a folder that holds other work."""
        with locked(self.run):
            claim(self.run, self.config, self.data_digest)

    def train(self) -> Outcome:
        """Unless it has finished, or has diverged with these very settings."""
        note, mark = self.run.path / "diverged.json", json.dumps([to_yaml(self.config), self.data_digest])
        known_to_diverge = note.exists() and note.read_text(encoding="utf-8") == mark
        if not self.run.is_finished and not known_to_diverge:
            code = run_child([sys.executable, "-m", "queuepretrain", "pretrain", str(self.run.path / "config.yaml")])
            if code == TrainingDivergedError.exit_code:
                write_text(note, mark)
            elif code:
                raise UserError(
                    f"{self.run.path.name} stopped with exit code {code}; the same command resumes the sweep"
                )
        if self.run.is_finished:
            shutil.rmtree(self.run.checkpoints, ignore_errors=True)
        return self._outcome()

    def _outcome(self) -> Outcome:
        queue, loop = self.config.queue, self.config.train
        method = queue.method if queue.size else "none"
        steps = [line for line in self.run.history() if "train/pairs_per_second" in line]
        rates = [line["train/pairs_per_second"] for line in steps]
        return Outcome(
            Setting(queue.size or 0, loop.batch_size, method, tuple(self.varied.items())),
            seed=loop.seed,
            folder=self.run.path.name,
            scores=self.run.metrics if self.run.is_finished else None,
            pairs_per_second=statistics.median_high(rates) if rates else None,
            peak_memory_mb=max((line.get("train/peak_memory_mb", 0) for line in steps), default=None),
            gallery=self.gallery,
        )


def run_child(command: list[str]) -> int:
    """Its exit code. A signal to stop is passed on, and raised here once the child has checkpointed and gone."""
    received: list[int] = []
    child = None

    def pass_on(number: int, frame: object) -> None:
        # Always as SIGTERM: a terminal's Ctrl-C reaches the child too, and after a second one it would not checkpoint.
        # On Windows that would kill it outright, and only the console's Ctrl-C can have come.
        if child and not received and sys.platform != "win32":
            child.terminate()
        received.append(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS} if on_main_thread else {}
    try:
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        if received:
            child.terminate()
        code = child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    received += [number for number in STOP_SIGNALS if code in (-number, 128 + number)]
    if received:
        raise TrainingInterrupted(128 + received[0])
    return code
