"""The one image decoder, for training and inference alike."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from queuepretrain.config.preprocessing import WHOLE_PICTURE, Preprocessing
from queuepretrain.data.preprocessing import fitted
from queuepretrain.data.refs import ImageBytes, ImageFile, ImageRef, ShardMember, open_bytes
from queuepretrain.errors import ImageError, UserError

# Pillow hands some others to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "HEIF")
MAX_PIXELS = 178_000_000
ORIENTATION_TAG = 0x0112
FULL_RANGES = (255, 1023, 4095, 16383, 65535)  # 8, 10, 12, 14 and 16 bits
CHANNELS = (1, 3, 4)


ImageSource = ImageFile | os.PathLike[str] | Image.Image


@contextmanager
def reading_errors(source: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ImageError(f"{source}: no such file") from None
    except Image.UnidentifiedImageError:
        raise ImageError(f"{source}: not a readable image") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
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
    from pillow_heif import register_heif_opener

    register_heif_opener()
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
            is_deep = image.mode == "RGB" and any(";16" in str(tile[3]) for tile in image.tile)
            image.load()
            if is_deep and image.format in ("PNG", "TIFF"):  # Pillow keeps the high byte alone
                return Image.fromarray(_to_8_bits(np.asarray(_to_rgb(image)).astype(np.uint16) << 8))
            return _to_rgb(image)


def load_pixels(source: ImageSource, size: tuple[int, int], preprocessing: Preprocessing = WHOLE_PICTURE) -> np.ndarray:
    """uint8 [3, height, width]. By default the whole picture, resized and never cropped."""
    image = open_image(source, round(max(size) * preprocessing.zoom) if preprocessing.reduced_jpeg else None)
    return np.asarray(fitted(image, size, preprocessing)).transpose(2, 0, 1)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.getexif().get(ORIENTATION_TAG, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        image = Image.fromarray(_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(values: np.ndarray) -> np.ndarray:
    """White is the top of the smallest usual range that holds the picture. One that none holds is stretched."""
    if values.dtype.kind == "f":
        values = np.where(np.isfinite(values), values, 0)
    low, high = values.min().item(), values.max().item()
    if low < 0 or high > FULL_RANGES[-1]:
        return ((values.astype(np.float64) - low) * (255 / ((high - low) or 1))).round().astype(np.uint8)
    if values.dtype.kind == "f" and high <= 1:
        return (values * 255).round().astype(np.uint8)
    top = next(top for top in FULL_RANGES if high <= top)
    return (values.astype(np.uint16) >> (top.bit_length() - 8)).astype(np.uint8)


def as_image(value: object, name: str) -> ImageSource:
    """What a Python caller gives as one image: also bytes, an open file, an array, or the hub's {bytes, path}."""
    match value:
        case str() | os.PathLike() | Image.Image() | ShardMember() | ImageBytes():
            return value
        case bytes() | bytearray() | memoryview():
            return ImageBytes(name, bytes(value))
        case {"bytes": bytes(content)} if content:
            return ImageBytes(name, content)
        case {"path": str(path)}:
            return path
        case io.IOBase():
            return ImageBytes(name, value.read())
        case ImageRef():
            return value
    if hasattr(value, "__array__"):
        return _picture_of(np.asarray(value.detach().cpu() if hasattr(value, "detach") else value), name)
    raise UserError(f"{name} is a {type(value).__name__}: give a path, bytes, an array or a PIL image")


def _picture_of(array: np.ndarray, name: str) -> Image.Image:
    if array.ndim == 3 and array.shape[2] not in CHANNELS and array.shape[0] in CHANNELS:
        array = array.transpose(1, 2, 0)
    is_picture = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNELS)
    if not is_picture or not array.size or array.dtype.kind not in "buif":
        raise UserError(f"{name} is a {array.dtype} array of shape {array.shape}: give [H, W], [H, W, C] or [C, H, W]")
    if array.min() < 0:
        raise UserError(f"{name} has negative values: give its pixels from 0 to 255 or from 0 to 1, not normalised")
    if array.dtype != np.uint8:
        array = _to_8_bits(array.astype(np.float32) if array.dtype == bool else array)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def image_cell(value: object, name: str) -> ImageFile | list[object]:
    """A record's image as a name, or as bytes. A blank is an empty name. The reader refuses a list."""
    if value is None or isinstance(value, str | int | float):
        return "" if value is None or value != value else str(value).strip()
    if isinstance(value, list):
        return value
    image = as_image(value, name)
    if isinstance(image, Image.Image):
        file = io.BytesIO()
        open_image(image).save(file, "png", compress_level=1)
        return ImageBytes(name, file.getvalue())
    return os.fspath(image) if isinstance(image, os.PathLike) else image
