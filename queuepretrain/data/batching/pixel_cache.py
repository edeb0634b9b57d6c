"""Decoded images, kept for later epochs."""

import mmap
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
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
        self.channels = 1 if load_mask else 3 * frames
        image_bytes = self.channels * size[0] * size[1]
        self.slots = min(len(images), max(megabytes, 0) * 2**20 // image_bytes)
        self._arena: Arena | None = None
        # An anonymous map costs nothing until it is written, and forked loader workers share it.
        self._keep_in(mmap.mmap(-1, self.slots * (image_bytes + 1) + 1))

    def _keep_in(self, memory: mmap.mmap) -> None:
        flat = np.frombuffer(memory, np.uint8)
        self.pixels = flat[: -self.slots - 1].reshape(self.slots, self.channels, *self.size)
        self.filled = flat[-self.slots - 1 :]

    def __getstate__(self) -> dict[str, Any]:
        """Spawned workers share the memory too. Any other copy has none, or the copies would pass the budget."""
        is_shared = self.slots and get_spawning_popen() is not None
        if is_shared and self._arena is None:
            pixels, filled = self.pixels, self.filled
            self._arena = Arena(pixels.nbytes + filled.nbytes)
            self._keep_in(self._arena.buffer)
            for index in np.flatnonzero(filled):
                self.pixels[index], self.filled[index] = pixels[index], True
        state = {name: value for name, value in vars(self).items() if name not in ("pixels", "filled")}
        return state if is_shared else state | {"slots": 0, "_arena": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._keep_in(self._arena.buffer if self._arena else mmap.mmap(-1, 1))

    def __getitem__(self, index: int) -> np.ndarray:
        if index >= self.slots:
            return self.load(self.images[index], self.size)
        if not self.filled[index]:
            self.pixels[index] = self.load(self.images[index], self.size)
            self.filled[index] = True
        return self.pixels[index]
