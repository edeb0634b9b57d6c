"""Write a set of pairs as webdataset shards."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from queuepretrain.config.data import ReadConfig, as_source
from queuepretrain.config.loader import validate
from queuepretrain.data.fingerprints import Fingerprints
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.pretraining.sets import read_for_training
from queuepretrain.data.shards.packing import write_shards
from queuepretrain.data.skips import Skips
from queuepretrain.data.splits import hold_out
from queuepretrain.errors import UserError
from queuepretrain.files import atomic, require_empty

HELD_OUT_SHARE = 0.05


def pack_data(
    data: object, out: str | os.PathLike[str], size: int = 256, shard_size: int = 2000, **reading: Any
) -> dict[str, Any]:
    """Shuffled, with each image's shorter side cut down to `size`. `out` appears only when it is whole."""
    config, out = validate(ReadConfig, reading), require_empty(Path(out))
    if size < 16 or shard_size < 1:
        raise UserError("--size must be at least 16, and --shard-size at least 1")
    source, skips = as_source(data), Skips(config.max_skipped)
    train, own_val = read_for_training(source, None, config, skips)
    train, val = _readable(train, skips), _readable(own_val, skips) if own_val else None
    skips.enforce_limit()
    if not len(train):
        raise UserError(f"{source} has no readable image to train on")
    if not val:
        train, val = hold_out(train, HELD_OUT_SHARE)
    skips.report(f"{len(train)} training pairs", f"{len(val or ())} validation pairs")
    with atomic(out) as folder:
        folder.mkdir()
        shards = write_shards(train, val, bool(own_val), folder, size, shard_size, skips)
    samples = sum(shard["samples"] for shard in shards)
    return {"samples": samples, "shards": len(shards), "skipped_images": skips.count, "out": str(out)}


def _readable(pairs: Pairs, skips: Skips) -> Pairs:
    found = Fingerprints.of(pairs.images, skips)
    return replace(pairs, marks=found.marks).select(found.readable[pairs.rows[:, 0]])
