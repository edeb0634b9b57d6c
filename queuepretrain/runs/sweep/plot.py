"""Recall, speed and memory against one swept setting, with a line for each combination of the others."""

import math
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from queuepretrain.files import atomic
from queuepretrain.runs.sweep.grid import Value, as_text
from queuepretrain.runs.sweep.outcome import Outcome, Setting, spread

MEASURES = {"mean_recall": "mean recall (%)", "pairs_per_second": "pairs/s", "peak_memory_mb": "peak memory (MB)"}
NAMES = {"queue_size": "queue size", "batch_size": "batch", "method": "method", "teacher.queue_size": "teacher's queue"}
MAX_LABEL_CHARACTERS = 24


@rc_context({"text.parse_math": False})  # a $ in a user's value is no formula
def plot_sweep(target: Path, groups: dict[Setting, list[Outcome]], choice: Setting | None) -> None:
    settings = list(groups)
    across = _axis(settings)
    ticks = list(dict.fromkeys(setting.columns()[across] for setting in settings))
    is_numeric = all(type(tick) in (int, float) for tick in ticks)
    if is_numeric:
        ticks.sort()
    lines = _lines(settings, across)
    figure = Figure(figsize=(12, 3.6 + 0.1 * len(lines)), layout="constrained")
    panels = figure.subplots(1, len(MEASURES))
    for axes, (measure, title) in zip(panels, MEASURES.items(), strict=True):
        for number, (label, points) in enumerate(lines.items()):
            aside = 0.2 * (number - (len(lines) - 1) / 2) / len(lines)  # so that error bars do not hide each other
            places = {ticks.index(setting.columns()[across]) + aside: setting for setting in points}
            xs = sorted(places)
            means, deviations = zip(*(_measured(groups[places[x]], measure) for x in xs), strict=True)
            axes.errorbar(xs, means, deviations, fmt="o-" if is_numeric else "o", capsize=3, label=label)
            if measure == "mean_recall":
                for x, mean in zip(xs, means, strict=True):
                    if places[x] == choice:
                        axes.plot(x, mean, "ko", markersize=15, fillstyle="none", label="recommended")
        axes.set(xlabel=NAMES.get(across, across), ylabel=title, xlim=(-0.5, len(ticks) - 0.5))
        slant = {} if is_numeric else {"rotation": 20, "ha": "right"}
        axes.set_xticks(range(len(ticks)), [_short(tick) for tick in ticks], **slant)
        if measure != "mean_recall":
            axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    handles = dict(zip(*reversed(panels[0].get_legend_handles_labels()), strict=True))
    if handles:
        figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=3, frameon=False)
    with atomic(target) as path:
        figure.savefig(path, dpi=90)


def _axis(settings: list[Setting]) -> str:
    """The queue's size if it was swept, and did not merely follow a varied setting. Else the first that differs."""
    sizes = defaultdict(set)
    for setting in settings:
        sizes[setting.varied].add(setting.queue_size)
    if any(len(swept) > 1 for swept in sizes.values()):
        return "queue_size"
    varied = [key for key, _ in settings[0].varied]
    differing = [key for key in (*varied, "batch_size", "method") if _differs(settings, key)]
    return [*differing, *varied, "queue_size"][0]


def _lines(settings: list[Setting], across: str) -> dict[str, list[Setting]]:
    """Each line's label and points. A run with no queue is a point of every method's line."""
    methods = sorted({setting.method for setting in settings} - {"none"}) or ["none"]
    keys = [key for key, _ in settings[0].varied if key != across and _differs(settings, key)]
    if across != "batch_size" and _differs([s for s in settings if s.varied == settings[0].varied], "batch_size"):
        keys.append("batch_size")
    lines: dict[str, list[Setting]] = defaultdict(list)
    for setting in settings:
        words = [f"{NAMES.get(key, key)} {as_text(setting.columns()[key])}" for key in keys]
        if across == "method" or len(methods) == 1:
            lines[", ".join(words)].append(setting)
            continue
        for method in methods if setting.method == "none" else [setting.method]:
            lines[", ".join([*words, method])].append(setting)
    return lines


def _differs(settings: list[Setting], key: str) -> bool:
    return len({setting.columns()[key] for setting in settings}) > 1


def _measured(runs: list[Outcome], measure: str) -> tuple[float, float]:
    """A gap where a run diverged."""
    values = [getattr(run, measure) for run in runs]
    if None in values or not all(run.scores for run in runs):
        return math.nan, math.nan
    return spread(values)


def _short(value: Value) -> str:
    text = as_text(value)
    return text if len(text) <= MAX_LABEL_CHARACTERS else "…" + text[1 - MAX_LABEL_CHARACTERS :]
