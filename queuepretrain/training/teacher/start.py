"""Before step 1, the student and the teacher's space are brought together."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.keys import text_key
from queuepretrain.data.pairs import taken
from queuepretrain.errors import UserError
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.objectives.cca import ridge_projection
from queuepretrain.objectives.distillation import TeacherSpace, is_known
from queuepretrain.objectives.queue import NO_ID
from queuepretrain.training.pairs.data import PairDataModule
from queuepretrain.training.pairs.warm_start import MIN_CLOSED_FORM_PAIRS, IndexedSample
from queuepretrain.training.teacher.lessons import Lessons
from queuepretrain.training.teacher.syllabus import sample_rows

log = logging.getLogger(__name__)

ROWS_TO_TURN_BY = 1024


class TaughtSample(NamedTuple):
    """The teacher's unit vectors for some pairs, and then some uncaptioned images."""

    ids: Tensor  # [n, 2]; an uncaptioned image has NO_ID for its text
    images: Tensor  # [n, T]
    texts: Tensor  # [pairs, T]; no rows if the teacher reads no text

    @classmethod
    def of(cls, lessons: Lessons, data: PairDataModule) -> "TaughtSample":
        assert data.keys
        pairs, lone = sample_rows(data)
        ids = np.concatenate([pairs, lone])
        ids[len(pairs) :, 1] = NO_ID
        keys = [data.keys[image] for image in ids[:, 0].tolist()]
        images = texts = lessons.vectors("image", keys)
        if not is_known(images).any():
            raise UserError("the teacher gave no finite features: no image can be read, or set train.precision=fp32")
        if "text" in lessons.files:
            texts = lessons.vectors("text", list(map(text_key, taken(data.splits.train.texts, pairs[:, 1]))))
        return cls(torch.from_numpy(ids), images, texts if "text" in lessons.files else texts[:0])


def match_student(
    config: PretrainConfig, encoder: DualEncoder, student: IndexedSample, sample: TaughtSample, space: TeacherSpace
) -> None:
    """An aligned student keeps its space, and the teacher's is turned to it. Any other moves to the teacher's."""
    if encoder.is_aligned:
        turned_by = [_with_targets(side, student, sample, space, ROWS_TO_TURN_BY) for side in ("image", "text")]
        taught, own = [], []
        for tower, (pooled, targets) in zip((encoder.image, encoder.text), turned_by, strict=True):
            with torch.no_grad():
                vectors = tower.projection(pooled.to(tower.device)).cpu()
            taught.append(targets)
            own.append(vectors - vectors.mean(0))
        space.turn_toward(torch.cat(taught), torch.cat(own))
        return
    count = config.train.closed_form_pairs
    for side, settings in (("image", config.image), ("text", config.text)):
        if count and (config.init or settings.pretrained):
            pooled, targets = _with_targets(side, student, sample, space, count)
            if len(pooled) >= MIN_CLOSED_FORM_PAIRS:
                log.info("fitting the %s projection to the teacher on %d samples", side, len(pooled))
                mean = pooled.mean(0)
                encoder.tower(side).projection.start_from(mean, ridge_projection(pooled - mean, targets))


def _with_targets(
    side: str, student: IndexedSample, sample: TaughtSample, space: TeacherSpace, count: int
) -> tuple[Tensor, Tensor]:
    """The student's pooled features, and where the teacher puts those items; or a text's image, if it reads no text."""
    column = int(side == "text")
    chosen = (sample.ids[:, column] != NO_ID).nonzero()[:count, 0]
    if not len(chosen):
        return torch.empty(0, student.encoder.tower(side).width), torch.empty(0, student.encoder.dim)
    taught_side = column if len(sample.texts) else 0
    vectors = (sample.images, sample.texts)[taught_side][chosen]
    pooled = student.pooled(side, sample.ids[chosen, column].numpy())
    targets = space(taught_side, vectors.to(space.basis.device)).cpu()
    usable = pooled.isfinite().all(1) & is_known(targets)
    return pooled[usable], targets[usable]
