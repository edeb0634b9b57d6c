"""Predictions drawn on their images, and masks in a form that JSON can hold."""

import colorsys
import hashlib
import os
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from queuepretrain.data.annotations.mask_files import value_counts
from queuepretrain.data.clips import preview
from queuepretrain.data.images import ImageSource, opened, reading_errors
from queuepretrain.errors import ImageError, UserError
from queuepretrain.files import atomic

GOLDEN_RATIO = 0.618  # hues this far apart stay distinct for any number of classes
WHITE = (255, 255, 255)
SIGNATURE_KEY = "queuepretrain drawing"
ROWS_AT_ONCE = 256
LARGEST_TEXT = 40  # on a large photo, text in proportion would hide small objects

Colour = tuple[int, ...]


def colour_of(index: int) -> Colour:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, 0.8, 1.0))


def segments_of(mask: np.ndarray, classes: list[str], values: list[int]) -> list[dict[str, Any]]:
    """For each class in the mask: its name, its pixel count, and its region as COCO run lengths."""
    from faster_coco_eval.core import mask as run_lengths

    counts, columns, segments = value_counts(mask, max(values) + 1), np.asfortranarray(mask), []
    for name, value in zip(classes, values, strict=True):
        if counts[value]:
            region = run_lengths.encode((columns == value).view(np.uint8))
            rle = {"size": list(mask.shape), "counts": region["counts"].decode()}
            segments.append({"label": name, "value": value, "pixels": int(counts[value]), "rle": rle})
    return segments


def picture_names(files: Sequence[str], folder: Path, with_masks: bool) -> list[Path]:
    """Where each input will be drawn. Refuses at once if that would replace any file that was not drawn here."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--draw {folder} is a file: name a folder")
    if folder.resolve() in {Path(file).resolve().parent for file in files}:
        raise UserError(f"--draw {folder} holds input images, which could be overwritten: choose another folder")
    stems = [Path(file).stem for file in files]
    uses = Counter(stem.casefold() for stem in stems)
    pictures = [
        folder / (f"{stem}.png" if uses[stem.casefold()] == 1 else f"{stem}.{row}.png")
        for row, stem in enumerate(stems)
    ]
    if len({str(path).casefold() for path in _with_masks(pictures, with_masks)}) < len(
        _with_masks(pictures, with_masks)
    ):
        pictures = [folder / f"{stem}.{row}.png" for row, stem in enumerate(stems)]  # a.jpg beside a.mask.jpg
    for path in _with_masks(pictures, with_masks):
        if os.path.lexists(path) and not _is_as_drawn(path):
            raise UserError(f"--draw would overwrite {path}, which it did not draw: choose another folder")
    return pictures


def _with_masks(pictures: list[Path], with_masks: bool) -> list[Path]:
    return pictures + [_mask_name(picture) for picture in pictures if with_masks]


def _mask_name(picture: Path) -> Path:
    return picture.with_suffix(".mask.png")


def _bands(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Each with its first row. A large photo is never copied whole."""
    for top in range(0, image.height, ROWS_AT_ONCE):
        yield top, image.crop((0, top, image.width, min(top + ROWS_AT_ONCE, image.height)))


def _signature(image: Image.Image) -> str:
    digest = hashlib.sha256()
    for _, band in _bands(image):
        digest.update(band.tobytes())
    return digest.hexdigest()


def _is_as_drawn(path: Path) -> bool:
    """A drawing is signed with a hash of its pixels, so one that a user has corrected no longer counts."""
    with suppress(ImageError), reading_errors(path), opened(path) as image:
        return SIGNATURE_KEY in image.info and image.info[SIGNATURE_KEY] == _signature(image)
    return False


def _save_signed(image: Image.Image, target: Path) -> None:
    signature = PngInfo()
    signature.add_text(SIGNATURE_KEY, _signature(image))
    with atomic(target) as path:
        image.save(path, pnginfo=signature)


def draw_prediction(source: ImageSource, result: dict[str, Any], classes: list[str], target: Path) -> None:
    """Writes `target`, and for a segmentation the mask itself beside it, as NAME.mask.png."""
    image = preview(source)
    text_size = max(10, max(image.size) // 45)
    if "objects" in result:
        text_size = min(text_size, LARGEST_TEXT)
    tags: list[tuple[tuple[float, float], str, Colour]] = []  # each text's place, words and background
    for row, label in enumerate(result.get("labels", [])):
        tags.append(((0, row * (text_size + 2)), f"{label} {result['scores'][label]:.2f}", WHITE))
    if "label" in result:
        tags.append(((0, 0), f"{result['label']} {result['score']:.2f}", WHITE))
    if words := result.get("caption") or result.get("answer"):
        tags.append(((0, 0), textwrap.fill(words, max(12, min(70, image.width // 6))), WHITE))
    if "mask" in result:
        palette = np.zeros((result["mask"].max().item() + 1, 3), np.uint8)
        for row, segment in enumerate(result["segments"]):
            colour = colour_of(classes.index(segment["label"]))
            palette[segment["value"]] = colour
            tags.append(((0, row * (text_size + 2)), segment["label"], colour))
        for top, band in _bands(image):
            colours = Image.fromarray(palette[result["mask"][top : top + band.height]])
            image.paste(Image.blend(band, colours, 0.5), (0, top))
        _save_signed(Image.fromarray(result["mask"]), _mask_name(target))
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(text_size)
    for item in result.get("objects", []):
        colour = colour_of(classes.index(item["label"]))
        canvas.rectangle(item["box"], outline=colour, width=max(1, text_size // 6))
        tags.append((item["box"][:2], f"{item['label']} {item['score']:.2f}", colour))
    for place, text, background in tags:
        canvas.rectangle(canvas.textbbox(place, text, font), fill=background)
        canvas.text(place, text, "black", font)
    _save_signed(image, target)
