"""A sweep's table and summary."""

import csv
import logging
from collections import defaultdict
from pathlib import Path
from typing import TypedDict

from queuepretrain.files import atomic
from queuepretrain.runs.sweep.grid import Value
from queuepretrain.runs.sweep.outcome import Outcome, Setting, near_the_best, recommend, spread

log = logging.getLogger(__name__)

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class SweepReport(TypedDict):
    mean_recall: dict[str, str]
    recommended: dict[str, Value] | None
    table: str
    plot: str


def write_report(out: Path, outcomes: list[Outcome]) -> SweepReport:
    from queuepretrain.runs.sweep.plot import plot_sweep  # matplotlib is slow to import

    _write_table(out / "sweep.csv", outcomes)
    groups: dict[Setting, list[Outcome]] = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.setting[:3]):
        groups[outcome.setting].append(outcome)
    recalls = {}
    for setting, runs in groups.items():
        if all(run.scores for run in runs):
            recalls[setting] = [run.scores["mean_recall"] for run in runs if run.scores]

    choice = recommend(recalls)
    if len({outcome.gallery for outcome in outcomes}) > 1:
        log.warning("nothing is recommended: the runs validated on different images. Give them all one data.val")
        choice = None
    elif choice and choice.varied:
        for rival in near_the_best(recalls):
            if rival.varied != choice.varied:
                log.info("as good, within one standard error: %s", rival)
    plot_sweep(out / "sweep.png", groups, choice)

    summary = dict.fromkeys(map(str, groups), "diverged")
    for setting, values in recalls.items():
        mean, deviation = spread(values)
        summary[str(setting)] = f"{mean:.2f} ± {deviation:.2f}"
    return {
        "mean_recall": summary,
        "recommended": choice.columns() if choice else None,
        "table": str(out / "sweep.csv"),
        "plot": str(out / "sweep.png"),
    }


def _write_table(target: Path, outcomes: list[Outcome]) -> None:
    rows = [_row(outcome) for outcome in outcomes]
    fullest = max(rows, key=len)  # a diverged run has no recalls
    with atomic(target) as path, path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.DictWriter(file, list(fullest))
        writer.writeheader()
        writer.writerows(rows)


def _row(outcome: Outcome) -> dict[str, Value | None]:
    setting = outcome.setting
    return {
        "batch_size": setting.batch_size,
        "method": setting.method,
        "queue_size": setting.queue_size,
        "seed": outcome.seed,
        "status": "finished" if outcome.scores else "diverged",
        "mean_recall": outcome.mean_recall,
        "pairs_per_second": outcome.pairs_per_second,
        "peak_memory_mb": outcome.peak_memory_mb,
        **{key: _as_spreadsheet_text(value) for key, value in setting.varied},
        **{name: score for name, score in (outcome.scores or {}).items() if "R@" in name},
        "run": outcome.folder,
    }


def _as_spreadsheet_text(value: Value) -> Value:
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value
