"""Every setting, with its default and meaning. docs/settings.md is generated from this file."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_QUEUE_SIZE = 4_194_304


def _typed(value: Any) -> Any:
    """Settings arrive as text, and another library's options have no schema to give them a type."""
    match value:
        case dict():
            return {key: _typed(item) for key, item in value.items()}
        case list():
            return [_typed(item) for item in value]
        case str() if value:
            for parse in (int, float, yaml.safe_load):
                with suppress(ValueError, yaml.YAMLError):
                    return parse(value)
    return value


def _absolute(path: Path) -> Path:
    return path.expanduser().resolve()


def _blocks(value: Any) -> Any:
    return {"true": "all", "false": 0}.get(str(value).lower(), value)


Options = Annotated[dict[str, Any], BeforeValidator(_typed)]
Location = Annotated[Path, AfterValidator(_absolute)]
Freeze = Annotated[Annotated[int, Field(ge=0)] | Literal["all"], BeforeValidator(_blocks)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True)


class ReadConfig(Section):
    image_column: str | None = None
    """The table's column of image paths, if it has no usual name."""
    text_column: str | None = None
    """The table's column of captions, if it has no usual name."""
    label_column: str | None = None
    """The table's column of class labels, if it has no usual name."""
    encoding: str = "utf-8"
    """Encoding of tables and caption files."""
    image_root: Location | None = None
    """The folder that relative image paths start from. Default: the table's folder."""
    max_skipped: float = Field(default=0.1, ge=0, le=1)
    """Stop when more than this share of the images is unreadable. One bad image is always let through."""


class DataConfig(ReadConfig):
    train: Location | None = None
    """The training set. Required."""
    val: Location | None = None
    """The validation set. Default: a slice held out of `data.train`."""
    holdout: float = Field(default=0.05, ge=0, le=0.5)
    """Without `data.val`, the share of images held out, at most 1,000. 0 turns validation off."""
    workers: int | None = Field(default=None, ge=0)
    """Loader processes. Default: none on a CPU, up to 8 beside a GPU."""
    cache_mb: int = Field(default=2048, ge=0)
    """Memory for decoded images, and again for a frozen tower's features."""


class TowerConfig(Section):
    pretrained: bool = True
    """Start from the published weights; false starts from random ones."""
    options: Options = {}
    """Changes to the architecture, passed to timm or to the transformers config."""
    freeze: Freeze = 0
    """Freeze the embeddings and this many blocks above them, or `all`. The projection always trains."""
    lr: float | None = Field(default=None, gt=0)
    """This tower's peak learning rate. Default: `train.lr`."""


class ImageConfig(TowerConfig):
    model: str = "deit_small_distilled_patch16_224.fb_in1k"
    """A timm name, a hub repository or a timm folder."""
    size: int = Field(default=224, ge=16, le=2048)
    """Images are resized to this many pixels a side."""
    min_crop: float = Field(default=1.0, gt=0, le=1)
    """Training crops keep between this share of the area and all of it. 1 turns cropping off."""
    flip: bool = False
    """Mirror half of the training images. Off, because captions may say left or right."""
    patch_drop: float = Field(default=0.0, ge=0, lt=1)
    """Share of a ViT's patches left out in training."""


class TextConfig(TowerConfig):
    model: str = "FacebookAI/roberta-base"
    """A hub name or a transformers folder, with its tokenizer."""
    max_tokens: int = Field(default=64, ge=3)
    """Longer texts are cut."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout inside the tower."""
    word_lr: float | None = Field(default=None, gt=0)
    """Peak learning rate of the word table's rows. Default: the tower's."""


class QueueConfig(Section):
    size: int | None = Field(default=None, ge=0, le=MAX_QUEUE_SIZE)
    """Pairs kept as negatives; 0 is in-batch InfoNCE. Default: from the size of the data."""
    method: Literal["corrected", "plain", "momentum"] = "corrected"
    """How the queue enters the gradient."""
    alpha: float = Field(default=1.0, ge=0)
    """`corrected`: the weight of what the queue teaches beyond the batch."""
    agreement: float = Field(default=1.0, ge=0)
    """`corrected`: how hard an image and its text are pushed to rank the queued pairs alike."""
    momentum: float = Field(default=0.99, ge=0, lt=1)
    """`momentum`: the decay of the averaged towers."""


class LossConfig(Section):
    temperature: float = Field(default=0.1, ge=0.01, le=1)
    """Similarities are divided by this."""
    learn_temperature: bool = False
    """Learn it from the batch's own pairs."""
    decoupled: bool = False
    """Leave the partner out of the denominator (decoupled contrastive loss)."""


class LoopConfig(Section):
    batch_size: int = Field(default=32, ge=1)
    """Samples a step."""
    steps: int | None = Field(default=None, ge=1)
    """Length of the run. Setting one of `steps` and `epochs` clears a preset's other."""
    epochs: float | None = Field(default=None, gt=0)
    """Length of the run in passes over the data."""
    lr: float = Field(default=1e-4, gt=0)
    """Peak learning rate."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """The rule for the blocks' matrices. All else uses AdamW, and the word table a row-wise rule."""
    weight_decay: float = Field(default=0.1, ge=0)
    """Decoupled decay of matrices."""
    warmup: float = Field(default=0.1, ge=0, lt=1)
    """Share of the run over which the rate rises. It then falls in a straight line to zero."""
    clip: float = Field(default=1.0, gt=0)
    """Largest gradient norm."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Decides the starting weights, the order of the data and every random draw."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one."""
    devices: int = Field(default=1, ge=1, le=1)
    """Training uses one device."""
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware has it, else fp16 with loss scaling on a GPU and fp32 on a CPU."""
    checkpoint_activations: bool = False
    """Recompute each block in the backward pass: less memory, about a third more arithmetic."""
    validate_every: int | None = Field(default=None, ge=1)
    """Steps between validations. Default: a quarter of the run, between 250 and 2,000."""
    checkpoint_every: int | None = Field(default=None, ge=1)
    """Steps between checkpoints. Default: by the clock, each minute or 50 times as long as a save takes."""
    log_every: int = Field(default=20, ge=1)
    """Steps between lines of `metrics.jsonl`."""


class TrainConfig(LoopConfig):
    chunk_size: int | None = Field(default=None, ge=1)
    """Exact gradient caching: encode the batch twice, this many pairs at a time."""
    memory_gb: float | None = Field(default=None, gt=0)
    """Use the largest batch that fits this much GPU memory, in place of `train.batch_size`."""
    compile: bool = False
    """Run the towers through `torch.compile`, with CUDA graphs on a GPU."""
    closed_form_pairs: int = Field(default=8192, ge=0)
    """With two pretrained towers, fit both projections on this many pairs before step 1. 0 turns it off."""


class RunConfig(Section):
    out: Location | None = None
    """The run folder. Required."""


class PretrainConfig(RunConfig):
    embed_dim: int = Field(default=256, ge=2, le=8192)
    """Length of an embedding."""
    data: DataConfig = Field(default_factory=DataConfig)
    image: ImageConfig = Field(default_factory=ImageConfig)
    text: TextConfig = Field(default_factory=TextConfig)
    queue: QueueConfig = Field(default_factory=QueueConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)

    @model_validator(mode="after")
    def _has_negatives(self) -> "PretrainConfig":
        if self.train.batch_size < 2:
            raise ValueError("train.batch_size must be at least 2: a pair needs a fresh negative")
        return self
