"""The one image decoder, for training and inference alike."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from queuepretrain.errors import ImageError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".jfif", ".ppm")
ORIENTATION_TAG = 0x0112


class ShardMember(NamedTuple):
    """An image inside a tar file."""

    shard: str
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.shard}:{self.name}"

    def read(self) -> bytes:
        with open(self.shard, "rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


ImageSource = str | os.PathLike[str] | ShardMember | Image.Image


def find_images(folder: Path) -> list[Path]:
    """Every image under `folder`, sorted, without the hidden files that macOS and notebooks leave."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in files if name.lower().endswith(IMAGE_SUFFIXES) and name[0] != "."]
    return sorted(found)


@contextmanager
def reading_errors(source: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ImageError(f"{source}: no such file") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ImageError(f"{source}: {error}") from None


def open_image(source: ImageSource, at_least: int | None = None) -> Image.Image:
    """Upright 8-bit RGB. With `at_least`, a JPEG is decoded at the smallest scale that keeps that many px a side."""
    with reading_errors(source):
        if isinstance(source, Image.Image):
            return _to_rgb(source)
        with Image.open(io.BytesIO(source.read()) if isinstance(source, ShardMember) else source) as image:
            if at_least:
                image.draft("RGB", (at_least, at_least))
            image.load()
            return _to_rgb(image)


def load_pixels(source: ImageSource, size: tuple[int, int]) -> np.ndarray:
    """uint8 [3, height, width]: the whole picture, resized and never cropped."""
    image = open_image(source, max(size)).resize(size[::-1], Image.Resampling.BICUBIC)
    return np.asarray(image).transpose(2, 0, 1)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.getexif().get(ORIENTATION_TAG, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
