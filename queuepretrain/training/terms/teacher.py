"""What a teacher adds: the student ranks a bank of the teacher's vectors as the teacher does."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.keys import ImageKeys
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.errors import UserError
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.objectives.distillation import Bank, TeacherSpace, across_loss, is_known, within_loss
from queuepretrain.objectives.pair_loss import Figures
from queuepretrain.objectives.queue import NO_ID
from queuepretrain.training.pairs.data import PairDataModule
from queuepretrain.training.pairs.warm_start import IndexedSample
from queuepretrain.training.ranks import copy_from_first_rank, from_all_ranks, rows_of_all_ranks
from queuepretrain.training.teacher.lessons import Lessons
from queuepretrain.training.teacher.start import TaughtSample, match_student
from queuepretrain.training.terms.term import Features, Term


class TeacherTerm(Term):
    """It has no state, and gives no loss, until `learn_from`."""

    lessons: Lessons

    def __init__(self, config: PretrainConfig) -> None:
        super().__init__()
        self.config, self.settings = config, config.teacher
        self.space: TeacherSpace | None = None
        self._validated = np.zeros(2)  # summed cosine, images

    def learn_from(self, lessons: Lessons, encoder: DualEncoder, data: PairDataModule) -> None:
        """It comes before the optimiser is made and a checkpoint is restored."""
        self.lessons, self._sample = lessons, TaughtSample.of(lessons, data)
        val = data.splits.val
        self._val_keys = ImageKeys(val.images) if val and not data.splits.validates_texts else None
        if self.space is not None:  # a second `fit` goes on from the first
            return
        # A pretrained student has the broad distinctions, and gains from the fine ones. A random one needs the broad.
        is_pretrained = bool(self.config.init or self.config.image.pretrained)
        self.space = TeacherSpace(self._sample.images, self._sample.texts, encoder.dim, whitened=is_pretrained)
        self.image_bank = Bank(self.settings.queue_size, encoder.dim)
        self.text_bank = Bank(self.settings.queue_size * ("text" in lessons.files), encoder.dim)

    def begin(self, encoder: DualEncoder, student: IndexedSample) -> None:
        """Before step 1: bring the student and the teacher's space together, and fill the queues."""
        assert self.space
        match_student(self.config, encoder, student, self._sample, self.space)
        copy_from_first_rank(self.space)
        sample, device = self._sample, self.space.basis.device
        ids = sample.ids.to(device)
        self.image_bank.queue.push(self.space(0, sample.images.to(device)), ids)
        if len(sample.texts):
            self.text_bank.queue.push(self.space(1, sample.texts.to(device)), ids[: len(sample.texts)])

    def get_extra_state(self) -> str:
        return self.lessons.mark if self.space else ""

    def set_extra_state(self, state: str) -> None:
        if self.space and state != self.lessons.mark:
            raise UserError(f"teacher.model={self.settings.model} has changed since this run began: choose another out")

    def additions(self, batch: Batch) -> Batch:
        """The teacher's vectors, for the uncaptioned images and then the pairs; and the views that it saw."""
        if self.space is None:
            return {}
        lessons, views = self.lessons, self.lessons.views
        keys = [key.tobytes() for name in ("lone_keys", "image_keys") for key in batch.get(name, ())]
        numbers = torch.randint(views.number, (len(keys),)).tolist()
        added = {"teacher_images": lessons.vectors("image", keys, numbers)}
        if "text" in lessons.files:
            added["teacher_texts"] = lessons.vectors("text", [key.tobytes() for key in batch["text_keys"]])
        if views.change_images:
            added["views"] = views.maps(keys, numbers)
        return {name: tensor.to(self.space.basis.device, non_blocking=True) for name, tensor in added.items()}

    def forward(self, encoder: DualEncoder, features: Features, batch: Batch) -> tuple[dict[str, Tensor], Figures]:
        if self.space is None:
            return {}, {}
        images, image_ids = features.image, features.ids
        if features.uncaptioned is not None:
            images = torch.cat([features.uncaptioned, images])
            image_ids = torch.cat([functional.pad(batch["lone_ids"][:, None], (0, 1), value=NO_ID), image_ids])
        temperature, lone = self.settings.temperature, len(images) - len(features.image)
        with torch.autocast(images.device.type, enabled=False):
            taught_images = self.space(0, batch["teacher_images"])
            image_bank, image_bank_ids = self.image_bank(*rows_of_all_ranks(image_ids, taught_images))
            loss = within_loss(images, taught_images, image_bank, temperature)
            if "teacher_texts" in batch:
                taught_texts, ids = self.space(1, batch["teacher_texts"]), features.ids
                text_bank, text_bank_ids = self.text_bank(*rows_of_all_ranks(ids, taught_texts))
                loss = loss + within_loss(features.text, taught_texts, text_bank, temperature)
                to_texts = across_loss(features.image, taught_images[lone:], ids, text_bank, text_bank_ids, temperature)
                to_images = across_loss(features.text, taught_texts, ids, image_bank, image_bank_ids, temperature)
                loss = (loss + to_texts + to_images) / 2
            cosine = (images * taught_images).sum() / is_known(taught_images).sum()
        return {"teacher": self.settings.weight * loss}, {"teacher_loss": loss, "teacher_cosine": cosine}

    def validate(self, encoder: DualEncoder, batch: Batch) -> None:
        """Images with no captions can show only how near the student has come to the teacher."""
        if self.space and self._val_keys and batch["indices"]:
            taught = self.lessons.vectors("image", [self._val_keys[index] for index in batch["indices"]])
            taught = self.space(0, taught.to(self.space.basis.device))
            self._validated += [float((encoder.image(*batch["inputs"]) * taught).sum()), int(is_known(taught).sum())]

    def scores(self) -> dict[str, float]:
        total, images = map(float, np.sum(from_all_ranks(self._validated), 0))
        self._validated = np.zeros(2)
        return {"teacher_cosine": total / images} if images else {}
