"""Answer for each of some images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from queuepretrain.commands.load import load
from queuepretrain.config.schema import Precision
from queuepretrain.data.images import find_images
from queuepretrain.errors import UserError

PathLike = str | os.PathLike[str]


def predict(
    run: PathLike,
    images: PathLike | Sequence[PathLike],
    labels: Sequence[str] | None = None,
    templates: Sequence[str] | None = None,
    device: str = "auto",
    precision: Precision = "fp32",
) -> list[dict[str, Any]]:
    """One result for each image file, in order; a folder stands for the images in it."""
    files = [str(file) for path in _paths(images) for file in (find_images(path) if path.is_dir() else [path])]
    if not files:
        raise UserError("no images were found")
    if not labels:
        raise UserError("a pretrained model chooses among labels that you give: add --labels cat dog")
    from queuepretrain.inference.zero_shot import classify

    results = classify(load(run, device, precision), files, list(dict.fromkeys(labels)), templates)
    return [{"image": file, **result} for file, result in zip(files, results, strict=True)]


def _paths(images: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(images)] if isinstance(images, str | os.PathLike) else [Path(image) for image in images]
