"""Retrieval and zero-shot scores of a loaded dual encoder on a user's data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from queuepretrain.config.schema import ReadConfig
from queuepretrain.data.images import ImageSource
from queuepretrain.data.labels import read_labelled, split_folder
from queuepretrain.data.pairs import distinct
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources import read_pairs
from queuepretrain.errors import NoCaptionsError, UserError
from queuepretrain.inference.embedder import Embedder
from queuepretrain.inference.zero_shot import class_vectors
from queuepretrain.metrics.retrieval import retrieval_scores


def evaluate_embedder(model: Embedder, data: Path, config: ReadConfig, templates: Sequence[str] | None) -> dict:
    if config.label_column or templates:
        return _zero_shot(model, *read_labelled(split_folder(data, "val"), config), config, templates)
    skips = Skips(config.max_skipped)
    try:
        pairs = read_pairs(data, config, skips)
    except NoCaptionsError as no_captions:
        try:
            labelled = read_labelled(split_folder(data, "val"), config)
        except UserError:
            raise no_captions from None
        return _zero_shot(model, *labelled, config, templates)
    images, readable = _encode_readable(model, pairs.images, skips)
    rows = torch.from_numpy(pairs.rows)
    rows = rows[readable[rows[:, 0]]]
    counts = {"images": int(readable.sum()), "texts": len(rows[:, 1].unique()), "skipped_images": skips.count}
    return retrieval_scores(images, model.encode_texts(pairs.texts), rows) | counts


def _zero_shot(
    model: Embedder, images: list[str], labels: list[str], config: ReadConfig, templates: Sequence[str] | None
) -> dict[str, Any]:
    from queuepretrain.metrics.classification import classification_scores  # torchmetrics is slow to import

    names, targets = distinct(labels)
    if len(names) < 2:
        raise UserError(f"zero-shot accuracy needs at least two classes, and there is only '{names[0]}'")
    classes, skips = class_vectors(model, names, templates), Skips(config.max_skipped, total=len(images))
    vectors, readable = _encode_readable(model, images, skips)
    scores = classification_scores(vectors[readable] @ classes.T, torch.from_numpy(targets)[readable], names)
    return scores | {"images": int(readable.sum()), "skipped_images": skips.count}


def _encode_readable(model: Embedder, images: Sequence[ImageSource], skips: Skips) -> tuple[Tensor, Tensor]:
    """Vectors, and flags on the images that could be read. A model's own NaN is not a skip: it scores as a miss."""
    readable = torch.ones(len(images), dtype=torch.bool)

    def skip(row: int, problem: str) -> None:
        readable[row] = False
        skips.add(problem)
        skips.enforce_limit()

    vectors = model.encode_images(images, skip)
    if not readable.any():
        raise UserError(f"no image can be read. The first: {next(iter(skips.lost))}")
    return vectors, readable
