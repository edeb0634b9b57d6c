"""What `model.json` holds: enough to rebuild a model offline. No torch."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from queuepretrain.config.finetuning import TaskName


class Described(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def changed(self, **fields: Any) -> Self:
        return self.model_validate(dict(self) | fields)


class ImageDescription(Described):
    architecture: str  # a timm name
    options: dict[str, Any]
    size: tuple[int, int]  # height, width
    mean: list[float]
    std: list[float]
    base: str | None = None  # the published model that it began as
    frames: int = 1
    queries: int = 0  # of CoCa's first pooler


class TextDescription(Described):
    config: dict[str, Any]  # transformers' own
    max_tokens: int
    base: str | None = None


class CaptionDescription(Described):
    layers: int  # that read the image
    vocabulary: int


class DualEncoderDescription(Described):
    task: Literal["retrieval"] = "retrieval"
    embed_dim: int
    image: ImageDescription
    text: TextDescription
    temperature: float = 1.0
    images_only: bool = False  # trained with no text, so the text tower has not followed the image tower


class CoCaDescription(DualEncoderDescription):
    caption: CaptionDescription


class FinetunedDescription(Described):
    task: TaskName
    image: ImageDescription
    classes: list[str]
    pooler: Literal["encoder", "attention"] = "encoder"
    max_detections: int = 100
    mask_values: list[int] | None = None  # each class's value in mask files
    ignore_index: int | None = None
    text: TextDescription | None = None  # with `caption`, the CoCa layers that answer questions
    caption: CaptionDescription | None = None


Description = DualEncoderDescription | FinetunedDescription


def parse_description(stored: dict[str, Any]) -> Description:
    if stored["task"] != "retrieval":
        return FinetunedDescription.model_validate(stored)
    return (CoCaDescription if "caption" in stored else DualEncoderDescription).model_validate(stored)
