"""Photos and masks that are decoded once, to the disk, so that a tile costs only its own pixels."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from queuepretrain.data import remote
from queuepretrain.tasks.tiles.grid import Region


def unpacked(key: str, shape: tuple[int, ...], bands: Callable[[], Iterable[bytes]]) -> np.ndarray:
    """uint8, mapped from a file that all workers share. `bands` gives its rows, and `key` names its content."""

    def write(target: Path) -> None:
        with target.open("wb") as file:
            file.writelines(bands())

    with remote.open_cached(f"{key} {shape}", ".cells", write) as file:
        return np.memmap(file, np.uint8, "r", shape=shape)


def cut(pixels: np.ndarray, window: Region, fill: int) -> np.ndarray:
    """`fill` stands for what lies past the edges."""
    inside, (width, height) = pixels[window.slices], window.extent
    piece = np.full((height, width, *pixels.shape[2:]), fill, np.uint8)
    piece[: inside.shape[0], : inside.shape[1]] = inside
    return piece
