"""The training-curve plot."""

from matplotlib.figure import Figure

from queuepretrain.files import atomic
from queuepretrain.training.run import Run


def plot_curves(run: Run, monitor: str) -> None:
    history = run.history()
    wanted = ("train/loss", f"val/{monitor}", "train/queue_share", "train/caption_loss", "train/click_distance")
    names = [name for name in wanted if any(line.get(name) for line in history)]
    if not names:
        return
    figure = Figure(figsize=(4 * len(names), 3.2))
    figure.subplots_adjust(left=0.14 / len(names), right=0.98, bottom=0.16, wspace=0.25)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        points = [(line["step"], line[name]) for line in history if name in line]
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 20 else None)
        axes.set(title=name, xlabel="step")
    with atomic(run.path / "curves.png") as path:
        figure.savefig(path, dpi=100)
