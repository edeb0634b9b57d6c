"""A set of image-text pairs, held as its distinct images, its distinct texts and the rows that join them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from queuepretrain.data.refs import ImageFile


def distinct[Item](items: Iterable[Item]) -> tuple[list[Item], np.ndarray]:
    """The distinct items in order of first appearance, and each item's index among them."""
    index: dict[Item, int] = {}
    places = np.fromiter((index.setdefault(item, len(index)) for item in items), np.int64)
    return list(index), places


def renumbered(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `distinct`, for an array of indices."""
    first = np.full(ids.max(initial=-1) + 1, len(ids))
    np.minimum.at(first, ids, np.arange(len(ids)))
    is_used = first < len(ids)
    places = first[is_used]
    places.sort()
    used = ids[places]
    first[used] = np.arange(len(used))
    return used, first[ids]


def taken[Item](items: Sequence[Item], places: np.ndarray) -> list[Item]:
    return list(map(items.__getitem__, places.flat))


@dataclass(frozen=True)
class Pairs:
    images: list[ImageFile]
    texts: list[str]
    rows: np.ndarray  # [n, 2]: an index into `images` and one into `texts`; they are also the queue's ids
    marks: np.ndarray | None = None  # each image's fingerprint, once known

    @classmethod
    def of(cls, images: Sequence[ImageFile], texts: Sequence[str]) -> "Pairs":
        (distinct_images, image_ids), (distinct_texts, text_ids) = distinct(images), distinct(texts)
        return cls(distinct_images, distinct_texts, np.stack([image_ids, text_ids], axis=1))

    def __len__(self) -> int:
        return len(self.rows)

    def sample(self, count: int, seed: int) -> np.ndarray:
        """At most `count` random rows. A larger sample begins with a smaller one."""
        return self.rows[np.random.default_rng(seed).permutation(len(self))[:count]]

    def select(self, keep: np.ndarray) -> "Pairs":
        """These rows, with the images and texts that they use."""
        (images, image_ids), (texts, text_ids) = (renumbered(column) for column in self.rows[keep].T)
        marks = None if self.marks is None else self.marks[images]
        return Pairs(taken(self.images, images), taken(self.texts, texts), np.stack([image_ids, text_ids], 1), marks)

    @classmethod
    def joined(cls, sets: Sequence["Pairs"]) -> "Pairs":
        """The sets' rows in order. Their images are listed one set after another, and may repeat."""
        if len(sets) == 1:
            return sets[0]
        texts, text_ids = distinct(text for pairs in sets for text in pairs.texts)
        rows, images_before, texts_before = [], 0, 0
        for pairs in sets:
            image_column = pairs.rows[:, 0] + images_before
            text_column = text_ids[pairs.rows[:, 1] + texts_before]
            rows.append(np.stack([image_column, text_column], 1))
            images_before, texts_before = images_before + len(pairs.images), texts_before + len(pairs.texts)
        return cls([image for pairs in sets for image in pairs.images], texts, np.concatenate(rows))

    def digest(self) -> str:
        """Changes when rows are added, removed, reordered or recaptioned."""
        digest = hashlib.sha256(self.rows.tobytes())
        digest.update("\0".join(self.texts).encode(errors="replace"))
        return digest.hexdigest()
