"""Batches of pairs for training, and of distinct images or texts for validation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from queuepretrain.data.order import rows_of_step
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.pixel_cache import PixelCache
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import ImageError

Batch = dict[str, Any]  # each has "problems": a message for every image that could not be read


class PairBatches:
    def __init__(self, pairs: Pairs, tokenizer: Tokenizer, size: tuple[int, int], cache_mb: int) -> None:
        self.pairs, self.tokenizer = pairs, tokenizer
        self.pixels = PixelCache(pairs.images, size, cache_mb)
        self.readable: np.ndarray | None = None  # set once the images' features are cached: no pixels are needed

    def of_step(self, step: int, batch_size: int, seed: int, chunk_size: int | None, few_shapes: bool) -> Batch:
        return self.of_rows(rows_of_step(step, batch_size, len(self.pairs), seed), chunk_size, few_shapes)

    def of_rows(self, rows: Sequence[int], chunk_size: int | None = None, few_shapes: bool = False) -> Batch:
        """`pixels` [B, 3, H, W], `texts` (a TextBatch for each chunk) and `ids` [B, 2]."""
        problems: list[str] = []
        readable = [next_readable(row, len(self.pairs), self._pixels_of_row, problems) for row in rows]
        ids = self.pairs.rows[[row for row, _ in readable]]
        encoded = self.tokenizer.encode([self.pairs.texts[index] for index in ids[:, 1]])
        size = chunk_size or len(rows)
        return {
            "pixels": torch.from_numpy(np.stack([pixels for _, pixels in readable])),
            "texts": [self.tokenizer.collate(encoded[i : i + size], few_shapes) for i in range(0, len(rows), size)],
            "ids": torch.from_numpy(ids),
            "problems": problems,
        }

    def _pixels_of_row(self, row: int) -> np.ndarray | None:
        image = self.pairs.rows[row, 0]
        if self.readable is None:
            return self.pixels[image]
        return np.empty(0, np.uint8) if self.readable[image] else None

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
        found, pixels, problems = readable_pixels(self.pixels, indices)
        return {"side": side, "indices": found, "inputs": (pixels,), "problems": problems}


def next_readable(
    row: int, count: int, read: Callable[[int], np.ndarray | None], problems: list[str]
) -> tuple[int, np.ndarray]:
    """The next row stands in for an unreadable one, which keeps batches full and runs repeatable."""
    for candidate in range(row, row + count):
        try:
            if (pixels := read(candidate % count)) is not None:
                return candidate % count, pixels
        except ImageError as error:
            problems.append(str(error))
    raise ImageError(f"no training image can be read. {' '.join(problems[:1])}")


def readable_pixels(cache: PixelCache, indices: Sequence[int]) -> tuple[list[int], torch.Tensor | None, list[str]]:
    """The indices that can be read, their pixels, and what is wrong with the others."""
    decoded, problems = {}, []
    for index in indices:
        try:
            decoded[index] = cache[index]
        except ImageError as error:
            problems.append(str(error))
    return list(decoded), torch.from_numpy(np.stack(list(decoded.values()))) if decoded else None, problems
