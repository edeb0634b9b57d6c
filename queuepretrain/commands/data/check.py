"""Report what training would read from a data set, and what is wrong with it."""

import re
from typing import Any

import numpy as np

from queuepretrain.config.data import Data, ReadConfig, as_source
from queuepretrain.config.finetuning import AnnotatedDataConfig
from queuepretrain.config.loader import validate
from queuepretrain.config.names import TaskName
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.clips import decoding_problems
from queuepretrain.data.fingerprints import Fingerprints
from queuepretrain.data.pairs import Pairs, taken
from queuepretrain.data.pretraining.sets import read_for_training
from queuepretrain.data.skips import Skips

WORD_OR_MARK = re.compile(r"\w+|[^\w\s]+")  # each is at least one token


def check_data(data: object, val: object = None, task: TaskName | None = None, **reading: Any) -> dict[str, Any]:
    """Decode every image. `problems` lists what training would skip, and images shared with the validation set."""
    if task:
        from queuepretrain.tasks.check import check_annotated

        sets = {"train": as_source(data), "val": None if val is None else as_source(val)}
        return check_annotated(task, validate(AnnotatedDataConfig, reading | sets))
    return _check_pairs(as_source(data), None if val is None else as_source(val), validate(ReadConfig, reading))


def _check_pairs(data: Data, val_data: Data | None, config: ReadConfig) -> dict[str, Any]:
    skips = Skips(quiet=True)
    train, val = read_for_training(data, val_data, config, skips)
    images = train.images + (val.images if val else [])
    found, count = Fingerprints.of(images, skips), len(train.images)
    for problem in decoding_problems(taken(images, np.flatnonzero(found.readable))):
        skips.add(problem)
    problems = list(skips.lost)
    if skips.empty_rows:
        problems.append(f"{skips.empty_rows} rows have an empty caption or image")
    if shared := found.count_shared(count):
        problems.append(f"{shared} validation images are also in the training set")
    originals = found.first[:count][found.readable[:count]]
    facts = {
        "layout": " and ".join(skips.layouts),
        "pairs": len(train),
        "images": count,
        "texts": len(train.texts),
        "val_pairs": len(val or ()),
        "val_images": len(val.images) if val else 0,
        "unreadable_images": skips.count,
        "empty_rows": skips.empty_rows,
        "copied_images": len(originals) - len(np.unique(originals)),
        "repeated_rows": len(train) - len(np.unique(train.rows, axis=0)),
    }
    facts |= _about_captions(train or val or train, skips)
    return facts | {"left_out": skips.omissions(), "notes": skips.notes, "problems": problems}


def _about_captions(pairs: Pairs, skips: Skips) -> dict[str, Any]:
    uses = np.bincount(pairs.rows[:, 1])
    words = [len(text.split()) for text in pairs.texts]
    limit = PretrainConfig().text.max_tokens
    is_long = [len(text) > limit and len(WORD_OR_MARK.findall(text)) > limit - 2 for text in pairs.texts]
    cut = float(uses[is_long].sum() / len(pairs))
    if cut:
        skips.note(f"at least {cut:.1%} of the captions would be cut at text.max_tokens={limit}")
    return {
        "commonest_text": pairs.texts[uses.argmax()],
        "commonest_text_rows": int(uses.max()),
        "median_words": float(np.median(words)),
        "most_words": max(words),
        "cut_captions": cut,
    }
