"""Compare queue sizes, methods and batch sizes over several seeds."""

import itertools
import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from queuepretrain.commands.pretrain import pretrain_config
from queuepretrain.config.derived import derive_pretraining
from queuepretrain.config.loader import flatten, merge, to_yaml, validate
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import TrainingDivergedError, TrainingInterrupted, UserError
from queuepretrain.files import write_text
from queuepretrain.runs.claims import claim, locked
from queuepretrain.training.run import Run

log = logging.getLogger(__name__)


def sweep(
    preset: str | os.PathLike[str] = "deit_roberta",
    sizes: Sequence[int] = (0, 256, 1024, 4096),
    methods: Sequence[str] | None = None,
    batch_sizes: Sequence[int] | None = None,
    seeds: int = 3,
    **settings: Any,
) -> dict[str, Any]:
    """Train each combination on the same number of pairs; write `sweep.csv` and `sweep.png`. A rerun resumes."""
    base = pretrain_config(preset, **settings)
    if base.out is None or base.data.train is None or seeds < 1 or not sizes:
        raise UserError("a sweep needs data.train, out, a queue size and at least one seed")
    if base.train.memory_gb:
        raise UserError("a sweep sets its own batch sizes: leave out train.memory_gb")
    from queuepretrain.data.splits import read_splits
    from queuepretrain.runs.sweep_report import write_report

    out, splits = base.out, read_splits(base)
    if splits.val is None:
        raise UserError("a sweep compares validation recall: set data.val, or a larger data.holdout")
    base = derive_pretraining(base, splits.samples, splits.has_clips)
    pairs = (base.train.steps or 0) * base.train.batch_size
    grid = itertools.product(
        range(base.train.seed, base.train.seed + seeds),
        batch_sizes or [base.train.batch_size],
        methods or [base.queue.method],
        sizes,
    )
    trials = {}
    for seed, batch, method, size in grid:
        name = f"batch{batch}-{f'{method}{size}' if size else 'noqueue'}-seed{seed}"  # without a queue, methods agree
        changes = {
            "out": out / name,
            "queue": {"size": size, "method": method if size else "corrected"},
            "train": {"seed": seed, "batch_size": batch, "steps": max(1, round(pairs / max(batch, 1)))},
        }
        trials[name] = validate(PretrainConfig, merge(flatten(base.model_dump()), changes))
    rows, digest = [], splits.digest()
    for number, (name, config) in enumerate(trials.items(), 1):
        log.info("run %d of %d: %s", number, len(trials), name)
        rows.append(_run_trial(Run(out / name), config, digest))
    return write_report(out, rows)


def _run_trial(run: Run, config: PretrainConfig, data_digest: str) -> dict[str, Any]:
    """Each run has a process of its own, so that its peak memory is its own."""
    diverged = run.path / "diverged.json"
    with locked(run):
        claim(run, config, data_digest)
    settings = to_yaml(config)
    known_to_diverge = diverged.exists() and json.loads(diverged.read_text()) == [settings, data_digest]
    if not run.is_finished and not known_to_diverge:
        command = [sys.executable, "-m", "queuepretrain", "pretrain", str(run.path / "config.yaml")]
        code = subprocess.run(command, stdout=subprocess.DEVNULL).returncode
        if code == TrainingDivergedError.exit_code:
            write_text(diverged, json.dumps([settings, data_digest]))
        elif code in (130, 143):
            raise TrainingInterrupted(code)
        elif code:
            raise UserError(f"{run.path.name} stopped with exit code {code}; the same command resumes the sweep")
    steps = [line for line in run.history() if "train/pairs_per_second" in line]
    rates = sorted(line["train/pairs_per_second"] for line in steps)
    return {
        "batch_size": config.train.batch_size,
        "method": config.queue.method if config.queue.size else "none",
        "queue_size": config.queue.size,
        "seed": config.train.seed,
        "status": "finished" if run.is_finished else "diverged",
        "mean_recall": run.metrics["mean_recall"] if run.is_finished else None,
        "pairs_per_second": rates[len(rates) // 2] if rates else None,
        "peak_memory_mb": max((line.get("train/peak_memory_mb", 0) for line in steps), default=None),
    }
