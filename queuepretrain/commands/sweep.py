"""Compare queue sizes, or the values of any other settings, over several seeds."""

import itertools
import json
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from queuepretrain.commands.pretrain import former_settings, pretrain_config
from queuepretrain.config.derived import derive_pretraining
from queuepretrain.config.loader import LENGTH_KEYS, Settings, flatten
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.files import write_text
from queuepretrain.runs.sweep import grid
from queuepretrain.runs.sweep.cell import Cell
from queuepretrain.runs.sweep.grid import BATCH, METHOD, SEED, SIZE, Value, Vary
from queuepretrain.runs.sweep.report import SweepReport, write_report
from queuepretrain.training.run import Run

log = logging.getLogger(__name__)

MAX_RUNS = 10_000
# Settings that play no part in reading the data.
NOT_READ: dict[str, Any] = {
    "train": True,
    "queue": True,
    "loss": True,
    "teacher": {"queue_size", "temperature", "weight"},
}


def sweep(
    preset: str | os.PathLike[str] = "deit_roberta",
    sizes: Sequence[int] | None = None,
    methods: Sequence[str] | None = None,
    batch_sizes: Sequence[int] | None = None,
    seeds: int | None = None,
    vary: Vary = (),
    **settings: Any,
) -> SweepReport:
    """Train each combination, and write `sweep.csv` and `sweep.png`. A rerun resumes.

    `vary` is `{"loss.temperature": [0.05, 0.1]}` or `["loss.temperature=0.05,0.1"]`. Without it, `sizes` is 0, 256,
    1024 and 4096 by default. Every batch size sees the same number of pairs. There are 3 `seeds` by default.
    """
    axes, fixed = grid.read_vary(vary), flatten(settings)
    if sizes is None and not axes:
        sizes = grid.DEFAULT_SIZES
    for key, flag, values in (
        (BATCH, "batch-sizes", batch_sizes),
        (METHOD, "methods", methods),
        (SIZE, "sizes", sizes),
    ):
        if values and key in axes:
            raise UserError(f"give --{flag} or --vary {key}, not both")
        if values:
            axes[key] = list(values)
    if seeds is not None and SEED in axes:
        raise UserError(f"give --seeds or --vary {SEED}, not both")
    if seeds is None:
        seeds = 1 if SEED in axes else grid.DEFAULT_SEEDS
    if seeds < 1 or not axes:
        raise UserError("a sweep needs at least one seed, and a queue size or --vary")
    if seeds * math.prod(map(len, axes.values())) > MAX_RUNS:
        raise UserError(f"a sweep has at most {MAX_RUNS:,} runs: give fewer values or seeds")

    combinations = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    first = _draft(preset, fixed, combinations[0], 0)
    elder = _cell_of_format_1(first.out)
    if not first.config.init:
        fixed |= former_settings(elder, preset, fixed | combinations[0])
    drafts = [_draft(preset, fixed, changes, later) for later in range(seeds) for changes in combinations]
    cells = _cells(drafts, elder)
    for cell in cells:
        cell.claim()
    outcomes = []
    for number, cell in enumerate(cells, 1):
        log.info("run %d of %d: %s", number, len(cells), cell.run.path.name)
        outcomes.append(cell.train())
    return write_report(drafts[0].out, outcomes)


class _Draft(NamedTuple):
    """A cell's checked settings, before its data is read."""

    out: Path  # the sweep's
    config: PretrainConfig
    usual_batch: int  # the run's length is counted at this one
    varied: dict[str, Value]


def _draft(preset: str | os.PathLike[str], fixed: Settings, changes: Settings, later_seed: int) -> _Draft:
    if changes.keys() & LENGTH_KEYS:
        fixed = {key: value for key, value in fixed.items() if key not in LENGTH_KEYS}
    config = pretrain_config(preset, **fixed | changes)
    if config.out is None or config.data.train is None:
        raise UserError("a sweep needs data.train and out, as in: data.train=pairs.csv out=runs/s")
    if config.train.memory_gb:
        raise UserError("a sweep sets its own batch sizes: leave out train.memory_gb")
    config.train.seed += later_seed
    if config.queue.size == 0:  # without a queue the methods agree
        config.queue.method = "corrected"
    others = {key: value for key, value in changes.items() if key != BATCH}
    usual = pretrain_config(preset, **fixed | others) if BATCH in changes else config
    varied = {key: grid.shown_value(config, key, others[key]) for key in others if key not in (SIZE, METHOD, SEED)}
    return _Draft(config.out, config, usual.train.batch_size, varied)


class _Data(NamedTuple):
    samples: int
    has_clips: bool
    uncaptioned: int
    digest: str
    gallery: int


def _cell_of_format_1(out: Path) -> Path | None:
    from queuepretrain.data.history import format_1_digest

    return next((path for path in sorted(out.glob("batch*-seed*")) if format_1_digest(path)), None)


def _cells(drafts: list[_Draft], begun: Path | None) -> list[Cell]:
    """Drafts that come to the same run become one cell. Data is read once for all that read it alike.

    `begun` is a cell of format 1. The others keep its held-out slice, so that they can be compared.
    """
    out, read, cells = drafts[0].out, dict[tuple[str, bool], _Data](), {}
    for draft in drafts:
        elder = None if draft.varied else begun
        reading = draft.config.model_dump_json(exclude=NOT_READ), elder is None
        if reading not in read:
            read[reading] = _read_data(draft.config.model_copy(update={"out": elder}))
        data = read[reading]
        config = _derived(draft, data)
        config.out = out / grid.cell_name(config, draft.varied)
        cells[config.out] = Cell(Run(config.out), config, draft.varied, data.digest, data.gallery)
    for path, cell in cells.items():
        if begun and not cell.varied and not cell.run.has_progress:
            write_text(path / "run.json", json.dumps({"format": 1, "data": cell.data_digest}))
    return list(cells.values())


def _read_data(config: PretrainConfig) -> _Data:
    from queuepretrain.data.splits import read_splits

    splits = read_splits(config)
    if splits.val is None or not splits.validates_texts:
        raise UserError("a sweep compares validation recall: it needs captions, and data.val or a larger data.holdout")
    gallery = hash(frozenset(map(str, splits.val.images)))
    return _Data(splits.samples, splits.has_clips, len(splits.uncaptioned or ()), splits.digest(), gallery)


def _derived(draft: _Draft, data: _Data) -> PretrainConfig:
    """As `pretrain` would derive them at the usual batch; then as many pairs as that, at the cell's own batch."""
    config = draft.config.model_copy(deep=True)
    config.train.batch_size = draft.usual_batch
    config = derive_pretraining(config, data.samples, data.has_clips, data.uncaptioned)
    pairs = (config.train.steps or 0) * config.train.batch_size
    config.train.batch_size = draft.config.train.batch_size
    config = derive_pretraining(config, data.samples, data.has_clips)  # a batch is no larger than the data
    config.train.steps = max(1, round(pairs / config.train.batch_size))
    return config
