"""Files to batches of pixels, decoded ahead of the model."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.preprocessing import WHOLE_PICTURE, Preprocessing
from queuepretrain.data.clips import is_clip, load_frames
from queuepretrain.data.images import ImageSource
from queuepretrain.errors import ImageError

OnError = Callable[[int, str], None]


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
