"""Answer for each of some images."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from queuepretrain.commands.load import load
from queuepretrain.config.finetuning import DEFAULT_MIN_SCORE
from queuepretrain.config.schema import Precision
from queuepretrain.data.clips import is_clip
from queuepretrain.data.images import find_images
from queuepretrain.errors import UserError
from queuepretrain.models.description import Description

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
    question: str | None = None,
    **generation: Any,
) -> list[dict[str, Any]]:
    """One result, fit for JSON, for each image or clip, in order. `generation` holds `Captioner.caption`'s options."""
    paths = [Path(images)] if isinstance(images, str | os.PathLike) else [Path(image) for image in images]
    from queuepretrain.inference.answers import answers
    from queuepretrain.inference.drawing import draw_prediction

    model = load(run, device, precision)
    files = [str(file) for path in paths for file in _inputs(path, model.folder.description)]
    if not files:
        raise UserError("no images were found")
    pictures, results = _picture_names(files, Path(draw)) if draw else None, []
    for row, answer in enumerate(answers(model, files, labels, templates, question, min_score, **generation)):
        result = {"image": files[row], **answer}
        if pictures:
            draw_prediction(files[row], result, getattr(model, "classes", []), pictures[row])
            result["picture"] = str(pictures[row])
        result.pop("mask", None)
        results.append(result)
    return results


def _inputs(path: Path, description: Description) -> list[Path]:
    """A folder stands for the files in it. To a model of clips, a folder of stills is one clip."""
    if not path.is_dir():
        return [path]
    from queuepretrain.tasks.choice import task_named

    takes_clips = description.task == "retrieval" or task_named(description.task).takes_clips
    files = find_images(path, videos=takes_clips)
    if description.image.frames > 1:
        return list(dict.fromkeys(file if is_clip(file) else file.parent for file in files))
    return files


def _picture_names(files: list[str], folder: Path) -> list[Path]:
    if folder.resolve() in {Path(file).resolve().parent for file in files}:
        raise UserError(f"--draw {folder} holds input images, which could be overwritten: choose another folder")
    stems = [Path(file).stem for file in files]
    uses = Counter(stem.casefold() for stem in stems)
    return [folder / (f"{s}.png" if uses[s.casefold()] == 1 else f"{s}.{row}.png") for row, s in enumerate(stems)]
