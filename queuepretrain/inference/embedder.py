"""A loaded dual encoder that takes files and strings."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from queuepretrain.config.derived import DEFAULT_FRAMES
from queuepretrain.config.schema import InferencePrecision
from queuepretrain.data.batching.decoding import OnError, decoded_batches
from queuepretrain.data.images import ImageSource
from queuepretrain.data.pairs import distinct
from queuepretrain.data.skips import Skips
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import UserError
from queuepretrain.inference.batching import as_list, images_a_batch
from queuepretrain.inference.loaded import Images, LoadedModel
from queuepretrain.models.description import CoCaDescription, DualEncoderDescription
from queuepretrain.models.fast.int8 import ORDINARY_TEXTS
from queuepretrain.models.folder import ModelFolder
from queuepretrain.process import rarely_collecting

if TYPE_CHECKING:
    from queuepretrain.models.towers.image import ImageTower
    from queuepretrain.models.towers.text import TextTower

TOKENS_A_BATCH = {"cpu": 2**10, "cuda": 2**14}


class Embedder(LoadedModel):
    """Each tower is read from disk when it is first used."""

    def __init__(self, folder: ModelFolder, device: str = "auto", precision: InferencePrecision = "fp32") -> None:
        super().__init__(folder, device, precision)
        assert isinstance(folder.description, DualEncoderDescription)
        self.description = described = folder.description
        self.dim, self.temperature, self.reads_text = (
            described.embed_dim,
            described.temperature,
            not described.images_only,
        )
        self.writes_captions = isinstance(described, CoCaDescription)
        self.tokenizer = Tokenizer.from_files(folder.tokenizer_files(), described.text.max_tokens)

    @cached_property
    @rarely_collecting()
    def image_tower(self) -> "ImageTower":
        from queuepretrain.models.towers.image import ImageTower

        description = self.description.image
        return self.folder.restore(lambda: ImageTower.from_description(description, self.dim), "image.").to(self.device)

    @cached_property
    @rarely_collecting()
    def text_tower(self) -> "TextTower":
        from queuepretrain.models.towers.clip_text import restored_text_tower

        description = self.description.text
        tower = self.folder.restore(lambda: restored_text_tower(description, self.dim), "text.").to(self.device)
        if tower.has_large_channels:
            self.inference.calibrate(lambda: tower(*self.tokenizer(ORDINARY_TEXTS)))
        return tower

    def pixel_batches(
        self, images: Sequence[ImageSource], on_error: OnError | None = None
    ) -> Iterator[tuple[list[int], Tensor]]:
        """A model of still images pools a few frames of a clip."""
        described = self.description.image
        size, frames = described.size, described.frames
        counts = (frames, frames if frames > 1 else DEFAULT_FRAMES)
        return decoded_batches(
            images, size, counts, images_a_batch(self.device, size, frames), on_error, described.preprocessing
        )

    def encode_images(self, images: Images, on_error: OnError | None = None) -> Tensor:
        images = as_list(images)
        vectors = torch.full((len(images), self.dim), torch.nan)
        for rows, pixels in self.pixel_batches(images, on_error):
            tower = self.image_tower
            with self.inference():
                vectors[rows] = tower(pixels.to(self.device)).cpu()
        return vectors

    def encode_texts(self, texts: str | Sequence[str]) -> Tensor:
        if not self.reads_text:
            raise UserError("this model learned from images with no text: it compares images only")
        unique, places = distinct([texts] if isinstance(texts, str) else texts)
        vectors, tower = torch.empty(len(unique), self.dim), self.text_tower
        for rows, batch in self.tokenizer.batches(unique, TOKENS_A_BATCH.get(self.device.type, 2**10)):
            with self.inference():
                vectors[rows] = tower(*(part.to(self.device) for part in batch)).cpu()
        return vectors if len(unique) == len(places) else vectors[places]


def encode_readable(model: Embedder, images: Sequence[ImageSource], skips: Skips) -> tuple[Tensor, Tensor]:
    """Vectors, and flags on the images that could be read. A model's own NaN is not a skip: it scores as a miss."""
    readable = torch.ones(len(images), dtype=torch.bool)

    def skip(row: int, problem: str) -> None:
        readable[row] = False
        skips.add_all([problem])

    vectors = model.encode_images(images, skip)
    if skips.count >= max(skips.total, 1):
        raise UserError(f"no image can be read. The first: {next(iter(skips.lost))}")
    return vectors, readable
