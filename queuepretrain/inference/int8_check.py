"""What an int8 ONNX export loses: its recall beside its source's, on the same pairs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from queuepretrain.data.pairs import Pairs
from queuepretrain.errors import UserError
from queuepretrain.extras import require
from queuepretrain.inference.embedder import Embedder
from queuepretrain.metrics.retrieval import retrieval_scores

MAX_IMAGES, MAX_PAIRS = 1000, 5000
TEXTS_A_BATCH = 32


class Int8Report(TypedDict):
    """Recalls are in %, and cosines are between the export's vectors and the source's."""

    checked_on: str
    images: int
    texts: int
    mean_recall_fp32: float
    mean_recall_int8: float
    recall_lost: float
    mean_cosine: float
    lowest_cosine: float


def int8_report(model: Embedder, folder: Path, pairs: Pairs, checked_on: str) -> Int8Report:
    pairs = _sample(pairs)
    images, readable = _image_vectors(model, _session(folder / "image.onnx"), pairs)
    texts = torch.stack([model.encode_texts(pairs.texts), _text_vectors(model, _session(folder / "text.onnx"), pairs)])
    rows = torch.from_numpy(pairs.rows)
    rows = rows[readable[rows[:, 0]]]
    if len(rows[:, 0].unique()) < 2:
        raise UserError(f"recall needs at least two readable images, which {checked_on} does not have")
    cosines = torch.cat([images[:, readable], texts], dim=1).prod(0).sum(1)
    if not cosines.isfinite().all():
        raise UserError("the int8 graphs give vectors that are not numbers; nothing was written")
    before, after = (retrieval_scores(images[kind], texts[kind], rows)["mean_recall"] for kind in range(2))
    return {
        "checked_on": checked_on,
        "images": int(readable.sum()),
        "texts": len(rows[:, 1].unique()),
        "mean_recall_fp32": before,
        "mean_recall_int8": after,
        "recall_lost": before - after,
        "mean_cosine": cosines.mean().item(),
        "lowest_cosine": cosines.min().item(),
    }


def in_words(report: Int8Report) -> str:
    return (
        f"With int8, mean recall goes from {report['mean_recall_fp32']:.1f} to {report['mean_recall_int8']:.1f} "
        f"on {report['checked_on']} ({report['images']} images, {report['texts']} texts). Its vectors have a cosine "
        f"of {report['mean_cosine']:.4f} with the source's, and at worst {report['lowest_cosine']:.4f}."
    )


def text_inputs(model: Embedder, texts: Sequence[str]) -> dict[str, np.ndarray]:
    batch = model.tokenizer(texts)
    return {"input_ids": batch.tokens.numpy(), "attention_mask": batch.mask.long().numpy()}


def _sample(pairs: Pairs) -> Pairs:
    """A large set gives the same random images each time."""
    chance = np.random.default_rng(0)
    pairs = pairs.select((chance.permutation(len(pairs.images)) < MAX_IMAGES)[pairs.rows[:, 0]])
    return pairs.select(chance.permutation(len(pairs)) < MAX_PAIRS)


def _session(graph: Path) -> Any:
    return require("onnxruntime", "onnx").InferenceSession(graph, providers=["CPUExecutionProvider"])


def _image_vectors(model: Embedder, session: Any, pairs: Pairs) -> tuple[Tensor, Tensor]:
    """[2, images, D], the source's and then the export's; and flags on the images that could be read."""
    vectors, readable = torch.zeros(2, len(pairs.images), model.dim), torch.zeros(len(pairs.images), dtype=torch.bool)
    tower = model.image_tower
    for rows, pixels in model.pixel_batches(pairs.images, on_error=lambda row, problem: None):
        pixels = pixels[:, : 3 * tower.frames]  # the graph of a model of stills takes one frame of a clip
        with model.inference():
            vectors[0, rows] = tower(pixels)
        vectors[1, rows] = torch.from_numpy(session.run(None, {"pixels": pixels.float().numpy()})[0])
        readable[rows] = True
    return vectors, readable


def _text_vectors(model: Embedder, session: Any, pairs: Pairs) -> Tensor:
    parts = []
    for start in range(0, len(pairs.texts), TEXTS_A_BATCH):
        inputs = text_inputs(model, pairs.texts[start : start + TEXTS_A_BATCH])
        parts.append(torch.from_numpy(session.run(None, inputs)[0]))
    return torch.cat(parts)
