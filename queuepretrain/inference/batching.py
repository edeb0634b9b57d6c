"""The images of a call, and how many go through a model at once."""

import io
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from queuepretrain.data.images import ImageSource, as_image

# A batch's activations should stay in a CPU's cache; a GPU wants far more at once.
PIXELS_A_BATCH = {"cpu": 2**19, "cuda": 2**23}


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
