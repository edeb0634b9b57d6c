"""A loaded dual encoder that takes files and strings."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.schema import Precision
from queuepretrain.data.images import ImageSource, ShardMember, load_pixels
from queuepretrain.data.pairs import distinct
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import ImageError
from queuepretrain.models.folder import ModelFolder
from queuepretrain.models.hardware import choose_device, choose_dtype, inference

if TYPE_CHECKING:
    from queuepretrain.models.image_tower import ImageTower
    from queuepretrain.models.text_tower import TextTower

# A batch's activations should stay in a CPU's cache; a GPU wants far more at once.
PIXELS_A_BATCH = {"cpu": 2**19, "cuda": 2**23}
TOKENS_A_BATCH = {"cpu": 2**10, "cuda": 2**14}
TEXTS_AT_ONCE = 2**16


class Embedder:
    """Each tower is read from disk when it is first used."""

    task = "retrieval"

    def __init__(self, folder: ModelFolder, device: str = "auto", precision: Precision = "fp32") -> None:
        self.folder, self.device = folder, choose_device(device)
        self.dtype = choose_dtype(precision, self.device)
        self.dim: int = folder.description["embed_dim"]
        self.temperature: float = folder.description["temperature"]
        self.tokenizer = Tokenizer.from_folder(folder.path, folder.description["text"]["max_tokens"])

    @cached_property
    def image_tower(self) -> "ImageTower":
        from queuepretrain.models.image_tower import ImageTower

        description = self.folder.description["image"]
        return self.folder.restore(lambda: ImageTower.from_description(description, self.dim), "image.").to(self.device)

    @cached_property
    def text_tower(self) -> "TextTower":
        from queuepretrain.models.text_tower import TextTower

        description = self.folder.description["text"]
        return self.folder.restore(lambda: TextTower.from_description(description, self.dim), "text.").to(self.device)

    def encode_images(
        self, images: ImageSource | Sequence[ImageSource], on_error: Callable[[int, str], None] | None = None
    ) -> Tensor:
        """Unit vectors [n, D] for paths or PIL images. An unreadable one raises, or with `on_error` gets NaN."""
        images = as_list(images)
        vectors = torch.full((len(images), self.dim), torch.nan)
        size = tuple(self.folder.description["image"]["size"])
        for rows, pixels in decoded_batches(images, size, images_a_batch(self.device, size), on_error):
            tower = self.image_tower
            with inference(self.device, self.dtype):
                vectors[rows] = tower(pixels.to(self.device)).cpu()
        return vectors

    def encode_texts(self, texts: str | Sequence[str]) -> Tensor:
        """Unit vectors [n, D]."""
        unique, places = distinct([texts] if isinstance(texts, str) else texts)
        vectors, tower = torch.empty(len(unique), self.dim), self.text_tower
        budget = TOKENS_A_BATCH.get(self.device.type, 2**10)
        for start in range(0, len(unique), TEXTS_AT_ONCE):
            encoded = self.tokenizer.encode(unique[start : start + TEXTS_AT_ONCE])
            order = sorted(range(len(encoded)), key=lambda row: -len(encoded[row]))  # like lengths need no padding
            done = 0
            with inference(self.device, self.dtype):
                while done < len(order):
                    rows = order[done : done + max(1, budget // len(encoded[order[done]]))]
                    batch = self.tokenizer.collate([encoded[row] for row in rows])
                    vectors[torch.tensor(rows) + start] = tower(*(part.to(self.device) for part in batch)).cpu()
                    done += len(rows)
        return vectors if len(unique) == len(places) else vectors[places]


def images_a_batch(device: torch.device, size: tuple[int, int]) -> int:
    return max(1, PIXELS_A_BATCH.get(device.type, 2**19) // (size[0] * size[1]))


def as_list(images: ImageSource | Sequence[ImageSource]) -> Sequence[ImageSource]:
    one = isinstance(images, str | os.PathLike | ShardMember) or hasattr(images, "getpixel")
    return [images] if one else list(images)  # type: ignore[list-item,arg-type]


def decoded_batches(
    images: Sequence[ImageSource], size: tuple[int, int], batch_size: int, on_error: Callable[[int, str], None] | None
) -> Iterator[tuple[list[int], Tensor]]:
    """Row numbers and their pixels. Threads decode the next batch while the caller works on this one."""

    def decode(image: ImageSource) -> np.ndarray | ImageError:
        try:
            return load_pixels(image, size)
        except ImageError as error:
            return error

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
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
            if decoded:
                yield list(decoded), torch.from_numpy(np.stack(list(decoded.values())))
