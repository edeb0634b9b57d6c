"""Embed a data set's images and texts."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from queuepretrain.commands.load import load_embedder
from queuepretrain.config.data import ReadConfig, as_source
from queuepretrain.config.loader import validate
from queuepretrain.config.schema import InferencePrecision
from queuepretrain.data.pairs import distinct
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.base import Rows
from queuepretrain.data.sources.captions import read_rows
from queuepretrain.errors import ImageError, UserError
from queuepretrain.inference.search import saved

if TYPE_CHECKING:
    from queuepretrain.inference.embedder import Embedder

log = logging.getLogger(__name__)

BLANK = "(a blank image cell)"


def embed(
    run: str | os.PathLike[str],
    data: object,
    out: str | os.PathLike[str] | None = None,
    keep_going: bool = False,
    device: str = "auto",
    precision: InferencePrecision = "fp32",
    **reading: Any,
) -> dict[str, np.ndarray]:
    """Arrays `image` and `text` with a unit vector for each row, in order, and `path`.

    `out` saves them as .npz, or as .parquet with the table's other columns. An unreadable image is an error; with
    `keep_going`, its row is NaN.
    """
    target = None if out is None else Path(out)
    if target:
        saved.check_target(target)
    source, skips = as_source(data), Skips()
    rows = read_rows(
        source, validate(ReadConfig, reading), skips, with_columns=bool(target and saved.is_parquet(target))
    )
    if skips.count and not keep_going:
        raise UserError(f"{next(iter(skips.lost))}. --keep-going embeds the rest")
    images, texts = rows.images, rows.texts
    if not images and not texts:
        raise UserError(f"{source} has no rows")
    skips.report(f"{len(rows)} rows")
    model, arrays = load_embedder(run, device, precision), {}
    if images:
        arrays["image"] = _image_vectors(model, rows, skips, keep_going)
        arrays["path"] = np.array([str(image) for image in images])
    if texts and (model.reads_text or not images):
        if "" in texts:
            log.warning("%d rows have an empty caption; they get the empty text's vector", texts.count(""))
        arrays["text"] = model.encode_texts(texts).numpy()
    if "record" in rows.cells:
        arrays["record"] = np.array(rows.cells["record"])
    if target:
        saved.write(target, arrays, rows, saved.model_fingerprint(model))
    return arrays


def _image_vectors(model: "Embedder", rows: Rows, skips: Skips, keep_going: bool) -> np.ndarray:
    """A row with nothing in it gets NaN, whatever `keep_going`: it only keeps the later ones in their places."""
    images = rows.cells["image"]
    is_used = np.array([bool(image or text) for image, text in zip(images, rows.texts or images, strict=True)])
    if not is_used.all():
        log.warning("%d rows are empty; their image vectors are NaN", (~is_used).sum())
    unique, places = distinct(image or BLANK for image, used in zip(images, is_used, strict=True) if used)
    try:
        found = model.encode_images(unique, (lambda _, problem: skips.add(problem)) if keep_going else None).numpy()
    except ImageError as error:
        raise ImageError(f"{error}. With --keep-going, unreadable images get rows of NaN") from None
    if is_used.all():
        return found[places]
    vectors = np.full((len(images), model.dim), np.nan, np.float32)
    vectors[is_used] = found[places]
    return vectors
