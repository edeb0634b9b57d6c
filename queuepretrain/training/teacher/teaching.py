"""The teacher's one pass over a run's data. A machine's ranks share the work, and each machine fills its own cache."""

import gc
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn

from queuepretrain.config.pretraining import PretrainConfig, TrainConfig
from queuepretrain.data.batching.keys import NO_KEY
from queuepretrain.errors import UserError
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.hardware import return_free_memory
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.progress import counting
from queuepretrain.training.frozen.cache import OVERHEAD, FeatureFile, Room, cache_room, make_room, network_mark
from queuepretrain.training.frozen.readers import ImageReader, TextReader, frozen_dtype
from queuepretrain.training.pairs.data import PairDataModule
from queuepretrain.training.ranks import from_all_ranks
from queuepretrain.training.teacher.encoders import ViewedImages, WholeItems
from queuepretrain.training.teacher.lessons import Lessons
from queuepretrain.training.teacher.model import Teacher, load_teacher
from queuepretrain.training.teacher.syllabus import Syllabus
from queuepretrain.training.teacher.views import StoredViews

log = logging.getLogger(__name__)


def teach(config: PretrainConfig, student: DualEncoder, data: PairDataModule, trainer: pl.Trainer) -> Lessons:
    """Loads the teacher, encodes what the cache lacks, and unloads it."""
    lessons = _lessons(config, student.image, data, trainer)
    gc.collect()
    return_free_memory()
    torch.cuda.empty_cache()
    return lessons


def _lessons(config: PretrainConfig, student: ImageTower, data: PairDataModule, trainer: pl.Trainer) -> Lessons:
    device = trainer.strategy.root_device
    with torch.random.fork_rng([]):  # how a model is built must not change what the run draws next
        teacher = load_teacher(config.teacher, device)
    views = StoredViews.of(config)
    sides = _sides(teacher, student, data, config.train, views)

    batches = trainer.max_steps * trainer.accumulate_grad_batches * trainer.world_size
    syllabus, room = Syllabus(data, batches if batches > 0 else None), cache_room(config.cache)
    if trainer.local_rank == 0:
        _Pass(sides, room.folder, syllabus).make_room(room)
    from_all_ranks(None)  # files may have been started afresh
    for side in sides:
        side.look_for_states(room.folder)
    work = _Pass(sides, room.folder, syllabus)
    work.run(trainer.local_rank, trainer.num_devices)

    towers = {side.side: side.tower for side in sides}
    projections = {name: getattr(tower, "projection", nn.Identity()).cpu() for name, tower in towers.items()}
    mark = network_mark(weight for tower in towers.values() for weight in tower.state_dict().values())
    model = config.teacher.model
    name = model if isinstance(model, str) else f"a local model, {teacher.image.description.architecture}"
    return Lessons(name, mark, views, work.files, projections)


def _sides(
    teacher: Teacher,
    student: ImageTower,
    data: PairDataModule,
    loop: TrainConfig,
    views: StoredViews,
) -> list[WholeItems]:
    """Images, then texts if the teacher reads them and there are any."""
    frames = teacher.image.frames  # a teacher of stills pools as many of a clip's frames as the student takes
    reader = ImageReader(teacher.image, data.skips, (frames, frames if frames > 1 else student.frames))
    dtype = frozen_dtype(loop, teacher.image)
    if views.change_images:
        images: WholeItems = ViewedImages(reader, dtype, student, views)
    else:
        images = WholeItems("image", teacher.image, reader, dtype)
    if not (teacher.text and teacher.tokenizer and data.splits.parts):
        return [images]
    texts = TextReader(teacher.text, teacher.tokenizer)
    return [images, WholeItems("text", teacher.text, texts, frozen_dtype(loop, teacher.text))]


class _Pass:
    def __init__(self, sides: Sequence[WholeItems], folder: Path, syllabus: Syllabus) -> None:
        self.sides, self.syllabus = sides, syllabus
        self.files = {side.side: FeatureFile(folder, side.mark, side.tower.width, np.float32) for side in sides}

    def make_room(self, room: Room) -> None:
        each = [OVERHEAD * side.item_bytes for side in self.sides]
        needed = sum(size * count for size, count in zip(each, self.syllabus.counts, strict=False))
        if needed > room.budget:
            raise UserError(
                f"the teacher's features need {needed / 2**30:.3g} GB, and {room.folder} may take "
                f"{room.budget / 2**30:.3g}: raise cache.gb, or name a larger disk with cache.folder"
            )
        if room.used + needed > room.budget:  # only then is it worth reading the data once more, to see what is new
            added = sum(
                size * len(self._missing(side, items))
                for chunk in self.syllabus.chunks(1)
                for side, size, items in zip(self.sides, each, chunk, strict=False)
            )
            make_room(list(self.files.values()), int(added), room.budget)

    def run(self, rank: int, ranks: int) -> None:
        total, encoded = sum(self.syllabus.counts[: len(self.sides)]), 0
        with counting("the teacher's pass", total if rank == 0 else 0, total) as advance:
            for chunk in self.syllabus.chunks(ranks):
                for side, items in zip(self.sides, chunk, strict=False):
                    own = items[len(items) * rank // ranks : len(items) * (rank + 1) // ranks]
                    done = self._encode(side, own, advance)
                    advance(len(items) - done)
                    encoded += done
                from_all_ranks(None)  # no rank waits for longer than a chunk takes
        log.info("the teacher encoded %d images and texts; the rest were in the cache", sum(from_all_ranks(encoded)))

    def _missing(self, side: WholeItems, items: Sequence[Any]) -> dict[bytes, Any]:
        """By key. An image that cannot be opened is left to the loader, which names it."""
        by_key = {side.reader.key(item): item for item in items}
        by_key.pop(NO_KEY, None)
        has = self.files[side.side].has(by_key)
        return {key: item for (key, item), found in zip(by_key.items(), has, strict=True) if not found}

    def _encode(self, side: WholeItems, items: Sequence[Any], advance: Callable[[int], None]) -> int:
        missing, done = self._missing(side, items), 0
        keys = list(missing)
        for places, rows in side.encode(list(missing.values()), keys):
            self.files[side.side].put([keys[place] for place in places], rows)
            advance(len(places))
            done += len(places)
        return done
