"""Answer for each of some images."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from queuepretrain.commands.load import load
from queuepretrain.config.schema import InferencePrecision
from queuepretrain.data.clips import is_clip
from queuepretrain.data.layout.walk import find_images
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError
from queuepretrain.models.description import Description, FinetunedDescription

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def predict(
    run: PathLike,
    images: PathLike | Sequence[PathLike],
    labels: Sequence[str] | None = None,
    templates: Sequence[str] | None = None,
    draw: PathLike | None = None,
    min_score: float | None = None,
    device: str = "auto",
    precision: InferencePrecision = "fp32",
    question: str | None = None,
    **generation: Any,
) -> list[dict[str, Any]]:
    """One result, fit for JSON, for each image or clip, in order. `generation` holds `Captioner.caption`'s options.

    `min_score` is the threshold for boxes and for `multilabel`'s labels. By default it is the model's own.
    """
    try:
        paths = [Path(images)] if isinstance(images, str | os.PathLike) else [Path(image) for image in images]
    except TypeError:
        raise UserError("predict takes paths. For pictures in memory, use the methods of qp.load(run)") from None
    from queuepretrain.inference.answers import answers
    from queuepretrain.inference.drawing import draw_prediction, picture_names

    model = load(run, device, precision)
    files = [str(file) for path in paths for file in _inputs(path, model.folder.description)]
    if not files:
        raise UserError("no images were found")
    described = model.folder.description
    classes = described.classes if isinstance(described, FinetunedDescription) else []
    with_masks = isinstance(described, FinetunedDescription) and described.mask_values is not None
    pictures = picture_names(files, Path(draw).expanduser(), with_masks) if draw else None
    results = []
    for row, answer in enumerate(answers(model, files, labels, templates, question, min_score, **generation)):
        if pictures:
            draw_prediction(files[row], answer, classes, pictures[row])
            answer["picture"] = str(pictures[row])
        answer.pop("mask", None)
        results.append({"image": files[row], **answer})
    return results


def _inputs(path: Path, description: Description) -> list[Path]:
    """A folder stands for the files in it. To a model of clips, a folder of stills is one clip."""
    if not path.is_dir():
        return [path]
    from queuepretrain.tasks.choice import task_named

    takes_clips = description.task == "retrieval" or task_named(description.task).takes_clips
    skips = Skips()
    files = find_images(path, videos=takes_clips, skips=skips)
    for remark in skips.remarks():
        log.warning("%s: %s", path, remark)
    if description.image.frames > 1:
        return list(dict.fromkeys(file if is_clip(file) else file.parent for file in files))
    return files
