"""The settings of `finetune`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from queuepretrain.config.access import Open
from queuepretrain.config.data import DataConfig
from queuepretrain.config.names import TaskName
from queuepretrain.config.schema import Freeze, LoopConfig, Options, RunConfig, Section

Side = Annotated[int, Field(ge=16, le=2048)]

IGNORED = 255  # in masks of class indices: a pixel that is neither learned nor scored
DEFAULT_ENCODER = "deit_small_distilled_patch16_224"
DEFAULT_MIN_SCORE, EVEN_ODDS = 0.4, 0.5  # of a box and of a label, where no validation has chosen a threshold
USUAL_MAX_DETECTIONS = 100  # in an image, as in COCO
SMALLEST_TILE = 32


def _names(value: object) -> object:
    return [name.strip() for name in value.strip("[]").split(",")] if isinstance(value, str) else value


class AnnotatedDataConfig(DataConfig):
    holdout: Open[float] = Field(default=0.1, ge=0, le=0.5)
    """With no other validation set, the share of images held out, at most 1,000. 0 turns validation off."""
    classes: Open[Annotated[list[str] | None, BeforeValidator(_names)]] = None
    """Class names in index order, separated by commas. Default: those in the data."""
    ignore_index: Open[int | None] = Field(default=None, ge=0, le=65535)
    """The mask value that is neither learned nor scored. Default: 255, unless it is a class in the masks."""
    unseen_by: Annotated[list[str] | None, BeforeValidator(_names)] = None
    """Further models, beside `init`, whose training images are never held out. A comparison of starts sets it."""


class EncoderConfig(Section):
    model: str = DEFAULT_ENCODER
    """With `init=random`, the timm architecture. Any other `init` decides it."""
    options: Options = {}
    """With `init=random` or a timm name, changes to the architecture."""
    size: Open[Side | None] = None
    """A square input. Default: the encoder's own for classification; else the data's shape, 256 to 512 px long."""
    height: Open[Side | None] = None
    """With `image.width`, an input that is not square."""
    width: Open[Side | None] = None
    """See `image.height`."""
    tile: Open[int | None] = Field(default=None, ge=0, le=16384)
    """Boxes and masks: work on tiles this many of the photo's px long. 0 is off. Default: on if objects are small."""
    freeze: Open[Freeze] = 0
    """Freeze the embeddings and this many blocks above them, or `all`."""
    min_crop: Open[float | None] = Field(default=None, gt=0, le=1)
    """Crops keep at least this share of the area. Default: 0.5; boxes 0.7; 1 (off) for `multilabel`, `vqa`, tiles."""
    flip: Open[bool | None] = None
    """Mirror half of the training images. Default: on, but for clips and `vqa`, where left and right matter."""
    frames: Open[int | None] = Field(default=None, ge=1, le=64)
    """Labels and `vqa`: frames taken from each clip. Default: 4 if most of the set is clips, else 1."""

    @property
    def typed_size(self) -> tuple[int, int] | None:
        """Height and width, if the settings give them."""
        if self.height and self.width:
            return self.height, self.width
        return (self.size, self.size) if self.size else None


class HeadConfig(Section):
    pooler: Open[Literal["encoder", "attention"]] = "encoder"
    """Labels: the encoder's own pooling, or a new attentional pooler over its patches."""
    from_text: Open[bool] = False
    """Classification: start from the class names' text embeddings. `init` must be a pretraining run."""
    lr: Open[float] = Field(default=2e-3, gt=0)
    """The head's peak learning rate. Default: 0.002, and 0.005 for boxes and masks."""


class FinetuneLoopConfig(LoopConfig):
    lr: Open[float] = Field(default=3e-4, gt=0)
    """Peak learning rate of the encoder's top layer."""
    layer_decay: Open[float] = Field(default=0.85, gt=0, le=1)
    """Each layer's learning rate is this times the next one's. Default: 0.85, and 1 with `init=random`."""
    keep: Open[Literal["best", "last"]] = "best"
    """The finished model: that of the best validation score, or the last step's."""


class FinetuneConfig(RunConfig):
    task: Open[TaskName]
    """What to learn. Required."""
    init: str
    """A run or model folder, an export, a timm name, or `random`. Required. `A,B` compares several."""
    data: AnnotatedDataConfig = Field(default_factory=AnnotatedDataConfig)
    image: EncoderConfig = Field(default_factory=EncoderConfig)
    head: HeadConfig = Field(default_factory=HeadConfig)
    train: FinetuneLoopConfig = Field(default_factory=FinetuneLoopConfig)

    @model_validator(mode="after")
    def _is_consistent(self) -> "FinetuneConfig":
        image, head = self.image, self.head
        if (image.height is None) != (image.width is None) or (image.size and image.height):
            raise ValueError("set image.size, or both image.height and image.width")
        if image.tile and image.tile < SMALLEST_TILE:
            raise ValueError(f"image.tile is a length of at least {SMALLEST_TILE} px, or 0 for whole photos")
        if head.from_text and head.pooler != "encoder":
            raise ValueError("head.from_text needs head.pooler=encoder, whose features the texts were matched to")
        return self
