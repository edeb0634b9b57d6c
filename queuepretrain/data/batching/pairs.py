"""Batches of pairs for training, and of distinct images or texts for validation."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from queuepretrain.data.batching.keys import NO_KEY, ImageKeys, image_key, key_array, text_key
from queuepretrain.data.batching.order import Mixture, Part, rows_of_step
from queuepretrain.data.batching.pixel_cache import PixelCache
from queuepretrain.data.clicks.links import Links
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.refs import ImageBytes, open_bytes
from queuepretrain.data.shards.stream import ShardStream
from queuepretrain.data.skips import Problem
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import ImageError

Batch = dict[str, Any]  # each has "problems": a message for every image that could not be read

MAX_UNREADABLE_IN_A_ROW = 100_000


class _Pair(NamedTuple):
    pixels: np.ndarray
    text: str
    ids: Sequence[int]
    image_key: bytes


class PairBatches:
    def __init__(
        self,
        pairs: Pairs,
        tokenizer: Tokenizer,
        pixels: PixelCache,
        parts: Sequence[Part] = (),
        stream: ShardStream | None = None,
        readable: np.ndarray | None = None,
        keys: ImageKeys | None = None,
    ) -> None:
        """With `readable`, a flag for each image, batches hold no pixels: the images' features are known.

        With `keys`, batches hold `image_keys` and `text_keys` [B, 16], by which a teacher's features are found.
        """
        self.pairs, self.tokenizer, self.pixels, self.stream = pairs, tokenizer, pixels, stream
        self.order = Mixture(parts, stream.shuffled if stream else None)
        self.readable, self.keys = readable, keys

    def of_step(self, step: int, batch_size: int, seed: int, chunk_size: int | None, few_shapes: bool) -> Batch:
        return self.of_rows(self.order.rows_of_step(step, batch_size, seed), chunk_size, few_shapes, step)

    def of_rows(
        self, rows: Sequence[int], chunk_size: int | None = None, few_shapes: bool = False, step: int = 0
    ) -> Batch:
        """`pixels` [B, 3 * F, H, W], `texts` (a TextBatch for each chunk) and `ids` [B, 2]."""
        problems: list[Problem] = []
        count, size = len(self.pairs) + len(self.stream or ()), chunk_size or len(rows)
        read = partial(self._sample, problems=problems, step=step)
        used, samples = zip(*(next_readable(row, count, read, problems) for row in rows), strict=True)
        pixels, texts, ids, image_keys = zip(*samples, strict=True)
        encoded = self.tokenizer.encode(texts)
        batch: Batch = {
            "pixels": torch.from_numpy(np.stack(pixels)),
            "texts": [self.tokenizer.collate(encoded[i : i + size], few_shapes) for i in range(0, len(rows), size)],
            "ids": torch.tensor(ids),
            "problems": problems,
        }
        if self.keys:
            # A row that stands in for an unreadable one is not taught: whether the teacher has seen it depends on luck.
            taught = (np.array(used) == np.array(rows))[:, None]
            batch["image_keys"] = key_array(image_keys) * taught
            batch["text_keys"] = key_array(list(map(text_key, texts))) * taught
        return batch

    def _sample(self, row: int, problems: list[Problem], step: int) -> _Pair | None:
        if self.stream and row >= len(self.pairs):
            member, caption = self.stream.sample(row - len(self.pairs), problems, step)
            if not caption:
                return None
            with open_bytes(member) as stored:
                file = ImageBytes(str(member), stored.read())
            if (getattr(member, "known", 0) or file.fingerprint()) in self.stream.unseen:
                return None
            pixels, key = self.pixels.load(file, self.pixels.size), image_key(file) if self.keys else NO_KEY
            return _Pair(pixels, caption, (_id(file.content), _id(caption.encode())), key)
        image, text = ids = self.pairs.rows[row].tolist()
        if self.readable is not None and not self.readable[image]:
            return None
        pixels = self.pixels[image] if self.readable is None else np.empty(0, np.uint8)
        return _Pair(pixels, self.pairs.texts[text], ids, self.keys[image] if self.keys else NO_KEY)

    def plan_one_side(self, side: str, indices: Sequence[int], batch_size: int) -> list[tuple[str, Sequence[int]]]:
        """Arguments for `of_one_side`. Texts go in order of length, so that little is padding."""
        if side == "text":
            indices = sorted(indices, key=lambda index: len(self.pairs.texts[index]))
        return [(side, indices[start : start + batch_size]) for start in range(0, len(indices), batch_size)]

    def of_one_side(self, part: tuple[str, Sequence[int]]) -> Batch:
        side, indices = part
        if side == "text":
            inputs = self.tokenizer([self.pairs.texts[index] for index in indices])
            return {"side": side, "indices": list(indices), "inputs": inputs, "problems": []}
        if side == "both":  # indices are rows
            images, texts = self.pairs.rows[list(indices)].T
            found, pixels, problems = readable_pixels(lambda place: self.pixels[images[place]], range(len(images)))
            tokens = self.tokenizer([self.pairs.texts[text] for text in texts[found]]) if found else ()
            return {"side": side, "indices": found, "inputs": (pixels, *tokens), "problems": problems}
        found, pixels, problems = readable_pixels(self.pixels.__getitem__, indices)
        return {"side": side, "indices": found, "inputs": (pixels,), "problems": problems}


def _id(content: bytes) -> int:
    """A stream has no list of its images and texts to number them by."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())


class LinkBatches:
    def __init__(self, links: Links, pixels: PixelCache) -> None:
        self.links, self.pixels = links, pixels

    def of_step(self, step: int, batch_size: int, seed: int) -> Batch:
        """`link_pixels` [2 * B, 3 * F, H, W], each link's two in turn; `link_ids` [B, 2] and `link_weights` [B]."""
        problems: list[Problem] = []
        count = len(self.links)
        rows = rows_of_step(step, batch_size, count, seed)
        rows, pixels = zip(*(next_readable(row, count, self._both, problems) for row in rows), strict=True)
        return {
            "link_pixels": torch.from_numpy(np.concatenate(pixels)),
            "link_ids": torch.from_numpy(self.links.rows[list(rows)]),
            "link_weights": torch.from_numpy(self.links.weights[list(rows)]),
            "problems": problems,
        }

    def _both(self, row: int) -> np.ndarray:
        return np.stack([self.pixels[image] for image in self.links.rows[row]])


def next_readable[Sample](
    row: int, count: int, read: Callable[[int], Sample | None], problems: list[Problem]
) -> tuple[int, Sample]:
    """The next row stands in for an unreadable one, which keeps batches full and runs repeatable."""
    for candidate in range(row, row + min(count, MAX_UNREADABLE_IN_A_ROW)):
        try:
            if (sample := read(candidate % count)) is not None:
                return candidate % count, sample
        except ImageError as error:
            problems.append(str(error))
    raise ImageError(f"no training image can be read. {problems[0] if problems else ''}")


def readable_pixels(
    read: Callable[[int], np.ndarray], indices: Sequence[int]
) -> tuple[list[int], torch.Tensor | None, list[str]]:
    """The indices that can be read, their pixels, and what is wrong with the others."""
    decoded, problems = {}, []
    for index in indices:
        try:
            decoded[index] = read(index)
        except ImageError as error:
            problems.append(str(error))
    return list(decoded), torch.from_numpy(np.stack(list(decoded.values()))) if decoded else None, problems
