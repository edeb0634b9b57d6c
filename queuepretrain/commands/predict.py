"""Answer for each of some images."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from queuepretrain.commands.load import load
from queuepretrain.config.finetuning import DEFAULT_MIN_SCORE
from queuepretrain.config.schema import Precision
from queuepretrain.data.images import find_images
from queuepretrain.errors import UserError

PathLike = str | os.PathLike[str]


def predict(
    run: PathLike,
    images: PathLike | Sequence[PathLike],
    labels: Sequence[str] | None = None,
    templates: Sequence[str] | None = None,
    draw: PathLike | None = None,
    min_score: float = DEFAULT_MIN_SCORE,
    device: str = "auto",
    precision: Precision = "fp32",
) -> list[dict[str, Any]]:
    """One result, fit for JSON, for each image file, in order; a folder stands for the images in it."""
    paths = [Path(images)] if isinstance(images, str | os.PathLike) else [Path(image) for image in images]
    files = [str(file) for path in paths for file in (find_images(path) if path.is_dir() else [path])]
    if not files:
        raise UserError("no images were found")
    pictures = _picture_names(files, Path(draw)) if draw else None
    from queuepretrain.inference.drawing import draw_prediction, segments_of
    from queuepretrain.inference.zero_shot import classify

    model = load(run, device, precision)
    if model.task == "retrieval":
        if not labels:
            raise UserError("a pretrained model chooses among labels that you give: add --labels cat dog")
        classes = list(dict.fromkeys(labels))
        answers = classify(model, files, classes, templates)
    elif labels or templates:
        raise UserError(f"this {model.task} model has its own classes: leave out --labels and --templates")
    else:
        classes, answers = model.classes, model.stream(files, min_score)
    results = []
    for row, (file, answer) in enumerate(zip(files, answers, strict=True)):
        result = {"image": file, **answer}
        if "mask" in result:
            result["segments"] = segments_of(result["mask"], classes, model.space.mask_values)
        if pictures:
            draw_prediction(file, result, classes, pictures[row])
            result["picture"] = str(pictures[row])
        result.pop("mask", None)
        results.append(result)
    return results


def _picture_names(files: list[str], folder: Path) -> list[Path]:
    if folder.resolve() in {Path(file).resolve().parent for file in files}:
        raise UserError(f"--draw {folder} holds input images, which could be overwritten: choose another folder")
    stems = [Path(file).stem for file in files]
    uses = Counter(stem.casefold() for stem in stems)
    return [folder / (f"{s}.png" if uses[s.casefold()] == 1 else f"{s}.{row}.png") for row, s in enumerate(stems)]
