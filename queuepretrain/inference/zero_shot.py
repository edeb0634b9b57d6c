"""Classification by the similarity of an image to its classes' names."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from queuepretrain.errors import UserError
from queuepretrain.inference.embedder import Embedder
from queuepretrain.inference.loaded import LoadedModel

TEXT_START_NORM = 1.0
TEMPLATES = ("{}", "a photo of {}", "a photo of a {}")


def check_templates(templates: Sequence[str]) -> None:
    for template in templates:
        if "{}" not in template:
            raise UserError(f"the template '{template}' needs {{}} where the class name goes")


def class_vectors(model: Embedder, names: Sequence[str], templates: Sequence[str] | None = None) -> Tensor:
    """[classes, D]: the mean embedding of each name over the prompt templates."""
    templates = templates or TEMPLATES
    check_templates(templates)
    prompts = [template.replace("{}", name.replace("_", " ")) for name in names for template in templates]
    return functional.normalize(model.encode_texts(prompts).view(len(names), len(templates), -1).mean(1), dim=1)


def as_linear_layer(model: LoadedModel, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """A weight and bias on pooled image features that pick the class that `classify` picks."""
    if not isinstance(model, Embedder) or model.writes_captions:
        raise UserError("head.from_text needs texts matched to the encoder's own pooling: init must be a dual encoder")
    projection, classes = model.image_tower.projection, class_vectors(model, names)
    weight = (classes - classes.mean(0)) @ projection.weight.detach()
    weight *= TEXT_START_NORM / weight.norm(dim=1).mean().clamp(min=1e-12)
    return weight, -weight @ projection.center


def classify(
    model: Embedder, images: Sequence[Any], names: Sequence[str], templates: Sequence[str] | None = None
) -> list[dict[str, Any]]:
    classes = class_vectors(model, names, templates)
    return ranked_labels((model.encode_images(images) @ classes.T / model.temperature).softmax(1), names)


def ranked_labels(probabilities: Tensor, names: Sequence[str]) -> list[dict[str, Any]]:
    """For each row: the best `label`, its `score`, and all `scores`, best first."""
    ranked = [sorted(zip(names, row, strict=True), key=lambda item: -item[1]) for row in probabilities.tolist()]
    return [{"label": row[0][0], "score": row[0][1], "scores": dict(row)} for row in ranked]
