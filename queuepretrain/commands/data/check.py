"""Find what is wrong with a data set before training on it."""

import os
from typing import Any

import numpy as np

from queuepretrain.config.data import ReadConfig, as_source
from queuepretrain.config.loader import validate
from queuepretrain.data.clips import decoding_problems
from queuepretrain.data.copies import count_shared, originals
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.rows import read_pairs


def check_data(data: str | os.PathLike[str], val: str | os.PathLike[str] | None = None, **reading: Any) -> dict:
    """Decode every image. `problems` lists what training would skip, and images shared with `val`."""
    config, skips = validate(ReadConfig, reading), Skips(quiet=True)
    pairs = read_pairs(as_source(data), config, skips)
    val_images = read_pairs(as_source(val), config, skips).images if val else []
    first = originals(pairs.images + val_images, skips)
    for problem in decoding_problems(list(first)):
        skips.add(problem)
    problems = list(skips.lost)
    if skips.empty_rows:
        problems.append(f"{skips.empty_rows} rows have an empty caption or image")
    found = [first[image] for image in pairs.images if image in first]
    if shared := count_shared(first, pairs.images, val_images):
        problems.append(f"{shared} validation images are also in the training set")
    uses = np.bincount(pairs.rows[:, 1])
    words = [len(text.split()) for text in pairs.texts]
    return {
        "pairs": len(pairs),
        "images": len(pairs.images),
        "texts": len(pairs.texts),
        "unreadable_images": skips.count,
        "empty_rows": skips.empty_rows,
        "copied_images": len(found) - len(set(found)),
        "repeated_rows": len(pairs) - len(np.unique(pairs.rows, axis=0)),
        "commonest_text": pairs.texts[uses.argmax()],
        "commonest_text_rows": int(uses.max()),
        "median_words": float(np.median(words)),
        "most_words": max(words),
        "problems": problems,
    }
