"""Reads a job's data as training will, so that a fault is reported before the job waits its turn."""

from pathlib import Path
from typing import Any

import queuepretrain as qp
from queuepretrain.commands.finetune import derive_finetuning
from queuepretrain.config.derived import derive_pretraining
from queuepretrain.data.clips import decoding_problems
from queuepretrain.data.splits import read_splits
from queuepretrain.server.limits import Limits, check_pixels, past_limit
from queuepretrain.server.store import write_images
from queuepretrain.tasks.splits import read_annotated_splits

PROBLEMS_SHOWN = 20


def inspect_data(verb: str, settings: dict[str, Any], limits: Limits) -> dict[str, Any]:
    """Also lists the job's images in its folder, which is the working one."""
    splits: Any
    if verb == "finetune":
        tuning = qp.finetune_config(**settings)
        splits = read_annotated_splits(tuning)
        derive_finetuning(tuning, splits.train)
        samples, steps = len(splits.train), tuning.train.steps
        sets = [splits.train, splits.val]
    else:
        config = qp.pretrain_config(None, **settings)
        splits = read_splits(config)
        samples, steps = splits.samples, derive_pretraining(config, splits.samples).train.steps
        sets = [splits.train, splits.val, splits.links]
    if steps and steps > limits.steps:
        raise past_limit(f"this run has {steps} steps,", "steps", limits)
    files = list(dict.fromkeys(image for part in sets if part for image in part.images))
    check_pixels(files, limits)
    splits.skips.add_all(list(decoding_problems(files)))
    write_images(Path.cwd(), files)
    problems = list(splits.skips.lost)[:PROBLEMS_SHOWN]
    skips = splits.skips
    return {
        "layout": " and ".join(skips.layouts),
        "notes": skips.remarks(),
        "samples": samples,
        "steps": steps,
        "skipped_images": splits.skips.count,
        "problems": problems,
    }
