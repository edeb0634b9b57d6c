"""Find what is wrong with a data set before training on it."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from queuepretrain.config.loader import validate
from queuepretrain.config.schema import ReadConfig
from queuepretrain.data.copies import originals
from queuepretrain.data.images import open_image
from queuepretrain.data.pairs import ImageFile
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources import read_pairs
from queuepretrain.errors import ImageError

IMAGES_AT_ONCE = 4096


def check_data(data: str | os.PathLike[str], val: str | os.PathLike[str] | None = None, **reading: Any) -> dict:
    """Decode every image. `problems` lists what training would skip, and images shared with `val`."""
    config, skips = validate(ReadConfig, reading), Skips(quiet=True)
    pairs = read_pairs(Path(data), config, skips)
    val_images = read_pairs(Path(val), config, skips).images if val else []
    first = originals(pairs.images + val_images, skips)
    present = list(first)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(present), IMAGES_AT_ONCE):
            for problem in filter(None, pool.map(_decoding_problem, present[start : start + IMAGES_AT_ONCE])):
                skips.add(problem)
    problems = list(skips.lost)
    if skips.empty_rows:
        problems.append(f"{skips.empty_rows} rows have an empty caption or image")
    found = [first[image] for image in pairs.images if image in first]
    if shared := len({first.get(image) for image in val_images}.intersection(found)):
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


def _decoding_problem(image: ImageFile) -> str | None:
    try:
        open_image(image, at_least=1)
    except ImageError as error:
        return str(error)
    return None
