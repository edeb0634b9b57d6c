"""The settings of `pretrain`, for each of its objectives."""

from typing import Literal

from pydantic import Field, model_validator

from queuepretrain.config.access import Open, Uploaded
from queuepretrain.config.data import PairDataConfig
from queuepretrain.config.schema import Freeze, Location, LoopConfig, ModelName, Options, RunConfig, Section

MAX_QUEUE_SIZE = 4_194_304


class TowerConfig(Section):
    pretrained: Open[bool] = True
    """Start from the published weights; false starts from random ones."""
    options: Options = {}
    """Changes to the architecture, passed to timm or to the transformers config."""
    freeze: Open[Freeze] = 0
    """Freeze the embeddings and this many blocks above them, or `all`. The projection always trains."""
    lr: Open[float | None] = Field(default=None, gt=0)
    """This tower's peak learning rate. Default: `train.lr`."""


class ImageConfig(TowerConfig):
    model: str = "deit_small_distilled_patch16_224.fb_in1k"
    """A timm name, a hub repository or a timm folder."""
    size: Open[int] = Field(default=224, ge=16, le=2048)
    """Images are resized to this many pixels a side."""
    min_crop: Open[float] = Field(default=1.0, gt=0, le=1)
    """Training crops keep between this share of the area and all of it. 1 turns cropping off."""
    flip: Open[bool] = False
    """Mirror half of the training images. Off, because captions may say left or right."""
    patch_drop: Open[float] = Field(default=0.0, ge=0, lt=1)
    """Share of a ViT's patches left out in training."""
    frames: Open[int | None] = Field(default=None, ge=1, le=64)
    """Frames taken from each clip. Default: 4 if most of the training set is clips, else 1."""

    @property
    def is_augmented(self) -> bool:
        return self.min_crop < 1 or self.flip


class TextConfig(TowerConfig):
    model: str = "FacebookAI/roberta-base"
    """A hub name or a transformers folder, with its tokenizer."""
    max_tokens: Open[int] = Field(default=64, ge=3)
    """Longer texts are cut."""
    dropout: Open[float] = Field(default=0.0, ge=0, lt=1)
    """Dropout inside the tower."""
    word_lr: Open[float | None] = Field(default=None, gt=0)
    """Peak learning rate of the word table's rows. Default: the tower's."""


class QueueConfig(Section):
    size: Open[int | None] = Field(default=None, ge=0, le=MAX_QUEUE_SIZE)
    """Pairs kept as negatives; 0 is in-batch InfoNCE. Default: from the size of the data."""
    method: Open[Literal["corrected", "plain", "momentum"]] = "corrected"
    """How the queue enters the gradient."""
    alpha: Open[float] = Field(default=1.0, ge=0)
    """`corrected`: the weight of what the queue teaches beyond the batch."""
    agreement: Open[float] = Field(default=1.0, ge=0)
    """`corrected`: how hard an image and its text are pushed to rank the queued pairs alike."""
    momentum: Open[float] = Field(default=0.99, ge=0, lt=1)
    """`momentum`: the decay of the averaged towers."""


class LossConfig(Section):
    kind: Open[Literal["infonce", "sigmoid"]] = "infonce"
    """The loss between images and texts. Only `infonce` uses the queue."""
    temperature: Open[float] = Field(default=0.1, ge=0.01, le=1)
    """Similarities are divided by this."""
    learn_temperature: Open[bool] = False
    """Learn it from the batch's own pairs."""
    decoupled: Open[bool] = False
    """`infonce`: leave the partner out of the denominator (decoupled contrastive loss)."""


class CaptionConfig(Section):
    weight: Open[float] = Field(default=2.0, gt=0)
    """Of the caption loss."""
    contrastive_weight: Open[float] = Field(default=1.0, ge=0)
    """Of the contrastive loss."""
    layers: Open[int | None] = Field(default=None, ge=1)
    """How many of the text model's upper layers read the image. Default: half."""
    pooler: Open[Literal["attention", "patches"]] = "attention"
    """Cascaded attentional poolers; or the decoder reads every patch, and the image's embedding is their mean."""
    queries: Open[int] = Field(default=64, ge=1, le=1024)
    """Tokens that the first pooler gives the decoder."""
    vocabulary: Open[Literal["seen", "all"]] = "seen"
    """The tokens that can be generated: those of the training captions, which is far faster, or the tokenizer's."""
    lr: Open[float] = Field(default=1e-3, gt=0)
    """Peak learning rate of the new parts: poolers, cross-attention and the output layer."""


class ClickConfig(Section):
    weight: Open[float] = Field(default=0.3, ge=0)
    """Of the distance term, beside queue InfoNCE."""
    contrast: Open[float] = Field(default=0.5, ge=0)
    """Where the log has text: of in-batch InfoNCE between the linked images, which pushes apart what is not linked."""
    co_click: Open[float] = Field(default=1.0, ge=0)
    """Coefficient of the co-click rate."""
    similar_click: Open[float] = Field(default=1.0, ge=0)
    """Coefficient of the similar-image click rate."""
    distance: Open[Literal["euclidean", "cosine"]] = "euclidean"
    """Between the two images' embeddings."""
    prior_showings: Open[float] = Field(default=5.0, ge=0)
    """Each rate is counted as if it had this many more showings with no click, so that thin evidence weighs little."""
    min_showings: Open[int] = Field(default=1, ge=1)
    """When `data.train` is a log, rates from fewer showings are left out."""
    queries: Uploaded[Location | None] = None
    """When `data.train` holds pairs, the query-image table. Default: the one that `data clicks` wrote beside them."""


class AdaptConfig(Section):
    blocks: Open[Freeze] = 2
    """How many of each tower's upper blocks train, or `all` for every layer. A tower's own `freeze` comes first."""
    lora_rank: Open[int] = Field(default=0, ge=0, le=256)
    """Above 0, those blocks train only updates of this rank (LoRA), which are merged in at the end."""
    guard: Open[float] = Field(default=1.0, ge=0)
    """How firmly the model keeps what it knew beyond your data. 0 turns the guard off."""


class TeacherConfig(Section):
    model: ModelName | None = None
    """A frozen model to learn from: a published CLIP or SigLIP, one of your runs, or an image model such as DINOv2."""
    size: Open[int | None] = Field(default=None, ge=16, le=2048)
    """The teacher sees images at this many pixels a side. Default: its own size."""
    queue_size: Open[int] = Field(default=4096, ge=0, le=MAX_QUEUE_SIZE)
    """The teacher's vectors that are kept on each side, beside the batch's own."""
    temperature: Open[float] = Field(default=0.07, ge=0.01, le=1)
    """Similarities to the teacher's vectors are divided by this."""
    weight: Open[float] = Field(default=1.0, gt=0)
    """Of the teacher's loss."""
    crops: Open[int] = Field(default=4, ge=1, le=64)
    """With crops or flips, how many of each image the teacher encodes. Training then draws among these."""


class CacheConfig(Section):
    folder: Location | None = None
    """Where adapting and teaching keep features. Default: in `QUEUEPRETRAIN_CACHE`, or the user's cache folder."""
    gb: float = Field(default=30, ge=0)
    """The most disk that folder may take."""


class TrainConfig(LoopConfig):
    chunk_size: Open[int | None] = Field(default=None, ge=1)
    """Exact gradient caching: encode the batch twice, this many pairs at a time."""
    memory_gb: Open[float | None] = Field(default=None, gt=0)
    """Use the largest batch that fits this much GPU memory, in place of `train.batch_size`."""
    compile: Open[bool] = False
    """Run the towers through `torch.compile`, with CUDA graphs on a GPU."""
    frozen_int8: Open[bool] = False
    """On an x86 CPU, run a teacher and `adapt`'s frozen blocks in 8 bits: faster, and slightly less exact."""
    closed_form_pairs: Open[int] = Field(default=8192, ge=0)
    """With two pretrained towers, fit both projections on this many pairs before step 1. 0 turns it off."""


class OwnConfig(Section):
    loss: str | None = None
    """Set by `qp.pretrain` to the name of a loss that was passed in, so that the run resumes only with that loss."""
    augment: str | None = None
    """The same for an augmentation."""


class PretrainConfig(RunConfig):
    objective: Open[Literal["contrastive", "coca", "clicks", "adapt"]] = "contrastive"
    """Queue InfoNCE alone, with captioning, with search clicks, or to adapt an aligned model. The presets set it."""
    init: ModelName | None = None
    """A pretraining run, or a published CLIP or SigLIP. Its towers, tokenizer and embedding replace the preset's."""
    embed_dim: Open[int] = Field(default=256, ge=2, le=8192)
    """Length of an embedding."""
    data: PairDataConfig = Field(default_factory=PairDataConfig)
    image: ImageConfig = Field(default_factory=ImageConfig)
    text: TextConfig = Field(default_factory=TextConfig)
    queue: QueueConfig = Field(default_factory=QueueConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    caption: CaptionConfig = Field(default_factory=CaptionConfig)
    clicks: ClickConfig = Field(default_factory=ClickConfig)
    adapt: AdaptConfig = Field(default_factory=AdaptConfig)
    teacher: TeacherConfig = Field(default_factory=TeacherConfig)
    cache: CacheConfig = Field(default_factory=CacheConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    own: OwnConfig = Field(default_factory=OwnConfig)

    @property
    def uses_queue(self) -> bool:
        return self.loss.kind == "infonce" and not self.own.loss

    @property
    def takes_uncaptioned(self) -> bool:
        return self.teacher.model is not None and self.objective != "adapt"

    @model_validator(mode="after")
    def _is_consistent(self) -> "PretrainConfig":
        train = self.train
        if train.total_batch < 2:
            raise ValueError("train.batch_size must be at least 2: a pair needs a fresh negative")
        for name, objective in (("caption", "coca"), ("clicks", "clicks"), ("adapt", "adapt")):
            section = getattr(self, name)
            if self.objective != objective and section.model_dump() != type(section)().model_dump():
                raise ValueError(f"{name}.* settings need objective={objective}, as the {objective} presets have")
        if not self.uses_queue and (self.queue.size or self.queue.method != "corrected" or self.loss.decoupled):
            raise ValueError("queue.size, queue.method and loss.decoupled are for loss.kind=infonce: leave them out")
        if self.objective == "adapt" and (not self.init or train.ranks > 1 or (self.image.frames or 1) > 1):
            raise ValueError("objective=adapt needs an init, one device and still images. Other presets take init too")
        if self.objective == "adapt" and (train.memory_gb or self.queue.method == "momentum"):
            raise ValueError("train.memory_gb and queue.method=momentum are not for objective=adapt")
        if train.memory_gb and train.ranks > 1:
            raise ValueError("train.memory_gb is for one device: find the batch there, then set train.batch_size")
        return self

    @model_validator(mode="after")
    def _suits_its_teacher(self) -> "PretrainConfig":
        if not self.teacher.model and self.teacher.model_dump() != TeacherConfig().model_dump():
            raise ValueError("teacher.* settings need teacher.model")
        if not self.data.captions and not (self.teacher.model and self.objective == "contrastive"):
            raise ValueError("data.captions=false needs teacher.model, and a preset other than coca, clicks or adapt")
        return self
