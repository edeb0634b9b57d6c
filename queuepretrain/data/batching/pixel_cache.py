"""Decoded images, kept for later epochs."""

import mmap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from queuepretrain.config.preprocessing import WHOLE_PICTURE, Preprocessing
from queuepretrain.data.clips import load_frames


class PixelCache:
    """Holds as many of `images` as fit the budget. It lasts for one run, so it cannot serve an older file's pixels."""

    def __init__(
        self,
        images: Sequence[Any],
        size: tuple[int, int],
        megabytes: int,
        frames: int = 1,
        load_mask: Callable[[Any, tuple[int, int]], np.ndarray] | None = None,
        preprocessing: Preprocessing = WHOLE_PICTURE,
    ) -> None:
        self.images, self.size, self.frames, self.load_mask = images, size, frames, load_mask
        self.preprocessing = preprocessing
        self.load = load_mask or partial(load_frames, frames=frames, preprocessing=preprocessing)
        channels = 1 if load_mask else 3 * frames
        image_bytes = channels * size[0] * size[1]
        self.slots = min(len(images), max(megabytes, 0) * 2**20 // image_bytes)
        # An anonymous map costs nothing until it is written, and forked loader workers share it.
        memory = np.frombuffer(mmap.mmap(-1, self.slots * (image_bytes + 1) + 1), np.uint8)
        self.pixels = memory[: self.slots * image_bytes].reshape(self.slots, channels, *size)
        self.filled = memory[self.slots * image_bytes :]

    def __reduce__(self) -> tuple[Any, ...]:  # spawned workers share no memory, and copies would pass the budget
        return PixelCache, (self.images, self.size, 0, self.frames, self.load_mask, self.preprocessing)

    def __getitem__(self, index: int) -> np.ndarray:
        if index >= self.slots:
            return self.load(self.images[index], self.size)
        if not self.filled[index]:
            self.pixels[index] = self.load(self.images[index], self.size)
            self.filled[index] = True
        return self.pixels[index]
