"""A run's folder, as its readers see it."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VALIDATION = "validation.json"  # in a fine-tuned model's folder: its `step` and its `scores`


@dataclass(frozen=True)
class Run:
    """A run folder. It can be passed wherever a path to a model is expected."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def model(self) -> Path:
        """The finished model's folder."""
        return self.path / "model"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def is_finished(self) -> bool:
        """Whether `model` has been written."""
        return self.model.is_dir()

    @property
    def has_progress(self) -> bool:
        return self.is_finished or any(self.checkpoints.glob("*.ckpt"))

    def history(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, less one that a kill cut short."""
        lines = []
        with suppress(FileNotFoundError, json.JSONDecodeError), (self.path / "metrics.jsonl").open() as file:
            for line in file:
                lines.append(json.loads(line))
        return lines

    @property
    def metrics(self) -> dict[str, float]:
        """The finished model's validation scores, or the latest so far; empty if the run had no validation set."""
        with suppress(FileNotFoundError):
            return json.loads((self.model / VALIDATION).read_bytes())["scores"]
        return self.last_scores(self.history())

    @staticmethod
    def last_scores(history: list[dict[str, Any]]) -> dict[str, float]:
        scored = ({k[4:]: v for k, v in line.items() if k.startswith("val/")} for line in reversed(history))
        return next(filter(None, scored), {})

    def started_with(self) -> dict[str, Any]:
        return json.loads((self.path / "run.json").read_text(encoding="utf-8"))
