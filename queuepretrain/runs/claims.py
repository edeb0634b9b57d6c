"""Who may write to a run's folder, and whether a command starts, resumes or has finished."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from queuepretrain.config.launch import current_launch, is_first_rank
from queuepretrain.config.loader import flatten, to_yaml
from queuepretrain.config.schema import LoopConfig, RunConfig
from queuepretrain.data.history import format_1_digest
from queuepretrain.errors import UserError
from queuepretrain.files import write_text
from queuepretrain.runs.init_settings import follows_init
from queuepretrain.training.run import Run

log = logging.getLogger(__name__)

# These change how a run is carried out, so a resumed run may set them anew. Data is compared by content, not path.
FREE_TO_CHANGE = {
    "out", "data.workers", "data.cache_mb", "data.max_skipped", "data.train", "data.val", "data.image_root",
    "data.unseen_by", "train.keep",
    "train.log_every", "train.checkpoint_every", "train.validate_every", "train.accelerator", "train.precision",
    "train.checkpoint_activations", "train.compile", "train.devices", "train.nodes", "clicks.queries",
    "train.logger", "train.cuda_graphs", "train.frozen_int8", "cache.folder", "cache.gb",
}  # fmt: skip
RUN_FORMAT = 2
BATCH_KEYS = ("train.batch_size", "train.devices", "train.nodes")
CAPTION_KEYS = ("caption.layers", "caption.queries", "caption.pooler")
OWN_NAMES = ("config.yaml", "metrics.jsonl", "curves.png", "checkpoints", "tensorboard", "model")


@contextmanager
def locked(run: Run) -> Iterator[None]:
    if not is_first_rank():
        yield
        return
    if run.path.is_file():
        raise UserError(f"out={run.path} is a file")
    taken = [name for name in OWN_NAMES if (run.path / name).exists()]
    if taken and not (run.path / "run.json").exists():
        raise UserError(f"{run.path} is not a run folder, and its {taken[0]} would be overwritten: change out")
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run.path / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"another process is training in {run.path}") from None
    with lock:
        yield


def settle_ranks(run: Run, loop: LoopConfig) -> bool:
    """Take the launcher's ranks, and share out a begun run's batch among them. False if they are yet to start."""
    if launch := current_launch():
        loop.devices, loop.nodes = launch.devices, launch.nodes
    elif loop.nodes > 1:
        raise UserError("several nodes need a launcher: start the command on each with torchrun or srun")
    begun = run.started_with()["settings"] if run.has_progress else {}
    if begun.get("train.batch_size") == loop.batch_size:
        if _total_batch(begun) % loop.ranks:
            raise UserError(f"{loop.ranks} ranks cannot share this run's batch of {_total_batch(begun)} evenly")
        loop.batch_size = _total_batch(begun) // loop.ranks
    return loop.ranks == 1 or launch is not None


def claim(run: Run, config: RunConfig, data_digest: str) -> bool:
    """Record what this run is, and say if work is left. Refuses a folder that holds a different run's work."""
    settings = flatten(config.model_dump(mode="json"))
    run_format = 1 if format_1_digest(run.path) else RUN_FORMAT  # it keeps the split and the digest that it began with
    if run.has_progress:
        before = run.started_with()
        old = before["settings"]
        keys = {key for key in old.keys() | settings.keys() if ".options." in key} | (old.keys() & settings.keys())
        keys.add("teacher.model")  # a run from before there were teachers has none
        keys -= FREE_TO_CHANGE | {key for key in keys if key.endswith(".path")}
        if run_format == 1 and old.get("init"):  # it recorded the preset's towers, and not those that ran
            keys = {key for key in keys if key == "image.size" or not (follows_init(key) or key in CAPTION_KEYS)}
        if _total_batch(old) == _total_batch(settings):
            settings |= {key: old.get(key, 1) for key in BATCH_KEYS}  # as the first command gave them
        elif old["train.batch_size"] == settings["train.batch_size"]:
            keys |= set(BATCH_KEYS)
        changed = [key for key in sorted(keys) if old.get(key) != settings.get(key)]
        differences = [f"{key}={old.get(key)}" for key in changed]
        if before["data"] != data_digest:
            differences = ["other data"]
        if differences:
            state = "a finished" if run.is_finished else "an unfinished"
            advice = "choose another out"
            if run.is_finished and "train.steps" in changed and before["data"] == data_digest:
                advice = f"to train it further, add init={run.path} and {advice}"
            raise UserError(f"{run.path} holds {state} run with {', '.join(differences)}: {advice}")
    if run.is_finished:
        log.warning("%s has already finished its %d steps; nothing was changed", run.path, settings["train.steps"])
        return False
    if is_first_rank():
        write_text(run.path / "run.json", json.dumps({"format": run_format, "settings": settings, "data": data_digest}))
        write_text(run.path / "config.yaml", to_yaml(config))
    return True


def _total_batch(settings: dict[str, Any]) -> int:
    return math.prod(settings.get(key, 1) for key in BATCH_KEYS)
