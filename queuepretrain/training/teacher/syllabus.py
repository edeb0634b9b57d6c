"""The images and texts that a run will meet, a chunk at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from queuepretrain.data.batching.pairs import PairBatches
from queuepretrain.data.pairs import taken
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.shards.stream import ShardStream
from queuepretrain.training.pairs.data import PairDataModule

IMAGES_A_CHUNK, TEXTS_A_CHUNK = 256, 2048
SAMPLE_ROWS = 8192  # of each kind, that the teacher's space is fitted on


class Chunk(NamedTuple):
    images: Sequence[ImageFile] = ()
    texts: Sequence[str] = ()


def sample_rows(data: PairDataModule) -> tuple[np.ndarray, np.ndarray]:
    """Rows [n, 2] of pairs and of uncaptioned images, for what is fitted before step 1."""
    count, seed = max(SAMPLE_ROWS, data.config.train.closed_form_pairs), data.loop.seed
    pairs = data.splits.train.sample(count, seed)
    return pairs, data.splits.uncaptioned.sample(count, seed) if data.splits.uncaptioned else pairs[:0]


class Syllabus:
    """A run of `batches` batches, over all ranks, that is shorter than an epoch meets only some of its data."""

    def __init__(self, data: PairDataModule, batches: int | None) -> None:
        self.data, self.batches, splits = data, batches, data.splits
        self.pairs_a_batch, lone_a_batch = splits.batch_shares(data.loop.batch_size)
        listed = splits.train
        images, texts = np.zeros(len(listed.images), bool), np.zeros(len(listed.texts), bool)
        pairs, lone = sample_rows(data)
        for rows in itertools.chain([pairs], self._listed_rows(data.train, self.pairs_a_batch)):
            images[rows[:, 0]] = texts[rows[:, 1]] = True
        for rows in itertools.chain([lone], self._listed_rows(data.uncaptioned, lone_a_batch)):
            images[rows[:, 0]] = True
        self._images, self._texts = np.flatnonzero(images), np.flatnonzero(texts)
        self._val = splits.val.images if splits.val and not splits.validates_texts else []

    @property
    def counts(self) -> tuple[int, int]:
        """Of images and of texts. A stream's sample is taken to have one caption."""
        streamed = len(self.data.splits.stream or ())
        if streamed and (steps := self._steps(self.data.train, self.pairs_a_batch)):
            streamed = round(len(steps) * self.pairs_a_batch * self.data.splits.parts[0].share)
        return len(self._images) + len(self._val) + streamed, len(self._texts) + streamed

    def chunks(self, ranks: int) -> Iterator[Chunk]:
        """Each is small enough for `ranks` ranks to share without a long wait."""
        listed, images, texts = self.data.splits.train, IMAGES_A_CHUNK * ranks, TEXTS_A_CHUNK * ranks
        for start in range(0, len(self._images), images):
            yield Chunk(images=taken(listed.images, self._images[start : start + images]))
        for start in range(0, len(self._val), images):
            yield Chunk(images=self._val[start : start + images])
        for start in range(0, len(self._texts), texts):
            yield Chunk(texts=taken(listed.texts, self._texts[start : start + texts]))
        if stream := self.data.splits.stream:
            samples = (sample for sample in map(stream.whole_sample, self._streamed_rows(stream)) if sample[1])
            while chunk := list(itertools.islice(samples, images)):
                yield Chunk([image for image, _ in chunk], [text for _, captions in chunk for text in captions])

    def _steps(self, source: PairBatches, size: int) -> range | None:
        """None if the run draws at least as many rows as there are."""
        rows = sum(part.count for part in source.order.parts)
        return range(self.batches) if self.batches and self.batches * size < rows else None

    def _listed_rows(self, source: PairBatches | None, size: int) -> Iterator[np.ndarray]:
        if source is None:
            return
        rows = source.pairs.rows
        if (steps := self._steps(source, size)) is None:
            yield rows
            return
        for step in steps:
            yield rows[[row for row in source.order.rows_of_step(step, size, self.data.loop.seed) if row < len(rows)]]

    def _streamed_rows(self, stream: ShardStream) -> Iterator[int]:
        source, size, listed = self.data.train, self.pairs_a_batch, len(self.data.splits.train)
        if (steps := self._steps(source, size)) is None:
            return iter(range(len(stream)))
        drawn = (row for step in steps for row in source.order.rows_of_step(step, size, self.data.loop.seed))
        return (row - listed for row in drawn if row >= listed)
