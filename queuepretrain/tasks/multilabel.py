"""Any number of labels for each image or clip."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from queuepretrain.config.finetuning import EVEN_ODDS, FinetuneConfig
from queuepretrain.data.annotations.sets import Annotated, Request
from queuepretrain.data.annotations.tags.reader import Tags, read_tags
from queuepretrain.data.images import ImageSource
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.tasks.base import Defaults, Feed, Result, VisionTask
from queuepretrain.tasks.classification import ranked_label

if TYPE_CHECKING:
    from torch import Tensor

    from queuepretrain.data.tokenizer import Tokenizer
    from queuepretrain.metrics.tags import TagScorer
    from queuepretrain.models.heads.classifier import Tagger
    from queuepretrain.models.towers.image import ImageTower


class MultiLabel(VisionTask[Tags, "Tensor", None, "Tensor"]):
    defaults = Defaults(batch_size=32, epochs=15, min_crop=1.0)  # a crop may cut off what a label names
    main_score = "map"
    takes_clips = True
    takes_pooler = True
    fewest_classes = 1
    usual_min_score = EVEN_ODDS

    def read(self, request: Request) -> list[Annotated[Tags]]:
        return read_tags(request)

    def digest(self, target: Tags) -> bytes:
        return repr(target).encode()

    def may_hold_out(self, targets: Sequence[Tags], held: np.ndarray) -> np.ndarray:
        """A rare class keeps its images."""
        trained = {label for tags, is_held in zip(targets, held, strict=True) if not is_held for label in tags}
        return held & np.array([trained.issuperset(tags) for tags in targets])

    def collate(self, targets: Sequence[Tags], feed: Feed) -> Callable[[Sequence[int]], Tensor]:
        return partial(_flags, targets, feed.classes)

    def build(self, tower: ImageTower, description: FinetunedDescription) -> Tagger:
        from queuepretrain.models.heads.classifier import Tagger

        return Tagger(tower, len(description.classes), description.pooler)

    def start(
        self, config: FinetuneConfig, data: Annotated[Tags], encoder: Callable[[], ImageTower]
    ) -> tuple[Tagger, FinetunedDescription]:
        import torch

        tower = encoder()
        description = self.fit(tower, config, data)
        network, labels = self.build(tower, description), [label for tags in data.targets for label in tags]
        network.start_at(torch.tensor(labels, dtype=torch.long).bincount(minlength=len(data.classes)) / len(data))
        return network, description

    def given_with_targets(self, targets: Sequence[Tags], tokenizer: Tokenizer | None) -> None:
        return None

    def given_with_images(self, images: Sequence[ImageSource], question: str, tokenizer: Tokenizer | None) -> None:
        return None

    def scorer(self, classes: Sequence[str], min_score: float | None) -> TagScorer:
        from queuepretrain.metrics.tags import TagScorer

        return TagScorer(classes, min_score)

    def describe(self, prediction: Tensor, description: FinetunedDescription, min_score: float) -> Result:
        scores = ranked_label(prediction.tolist(), description.classes)["scores"]
        return {"labels": [name for name, score in scores.items() if score >= min_score], "scores": scores}


def _flags(targets: Sequence[Tags], classes: int, rows: Sequence[int]) -> Tensor:
    import torch

    flags = torch.zeros(len(rows), classes)
    for own, row in zip(flags, rows, strict=True):
        own[list(targets[row])] = 1
    return flags
