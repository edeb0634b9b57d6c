"""What a sweep's runs scored, and which setting to recommend."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from queuepretrain.runs.sweep.grid import Value, as_text


class Setting(NamedTuple):
    """What the runs of one combination share: all but the seed."""

    queue_size: int
    batch_size: int
    method: str  # "none" without a queue
    varied: tuple[tuple[str, Value], ...] = ()

    def __str__(self) -> str:
        words = [f"{key}={as_text(value)}" for key, value in self.varied]
        return ", ".join([*words, f"queue {self.queue_size}", f"batch {self.batch_size}", self.method])

    def columns(self) -> dict[str, Value]:
        return {
            "queue_size": self.queue_size,
            "batch_size": self.batch_size,
            "method": self.method,
            **dict(self.varied),
        }


@dataclass(frozen=True)
class Outcome:
    setting: Setting
    seed: int
    folder: str
    scores: dict[str, float] | None  # None if it diverged
    pairs_per_second: float | None
    peak_memory_mb: float | None
    gallery: int = 0  # the same for runs that validated on the same images

    @property
    def mean_recall(self) -> float | None:
        return self.scores["mean_recall"] if self.scores else None


def recommend(recalls: Mapping[Setting, Sequence[float]]) -> Setting | None:
    """The best setting's varied values, with the smallest queue that is then within one standard error of it."""
    if not recalls:
        return None
    best = max(recalls, key=lambda setting: statistics.fmean(recalls[setting]))
    return min(setting for setting in near_the_best(recalls) if setting.varied == best.varied)


def near_the_best(recalls: Mapping[Setting, Sequence[float]]) -> list[Setting]:
    best = max(recalls.values(), key=statistics.fmean)
    mean, deviation = spread(best)
    least = mean - deviation / len(best) ** 0.5
    return [setting for setting, runs in recalls.items() if statistics.fmean(runs) >= least]


def spread(values: Sequence[float]) -> tuple[float, float]:
    """The mean and the standard deviation."""
    deviation = statistics.stdev(values) if len(values) > 1 else 0.0
    return statistics.fmean(values), deviation
