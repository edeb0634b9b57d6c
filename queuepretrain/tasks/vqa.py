"""Visual question answering: one of the answers seen in training, for an image and a question."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.data.annotations.labels import UNKNOWN_ANSWER, Question, read_questions
from queuepretrain.data.annotations.sets import Annotated, Request
from queuepretrain.data.images import ImageSource
from queuepretrain.errors import UserError
from queuepretrain.models.description import CoCaDescription, FinetunedDescription
from queuepretrain.tasks.base import Defaults, Feed, Result, VisionTask
from queuepretrain.tasks.classification import ranked_label

if TYPE_CHECKING:
    from torch import Tensor

    from queuepretrain.data.tokenizer import Tokenizer
    from queuepretrain.metrics.vision import AnswerScorer
    from queuepretrain.models.heads.answerer import Answerer, Questions
    from queuepretrain.models.towers.image import ImageTower

ANSWERS_SHOWN = 5


class QuestionAnswering(VisionTask[Question, "tuple[Questions, Tensor]", "Questions", "Tensor"]):
    defaults = Defaults(batch_size=32, epochs=4, min_crop=1.0, flip=False)  # a question may be about any part or side
    main_score = "accuracy"
    takes_clips = True
    takes_question = True

    def read(self, request: Request) -> list[Annotated[Question]]:
        return read_questions(request)

    def digest(self, target: Question) -> bytes:
        return repr(tuple(target)).encode()

    def can_learn(self, target: Question) -> bool:
        return target.answer != UNKNOWN_ANSWER

    def collate(self, targets: Sequence[Question], feed: Feed) -> Callable[[Sequence[int]], tuple[Questions, Tensor]]:
        assert feed.tokenizer
        return partial(_questions_and_answers, targets, feed.tokenizer)

    def build(self, tower: ImageTower, description: FinetunedDescription) -> Answerer:
        from queuepretrain.models.coca.poolers import PooledImageTower
        from queuepretrain.models.heads.answerer import Answerer

        assert isinstance(tower, PooledImageTower)
        return Answerer(tower, description)

    def rebuild(self, description: FinetunedDescription) -> Answerer:
        from queuepretrain.models.coca.poolers import PooledImageTower

        return self.build(PooledImageTower.from_description(description.image), description)

    def start(
        self, config: FinetuneConfig, data: Annotated[Question], encoder: Callable[[], ImageTower]
    ) -> tuple[Answerer, FinetunedDescription]:
        """All of a CoCa's layers, and not only its encoder, under a new answer head."""
        from queuepretrain.models.folder import ModelFolder

        folder = ModelFolder(config.init) if Path(config.init).is_dir() else None
        coca = folder.description if folder else None
        if not (folder and isinstance(coca, CoCaDescription | FinetunedDescription) and coca.caption):
            raise UserError(f"task=vqa uses CoCa's multimodal layers: init={config.init} must be a coca preset's run")
        if config.image.options:
            raise UserError(f"image.options cannot apply: init={config.init} decides the architecture")
        description = FinetunedDescription(
            task=config.task, image=coca.image, classes=data.classes, text=coca.text, caption=coca.caption
        )
        network = self.rebuild(description)
        shared = {name: weight for name, weight in folder.weights().items() if not name.startswith("linear.")}
        network.load_state_dict(shared, strict=False)
        return network, self.fit(network.image, config, data).changed(text=coca.text, caption=coca.caption)

    def given_with_targets(self, targets: Sequence[Question], tokenizer: Tokenizer | None) -> Questions:
        assert tokenizer
        return tokenizer([target.text for target in targets])

    def given_with_images(self, images: Sequence[ImageSource], question: str, tokenizer: Tokenizer | None) -> Questions:
        assert tokenizer
        return tokenizer([question] * len(images))

    def truth(self, target: Question) -> int:
        return target.answer

    def scorer(self, classes: Sequence[str], min_score: float | None) -> AnswerScorer:
        from queuepretrain.metrics.vision import AnswerScorer

        return AnswerScorer(classes)

    def describe(self, prediction: Tensor, description: FinetunedDescription, min_score: float) -> Result:
        best = ranked_label(prediction.tolist(), description.classes)
        scores = dict(islice(best["scores"].items(), ANSWERS_SHOWN))
        return {"answer": best["label"], "score": best["score"], "scores": scores}


def _questions_and_answers(
    targets: Sequence[Question], tokenizer: Tokenizer, rows: Sequence[int]
) -> tuple[Questions, Tensor]:
    import torch

    return tokenizer([targets[row].text for row in rows]), torch.tensor([targets[row].answer for row in rows])
