"""What `model.json` holds: enough to rebuild a model offline. No torch."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from queuepretrain.config.names import TaskName
from queuepretrain.config.preprocessing import WHOLE_PICTURE, Preprocessing

CLIP_TEXT, SIGLIP_TEXT = "clip_text_model", "siglip_text_model"  # transformers' model types
Pooling = Literal["mean", "first", "last", "max"]  # over a text's tokens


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
    preprocessing: Preprocessing = WHOLE_PICTURE


class TextDescription(Described):
    config: dict[str, Any]  # transformers' own
    max_tokens: int
    base: str | None = None
    pooling: Pooling = "mean"
    prefix: str = ""  # what its tokenizer puts ahead of every text

    @property
    def model_type(self) -> str:
        return self.config["model_type"]


class CaptionDescription(Described):
    layers: int  # that read the image
    vocabulary: int


class DualEncoderDescription(Described):
    task: Literal["retrieval"] = "retrieval"
    embed_dim: int
    image: ImageDescription
    text: TextDescription
    temperature: float = 1.0
    bias: float | None = None  # of a sigmoid loss: a pair matches with chance sigmoid(similarity / temperature + bias)
    images_only: bool = False  # trained with no text, so the text tower has not followed the image tower


class CoCaDescription(DualEncoderDescription):
    caption: CaptionDescription


class FinetunedDescription(Described):
    task: TaskName
    image: ImageDescription
    classes: list[str]
    pooler: Literal["encoder", "attention"] = "encoder"
    has_neck: bool = False  # the detectors and segmenters of format 1 have other heads, which read one feature map
    max_detections: int = 100  # in an image, or in a tile
    min_score: float | None = None  # the threshold that was best on the validation data
    tile: int | None = None  # the px of a photo that the input's long side covers; None for the whole photo
    mask_values: list[int] | None = None  # each class's value in mask files
    ignore_index: int | None = None
    text: TextDescription | None = None  # with `caption`, the CoCa layers that answer questions
    caption: CaptionDescription | None = None


Description = DualEncoderDescription | FinetunedDescription


def format_version(description: Description) -> int:
    """The oldest format that holds `description`. Readers of format 1 squash every image and average every text."""
    pools_by_mean = description.text is None or description.text.pooling == "mean"
    if isinstance(description, FinetunedDescription) and (
        description.has_neck or description.tile or description.task == "multilabel"
    ):
        return 2
    return 1 if pools_by_mean and description.image.preprocessing == WHOLE_PICTURE else 2


def parse_description(stored: dict[str, Any]) -> Description:
    if stored["task"] != "retrieval":
        return FinetunedDescription.model_validate(stored)
    return (CoCaDescription if "caption" in stored else DualEncoderDescription).model_validate(stored)
