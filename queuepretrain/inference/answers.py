"""Any loaded model's answer for each of some images, in a form fit for JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from queuepretrain.data.images import ImageSource
from queuepretrain.errors import UserError
from queuepretrain.inference.drawing import segments_of
from queuepretrain.inference.embedder import Embedder
from queuepretrain.inference.loaded import LoadedModel
from queuepretrain.inference.predictor import Predictor
from queuepretrain.inference.zero_shot import classify


def answers(
    model: LoadedModel,
    images: Sequence[ImageSource],
    labels: Sequence[str] | None = None,
    templates: Sequence[str] | None = None,
    question: str | None = None,
    min_score: float | None = None,
    **generation: Any,
) -> Iterator[dict[str, Any]]:
    """A segmentation's also has its `mask`, an array."""
    captions = isinstance(model, Embedder) and model.writes_captions and not labels
    if generation and not captions:
        raise UserError(f"{min(generation)} is an option of captioning, by a CoCa run with no --labels")
    if question is not None and not (isinstance(model, Predictor) and model.vision_task.takes_question):
        raise UserError("--question needs a model from `finetune task=vqa`")
    if captions:
        yield from ({"caption": caption} for caption in model.caption(images, **generation))
    elif isinstance(model, Embedder):
        if not labels:
            raise UserError("a pretrained model chooses among labels that you give: add --labels cat dog")
        yield from classify(model, images, list(dict.fromkeys(labels)), templates)
    elif isinstance(model, Predictor):
        if labels or templates:
            raise UserError(f"this {model.task} model has its own classes: leave out --labels and --templates")
        for answer in model.stream(images, min_score, question):
            if "mask" in answer:
                answer["segments"] = segments_of(answer["mask"], model.classes, model.description.mask_values or [])
            yield answer
