"""Decoded images, kept for later epochs."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from queuepretrain.data.images import load_pixels


class PixelCache:
    """Holds as many of `images` as fit the budget. It lasts for one run, so it cannot serve an older file's pixels."""

    def __init__(
        self,
        images: Sequence[Any],
        size: tuple[int, int],
        megabytes: int,
        load: Callable[[Any, tuple[int, int]], np.ndarray] = load_pixels,
        channels: int = 3,
    ) -> None:
        self.images, self.size, self.load, self.channels = images, size, load, channels
        image_bytes = channels * size[0] * size[1]
        self.slots = min(len(images), max(megabytes, 0) * 2**20 // image_bytes)
        # An anonymous map costs nothing until it is written, and forked loader workers share it.
        memory = np.frombuffer(mmap.mmap(-1, self.slots * (image_bytes + 1) + 1), np.uint8)
        self.pixels = memory[: self.slots * image_bytes].reshape(self.slots, channels, *size)
        self.filled = memory[self.slots * image_bytes :]

    def __reduce__(self) -> tuple[Any, ...]:  # spawned workers share no memory, and copies would pass the budget
        return PixelCache, (self.images, self.size, 0, self.load, self.channels)

    def __getitem__(self, index: int) -> np.ndarray:
        if index >= self.slots:
            return self.load(self.images[index], self.size)
        if not self.filled[index]:
            self.pixels[index] = self.load(self.images[index], self.size)
            self.filled[index] = True
        return self.pixels[index]
