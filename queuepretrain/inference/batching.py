"""Files to batches of pixels, decoded ahead of the model."""

import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.preprocessing import WHOLE_PICTURE, Preprocessing
from queuepretrain.data.clips import is_clip, load_frames
from queuepretrain.data.images import ImageSource, as_image
from queuepretrain.errors import ImageError

# A batch's activations should stay in a CPU's cache; a GPU wants far more at once.
PIXELS_A_BATCH = {"cpu": 2**19, "cuda": 2**23}

OnError = Callable[[int, str], None]


def images_a_batch(device: torch.device, size: tuple[int, int], frames: int) -> int:
    return max(1, PIXELS_A_BATCH.get(device.type, 2**19) // (size[0] * size[1] * frames))


def as_list(images: object) -> Sequence[ImageSource]:
    """One image or many, each a path, a PIL image, bytes or an array. An array of four dimensions is a batch."""
    if isinstance(images, np.ndarray | Tensor):
        is_many = images.ndim == 4 or (isinstance(images, np.ndarray) and images.dtype.kind in "OU")
    else:
        is_many = isinstance(images, Iterable) and not isinstance(
            images, str | bytes | bytearray | memoryview | Mapping | io.IOBase
        )
    many = images if is_many and isinstance(images, Iterable) else [images]
    return [image if isinstance(image, str) else as_image(image, f"image {row}") for row, image in enumerate(many)]


@cache
def _decoders(process: int) -> ThreadPoolExecutor:
    """Kept between calls, which may be of one image each; a forked process needs its own."""
    return ThreadPoolExecutor(min(16, os.cpu_count() or 1))


def decoded_batches(
    images: Sequence[ImageSource],
    size: tuple[int, int],
    frames: tuple[int, int],
    batch_size: int,
    on_error: OnError | None,
    preprocessing: Preprocessing = WHOLE_PICTURE,
) -> Iterator[tuple[list[int], Tensor]]:
    """Row numbers and their pixels, in order. `frames`: how many to make of a still, and to take from a clip."""

    def decode(image: ImageSource) -> np.ndarray | ImageError:
        try:
            return load_frames(image, size, frames[is_clip(image)], preprocessing)
        except ImageError as error:
            return error

    pool = _decoders(os.getpid())
    coming = pool.map(decode, images[:batch_size])
    for start in range(0, len(images), batch_size):
        current, coming = coming, pool.map(decode, images[start + batch_size : start + 2 * batch_size])
        decoded = {}
        for row, result in enumerate(current, start):
            if not isinstance(result, ImageError):
                decoded[row] = result
            elif on_error:
                on_error(row, str(result))
            else:
                raise result
        for _, alike in itertools.groupby(decoded.items(), lambda item: len(item[1])):
            rows, pixels = zip(*alike, strict=True)
            yield list(rows), torch.from_numpy(np.stack(pixels))
