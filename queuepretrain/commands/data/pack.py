"""Write a set of pairs as webdataset shards."""

import os
from pathlib import Path
from typing import Any

from queuepretrain.config.data import ReadConfig, as_source
from queuepretrain.config.loader import validate
from queuepretrain.data.copies import originals
from queuepretrain.data.packing import write_shards
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.rows import read_pairs
from queuepretrain.errors import UserError
from queuepretrain.files import atomic, require_empty


def pack_data(
    data: str | os.PathLike[str], out: str | os.PathLike[str], size: int = 256, shard_size: int = 2000, **reading: Any
) -> dict[str, Any]:
    """Shuffled, with each image's shorter side cut down to `size`. `out` appears only when it is whole."""
    config, out = validate(ReadConfig, reading), require_empty(Path(out))
    if size < 16 or shard_size < 1:
        raise UserError("--size must be at least 16, and --shard-size at least 1")
    skips = Skips(config.max_skipped)
    pairs = read_pairs(as_source(data), config, skips)
    pairs = pairs.renamed(originals(pairs.images, skips))
    skips.enforce_limit()
    if not len(pairs):
        raise UserError(f"{data} has no readable image")
    with atomic(out) as folder:
        folder.mkdir()
        shards = write_shards(pairs, folder, size, shard_size, skips)
    samples = sum(shard["samples"] for shard in shards)
    return {"samples": samples, "shards": len(shards), "skipped_images": skips.count, "out": str(out)}
