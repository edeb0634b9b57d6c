"""A run of format 1 goes on with the defaults that it began with, so that the same command still resumes it."""

from collections.abc import Collection, Mapping
from pathlib import Path

from queuepretrain.config.loader import Settings
from queuepretrain.data.history import format_1_digest
from queuepretrain.training.run import Run

# The defaults that have changed since, in the schema, a preset or a task, and the values that they had.
PRETRAINING = {"text.model": ("FacebookAI/roberta-base", "distilbert/distilroberta-base")}
FINETUNING = {"head.lr": (2e-3,), "image.min_crop": (0.5,)}


def former_defaults(out: Path | None, changed: Mapping[str, Collection[object]], typed: Collection[str]) -> Settings:
    """Those of `changed` that the run in `out` began with, and that the user has not `typed`."""
    if out is None or not format_1_digest(out):
        return {}
    begun = Run(out).started_with().get("settings", {})
    return {key: begun[key] for key, values in changed.items() if key not in typed and begun.get(key) in values}
