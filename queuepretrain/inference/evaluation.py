"""Retrieval, caption, zero-shot and image-to-image scores of a loaded encoder on a user's data."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.data.images import ImageSource
from queuepretrain.data.pairs import distinct
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.captions import read_pairs
from queuepretrain.data.sources.labels import Labelled, labelled_columns, single_labels
from queuepretrain.data.sources.recognise import open_source, part_to_score
from queuepretrain.errors import NoCaptionsError, UserError
from queuepretrain.extras import require
from queuepretrain.inference.embedder import Embedder
from queuepretrain.inference.zero_shot import class_vectors
from queuepretrain.metrics.captions import caption_scores
from queuepretrain.metrics.neighbours import neighbour_scores
from queuepretrain.metrics.retrieval import retrieval_scores


def evaluate_embedder(
    model: Embedder, data: Data, config: ReadConfig, templates: Sequence[str] | None, beams: int | None
) -> dict:
    if config.label_column or templates or not model.reads_text:
        return _zero_shot(model, *_read_labelled(data, config), templates)
    skips = Skips(config.max_skipped)
    try:
        pairs = read_pairs(data, config, skips)
    except NoCaptionsError as no_captions:
        try:
            labelled = _read_labelled(data, config)
        except UserError:
            raise no_captions from None
        return _zero_shot(model, *labelled, templates)
    skips.report(f"{len(pairs)} pairs", f"the gallery has {len(pairs.images)} images and {len(pairs.texts)} captions")
    images, readable = encode_readable(model, pairs.images, skips)
    rows = torch.from_numpy(pairs.rows)
    rows = rows[readable[rows[:, 0]]]
    counts = {"images": int(readable.sum()), "texts": len(rows[:, 1].unique()), "skipped_images": skips.count}
    scores = retrieval_scores(images, model.encode_texts(pairs.texts), rows)
    if model.writes_captions:
        references = defaultdict(list)
        for image, text in rows.tolist():
            references[pairs.images[image]].append(pairs.texts[text])
        require("pycocoevalcap", "captions")
        captions = model.caption(list(references), **({"beams": beams} if beams else {}))
        scores |= caption_scores(captions, list(references.values()))
    return scores | counts


def _read_labelled(data: Data, config: ReadConfig) -> tuple[Labelled, Skips]:
    skips = Skips(config.max_skipped)
    return single_labels(part_to_score(open_source(data, config, skips, labelled_columns(config)))), skips


def _zero_shot(model: Embedder, labelled: Labelled, skips: Skips, templates: Sequence[str] | None) -> dict[str, Any]:
    from queuepretrain.metrics.classification import classification_scores  # torchmetrics is slow to import

    images, declared = labelled.images, labelled.classes or []
    names, targets = distinct(declared + labelled.labels)  # a class with no image here is still a wrong answer
    targets = targets[len(declared) :]
    if len(names) < 2:
        raise UserError(f"zero-shot accuracy needs at least two classes, and there is only '{names[0]}'")
    skips.total += len(images) + skips.count
    skips.report(f"{len(images)} images", f"{len(names)} classes")
    classes = class_vectors(model, names, templates) if model.reads_text else None
    vectors, readable = encode_readable(model, images, skips)
    vectors, truths = vectors[readable], torch.from_numpy(targets)[readable]
    scores = {} if classes is None else classification_scores(vectors @ classes.T, truths, names)
    # A table may list an image once for each caption, and it must not be its own neighbour.
    once = np.unique(distinct(images)[1][readable.numpy()], return_index=True)[1]
    scores |= neighbour_scores(vectors[once], truths[once])
    return scores | {"images": int(readable.sum()), "skipped_images": skips.count}


def encode_readable(model: Embedder, images: Sequence[ImageSource], skips: Skips) -> tuple[Tensor, Tensor]:
    """Vectors, and flags on the images that could be read. A model's own NaN is not a skip: it scores as a miss."""
    readable = torch.ones(len(images), dtype=torch.bool)

    def skip(row: int, problem: str) -> None:
        readable[row] = False
        skips.add_all([problem])

    vectors = model.encode_images(images, skip)
    if skips.count >= max(skips.total, 1):
        raise UserError(f"no image can be read. The first: {next(iter(skips.lost))}")
    return vectors, readable
