"""Reads a job's data as training will, so that a fault is reported before the job waits its turn."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import queuepretrain as qp
from queuepretrain.commands.finetune import derive_finetuning
from queuepretrain.config.derived import derive_pretraining
from queuepretrain.data import images
from queuepretrain.data.annotations.splits import read_annotated_splits
from queuepretrain.data.clips import decoding_problems
from queuepretrain.data.splits import read_splits
from queuepretrain.data.tables import tables_in
from queuepretrain.errors import UserError
from queuepretrain.server.limits import Limits, check_pixels, past_limit

NOT_TABLES = ("manifest.json", "_stats.json", ".queries.csv", ".queries.parquet")
PROBLEMS_SHOWN = 20


def find_training_set(folder: Path) -> Path:
    """The upload's one table, or else the upload as a folder. A folder that only wraps the rest is entered."""
    entries = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "__MACOSX"))]
    if not entries:
        raise UserError("the upload is empty")
    if len(entries) == 1 and entries[0].is_dir() and entries[0].name.lower() != "images":
        return find_training_set(entries[0])
    tables = [path for path in tables_in(folder) if not path.name.endswith(NOT_TABLES)]
    if len(tables) > 1:
        raise UserError(f"the upload has several tables ({', '.join(t.name for t in tables[:5])}): set data.train")
    return tables[0] if tables else folder


def inspect_data(verb: str, settings: dict[str, Any], limits: Limits, listing: Path) -> dict[str, Any]:
    """Also writes the images, relative to the job's folder, to `listing`: they are what its `search` looks through."""
    splits: Any
    if verb == "finetune":
        tuning = qp.finetune_config(**settings)
        splits = read_annotated_splits(tuning)
        derive_finetuning(tuning, splits.train.images)
        samples, steps = len(splits.train), tuning.train.steps
        sets = [splits.train, splits.val]
    else:
        config = qp.pretrain_config(None, **settings)
        if config.init and not config.init.exists():
            raise UserError("init must be the id of a finished pretraining job")
        splits = read_splits(config)
        samples, steps = splits.samples, derive_pretraining(config, splits.samples).train.steps
        sets = [splits.train, splits.val, splits.links]
    if steps > limits.steps:
        raise past_limit(f"this run has {steps} steps,", "steps", limits)
    files = list(dict.fromkeys(image for part in sets if part for image in part.images))
    check_pixels(files, limits)
    splits.skips.add_all(list(decoding_problems(files)))
    parts = (dataclasses.astuple(file) if isinstance(file, images.ShardMember) else (file,) for file in files)
    listing.write_text(json.dumps([[str(Path(path).relative_to(Path.cwd())), *rest] for path, *rest in parts]))
    problems = list(splits.skips.lost)[:PROBLEMS_SHOWN]
    return {"samples": samples, "steps": steps, "skipped_images": splits.skips.count, "problems": problems}
