"""Embed a table's or a folder's images and texts."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from queuepretrain.commands.load import load_embedder
from queuepretrain.config.data import ReadConfig, as_source
from queuepretrain.config.loader import validate
from queuepretrain.config.schema import Precision
from queuepretrain.data.pairs import distinct
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.rows import read_rows
from queuepretrain.errors import ImageError, UserError
from queuepretrain.files import atomic

log = logging.getLogger(__name__)


def embed(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    keep_going: bool = False,
    device: str = "auto",
    precision: Precision = "fp32",
    **reading: Any,
) -> dict[str, np.ndarray]:
    """Arrays `image` and `text` with a unit vector for each row, in order, and `path`. `out` saves them as .npz.

    An unreadable image is an error; with `keep_going`, its row is NaN.
    """
    if out is not None and (Path(out).is_dir() or (Path(out).exists() and Path(out).suffix != ".npz")):
        raise UserError(f"{out} exists and is not an .npz file: choose another name")
    skips = Skips()
    images, texts = read_rows(as_source(data), validate(ReadConfig, reading), skips, need_both=False)
    if skips.count and not keep_going:
        raise UserError(f"{next(iter(skips.lost))}. --keep-going embeds the rest")
    if not images and not texts:
        raise UserError(f"{data} has no rows")
    model, arrays = load_embedder(run, device, precision), {}
    if images:
        unique, places = distinct(image or "(a blank image cell)" for image in images)
        on_error = (lambda row, problem: skips.add(problem)) if keep_going else None
        try:
            arrays["image"] = model.encode_images(unique, on_error).numpy()[places]
        except ImageError as error:
            raise ImageError(f"{error}. With --keep-going, unreadable images get rows of NaN") from None
        arrays["path"] = np.array([str(image) for image in images])
    if texts and (model.reads_text or not images):
        if "" in texts:
            log.warning("%d rows have an empty caption; they get the empty text's vector", texts.count(""))
        arrays["text"] = model.encode_texts(texts).numpy()
    if out is not None:
        with atomic(Path(out)) as path, path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    return arrays
