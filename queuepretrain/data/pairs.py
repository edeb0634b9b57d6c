"""A set of image-text pairs, held as its distinct images, its distinct texts and the rows that join them."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from queuepretrain.data.refs import ImageFile

MAX_HELD_OUT_IMAGES = 1000
MIN_HELD_OUT_IMAGES = 2

Item = TypeVar("Item")


def distinct(items: Iterable[Item]) -> tuple[list[Item], np.ndarray]:
    """The distinct items in order of first appearance, and each item's index among them."""
    index: dict[Item, int] = {}
    places = np.fromiter((index.setdefault(item, len(index)) for item in items), np.int64)
    return list(index), places


@dataclass(frozen=True)
class Pairs:
    images: list[ImageFile]
    texts: list[str]
    rows: np.ndarray  # [n, 2]: an index into `images` and one into `texts`; they are also the queue's ids

    @classmethod
    def of(cls, images: Sequence[ImageFile], texts: Sequence[str]) -> "Pairs":
        (distinct_images, image_ids), (distinct_texts, text_ids) = distinct(images), distinct(texts)
        return cls(distinct_images, distinct_texts, np.stack([image_ids, text_ids], axis=1))

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, keep: np.ndarray) -> "Pairs":
        rows = self.rows[keep].tolist()
        return Pairs.of([self.images[image] for image, _ in rows], [self.texts[text] for _, text in rows])

    @classmethod
    def joined(cls, sets: Sequence["Pairs"]) -> "Pairs":
        if len(sets) == 1:
            return sets[0]
        rows = [(pairs.images[image], pairs.texts[text]) for pairs in sets for image, text in pairs.rows.tolist()]
        return cls.of([image for image, _ in rows], [text for _, text in rows])

    def renamed(self, names: Mapping[ImageFile, ImageFile]) -> "Pairs":
        """Without the rows whose image `names` lacks."""
        rows = [(names[self.images[i]], self.texts[t]) for i, t in self.rows.tolist() if self.images[i] in names]
        return Pairs.of([image for image, _ in rows], [text for _, text in rows])

    def digest(self) -> str:
        """Changes when rows are added, removed, reordered or recaptioned."""
        return hashlib.sha256(self.rows.tobytes() + "\0".join(self.texts).encode(errors="replace")).hexdigest()


def held_out(count: int, share: float) -> np.ndarray:
    """[count] flags, the same for every training seed. A very small set keeps all its images."""
    wanted = min(int(count * share), MAX_HELD_OUT_IMAGES)
    return np.random.default_rng(0).permutation(count) < (wanted if wanted >= MIN_HELD_OUT_IMAGES else 0)
