"""Batches of pairs for training, and of distinct images or texts for validation."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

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
Sample = TypeVar("Sample")

MAX_UNREADABLE_IN_A_ROW = 100_000


class PairBatches:
    def __init__(
        self,
        pairs: Pairs,
        tokenizer: Tokenizer,
        pixels: PixelCache,
        parts: Sequence[Part] = (),
        stream: ShardStream | None = None,
        readable: np.ndarray | None = None,
    ) -> None:
        """With `readable`, a flag for each image, batches hold no pixels: the images' features are known."""
        self.pairs, self.tokenizer, self.pixels, self.stream = pairs, tokenizer, pixels, stream
        self.order = Mixture(parts, stream.shuffled if stream else None)
        self.readable = readable

    def of_step(self, step: int, batch_size: int, seed: int, chunk_size: int | None, few_shapes: bool) -> Batch:
        return self.of_rows(self.order.rows_of_step(step, batch_size, seed), chunk_size, few_shapes, step)

    def of_rows(
        self, rows: Sequence[int], chunk_size: int | None = None, few_shapes: bool = False, step: int = 0
    ) -> Batch:
        """`pixels` [B, 3 * F, H, W], `texts` (a TextBatch for each chunk) and `ids` [B, 2]."""
        problems: list[Problem] = []
        count, size = len(self.pairs) + len(self.stream or ()), chunk_size or len(rows)
        samples = [
            next_readable(row, count, lambda row: self._sample(row, problems, step), problems)[1] for row in rows
        ]
        pixels, texts, ids = zip(*samples, strict=True)
        encoded = self.tokenizer.encode(texts)
        return {
            "pixels": torch.from_numpy(np.stack(pixels)),
            "texts": [self.tokenizer.collate(encoded[i : i + size], few_shapes) for i in range(0, len(rows), size)],
            "ids": torch.tensor(ids),
            "problems": problems,
        }

    def _sample(self, row: int, problems: list[Problem], step: int) -> tuple[np.ndarray, str, Sequence[int]] | None:
        if self.stream and row >= len(self.pairs):
            member, caption = self.stream.sample(row - len(self.pairs), problems, step)
            if not caption:
                return None
            with open_bytes(member) as stored:
                file = ImageBytes(str(member), stored.read())
            if (getattr(member, "known", 0) or file.fingerprint()) in self.stream.unseen:
                return None
            return self.pixels.load(file, self.pixels.size), caption, (_id(file.content), _id(caption.encode()))
        image, text = ids = self.pairs.rows[row].tolist()
        if self.readable is None:
            return self.pixels[image], self.pairs.texts[text], ids
        return (np.empty(0, np.uint8), self.pairs.texts[text], ids) if self.readable[image] else None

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


def next_readable(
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
