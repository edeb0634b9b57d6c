"""A sweep's table, plot and recommendation."""

import csv
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from queuepretrain.files import atomic

MEASURES = {"mean_recall": "mean recall (%)", "pairs_per_second": "pairs/s", "peak_memory_mb": "peak memory (MB)"}

Setting = tuple[int, int, str]  # queue size, batch size, method


def write_report(out: Path, rows: list[dict[str, Any]]) -> dict[str, Any]:
    with atomic(out / "sweep.csv") as path, path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    groups: dict[Setting, list[dict[str, Any]]] = defaultdict(list)
    for row in rows:
        groups[row["queue_size"], row["batch_size"], row["method"]].append(row)
    sound = {key: runs for key, runs in sorted(groups.items()) if all(run["status"] == "finished" for run in runs)}
    choice = recommend({key: [run["mean_recall"] for run in runs] for key, runs in sound.items()})
    _plot(out / "sweep.png", sound, choice)
    summary = {}
    for key, runs in sorted(groups.items()):
        text = "{:.2f} ± {:.2f}".format(*_spread([run["mean_recall"] for run in runs])) if key in sound else "diverged"
        summary[f"queue {key[0]}, batch {key[1]}, {key[2]}"] = text
    return {
        "mean_recall": summary,
        "recommended": choice and dict(zip(("queue_size", "batch_size", "method"), choice, strict=True)),
        "table": str(out / "sweep.csv"),
        "plot": str(out / "sweep.png"),
    }


def recommend(recalls: dict[Setting, list[float]]) -> Setting | None:
    """The smallest queue whose mean recall is within one standard error of the best."""
    if not recalls:
        return None
    best = max(recalls.values(), key=statistics.fmean)
    mean, deviation = _spread(best)
    return min(key for key, runs in recalls.items() if statistics.fmean(runs) >= mean - deviation / len(best) ** 0.5)


def _spread(values: list[float]) -> tuple[float, float]:
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else 0.0


def _plot(target: Path, groups: dict[Setting, list[dict[str, Any]]], choice: Setting | None) -> None:
    sizes = sorted({size for size, _, _ in groups})
    lines = {(batch, method) for size, batch, method in groups if size}
    lines |= {(batch, "none") for _, batch, _ in groups if batch not in dict(lines)}
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for axes, (measure, label) in zip(figure.subplots(1, 3), MEASURES.items(), strict=True):
        for batch, method in sorted(lines):
            keys = [key for key in groups if key[1] == batch and key[2] in (method, "none")]
            means, deviations = zip(*(_spread([run[measure] for run in groups[key]]) for key in keys), strict=True)
            places = [sizes.index(size) for size, _, _ in keys]
            axes.errorbar(places, means, deviations, marker="o", capsize=3, label=f"batch {batch}, {method}")
        axes.set(xlabel="queue size", ylabel=label, xticks=range(len(sizes)), xticklabels=sizes)
        if measure != "mean_recall":
            axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
        elif choice:
            axes.axvline(sizes.index(choice[0]), color="grey", linestyle=":", label="recommended")
            axes.legend()
    with atomic(target) as path:
        figure.savefig(path, dpi=90)
