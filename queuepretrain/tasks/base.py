"""What a fine-tuning task must say: how its data is read and batched, its model, its scores and its results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from queuepretrain.config.finetuning import EncoderConfig, FinetuneConfig
from queuepretrain.data.annotations.sets import Annotated, Request
from queuepretrain.data.images import ImageSource
from queuepretrain.errors import UserError
from queuepretrain.models.description import FinetunedDescription

if TYPE_CHECKING:
    from torch import Tensor

    from queuepretrain.data.tokenizer import Tokenizer
    from queuepretrain.metrics.vision import Scorer
    from queuepretrain.models.heads.base import VisionModel
    from queuepretrain.models.towers.image import ImageTower


Size = tuple[int, int]  # an input's height and width
Result = dict[str, Any]  # what users get for one image


class Defaults(NamedTuple):
    batch_size: int
    epochs: int
    min_crop: float = 0.5
    flip: bool = True
    head_lr: float = 2e-3


class Feed(NamedTuple):
    """What a model's inputs are made with."""

    size: Size
    tokenizer: Tokenizer | None
    cache_mb: int  # for prepared targets
    classes: int


class VisionTask[Target, Targets, Given, Prediction](ABC):
    """A `Target` is one image's annotation. The other three are those of its `VisionModel`."""

    defaults: Defaults
    main_score: str  # picks the best step
    usual_min_score: float | None = None  # for a task whose answers pass a threshold, where no validation chose one
    takes_clips = False
    takes_question = False
    takes_pooler = False
    takes_tiles = False
    fewest_classes = 2
    target_cache_share = 0.0  # of data.cache_mb

    def check(self, config: FinetuneConfig) -> None:
        """Refuse the settings that this task has no use for."""
        if config.head.from_text and config.task != "classification":
            raise UserError("head.from_text is for task=classification")
        if config.head.pooler != "encoder" and not self.takes_pooler:
            raise UserError("head.pooler is for task=classification and task=multilabel")
        if config.image.tile and not self.takes_tiles:
            raise UserError("image.tile is for task=detection and task=segmentation")
        if (config.image.frames or 1) > 1 and not self.takes_clips:
            raise UserError(f"image.frames is for clips, which task={config.task} does not take")

    # Data

    @abstractmethod
    def read(self, request: Request) -> list[Annotated[Target]]: ...

    @abstractmethod
    def digest(self, target: Target) -> bytes:
        """Changes when the annotation does. Stopped runs hold a hash of these."""

    def format_1_digest(self, target: Target) -> bytes:
        """As stopped runs of format 1 hold it."""
        return self.digest(target)

    def can_learn(self, target: Target) -> bool:
        """Training leaves out the rows for which this is false."""
        return True

    def may_hold_out(self, targets: Sequence[Target], held: np.ndarray) -> np.ndarray:
        """Those of the flags in `held` that training can spare."""
        return held

    def default_tile(self, image: EncoderConfig, targets: Sequence[Target]) -> int:
        """0 for whole images."""
        return 0

    def samples(self, image: EncoderConfig, data: Annotated[Target]) -> int:
        """In an epoch."""
        return len(data)

    @abstractmethod
    def collate(self, targets: Sequence[Target], feed: Feed) -> Callable[[Sequence[int]], Targets]:
        """The function from a batch's rows to its targets. Loader workers may pickle it."""

    def augment(self, targets: Targets, views: Tensor, size: Size) -> Targets:
        """The targets of images that `views` has cropped and flipped."""
        return targets

    def in_few_shapes(self, targets: Targets) -> Targets:
        """Padded, with the same loss, so that a few CUDA graphs serve every batch."""
        return targets

    # Model

    @abstractmethod
    def build(self, tower: ImageTower, description: FinetunedDescription) -> VisionModel[Targets, Given, Prediction]:
        """A new head on `tower`."""

    def rebuild(self, description: FinetunedDescription) -> VisionModel[Targets, Given, Prediction]:
        """The model that a saved one's weights fit."""
        from queuepretrain.models.towers.image import ImageTower

        return self.build(ImageTower.from_description(description.image), description)

    def start(
        self, config: FinetuneConfig, data: Annotated[Target], encoder: Callable[[], ImageTower]
    ) -> tuple[VisionModel[Targets, Given, Prediction], FinetunedDescription]:
        """The model to train. `encoder` loads the one that `init` names."""
        tower = encoder()
        description = self.fit(tower, config, data)
        return self.build(tower, description), description

    def fit(self, tower: ImageTower, config: FinetuneConfig, data: Annotated[Target]) -> FinetunedDescription:
        """Suit `tower` to the settings and the data, and describe the model that it will be part of."""
        tower.resize(self.input_size(config.image, tower, data.targets))
        # A published model may crop, which would cut off boxes and masks.
        tower.keep_whole_picture()
        tower.set_frames(config.image.frames or 1)
        tower.freeze(config.image.freeze)
        return FinetunedDescription(
            task=config.task,
            image=tower.description,
            pooler=config.head.pooler,
            tile=config.image.tile or None,
            **data.space._asdict(),
        )

    def input_size(self, image: EncoderConfig, tower: ImageTower, targets: Sequence[Target]) -> Size:
        if image.typed_size is None:
            return tower.size
        return rounded(image.typed_size, tower.patch_size or 1)

    # Validation and prediction

    @abstractmethod
    def given_with_targets(self, targets: Sequence[Target], tokenizer: Tokenizer | None) -> Given: ...

    @abstractmethod
    def given_with_images(self, images: Sequence[ImageSource], question: str, tokenizer: Tokenizer | None) -> Given: ...

    def truth(self, target: Target) -> object:
        """What the scorer compares a prediction with, in the original image's pixels."""
        return target

    @abstractmethod
    def scorer(self, classes: Sequence[str], min_score: float | None) -> Scorer[Prediction, Any]:
        """With no `min_score`, one that needs a threshold takes the best for its data, and gives it as a score."""

    def min_score(self, description: FinetunedDescription) -> float | None:
        return self.usual_min_score if description.min_score is None else description.min_score

    @abstractmethod
    def describe(self, prediction: Prediction, description: FinetunedDescription, min_score: float) -> Result: ...


AnyTask = VisionTask[Any, Any, Any, Any]


def rounded(size: Sequence[float], step: int) -> Size:
    """To whole steps, so that patches or cells cover the whole image."""
    height, width = (max(1, int(side / step + 0.5)) * step for side in size)
    return height, width
