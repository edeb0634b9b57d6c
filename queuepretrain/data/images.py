"""The one image decoder, for training and inference alike."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from queuepretrain.data.layout.walk import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_images  # noqa: F401
from queuepretrain.data.refs import ImageBytes, ImageFile, ShardMember, open_bytes  # noqa: F401
from queuepretrain.errors import ImageError

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")  # Pillow hands some others to outside programs
MAX_PIXELS = 178_000_000
ORIENTATION_TAG = 0x0112


ImageSource = ImageFile | os.PathLike[str] | Image.Image


@contextmanager
def reading_errors(source: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ImageError(f"{source}: no such file") from None
    except Image.UnidentifiedImageError:
        raise ImageError(f"{source}: not a readable image") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ImageError(f"{source}: {error}") from None


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is past the limit of {MAX_PIXELS // 10**6} million pixels")


@contextmanager
def opened(source: Any) -> Iterator[Any]:
    """A Pillow image of which only the header has been read."""
    with open_bytes(source) as file, Image.open(file, formats=_known_formats()) as image:
        check_pixel_count(*image.size)
        yield image


def pixel_count(source: ImageSource) -> int:
    """From its header. 0 for a video, or for a file that decoding will refuse."""
    with suppress(ImageError), reading_errors(source), opened(source) as image:
        return image.width * image.height
    return 0


@cache
def _known_formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def open_image(source: ImageSource, at_least: int | None = None) -> Image.Image:
    """Upright 8-bit RGB. With `at_least`, a JPEG is decoded at the smallest scale that keeps that many px a side."""
    with reading_errors(source):
        if isinstance(source, Image.Image):
            return _to_rgb(source)
        with opened(source) as image:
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
