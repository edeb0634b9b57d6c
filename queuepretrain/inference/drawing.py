"""Predictions drawn on their images, and masks in a form that JSON can hold."""

import colorsys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from queuepretrain.data.clips import preview
from queuepretrain.files import atomic

GOLDEN_RATIO = 0.618  # hues this far apart stay distinct for any number of classes


def _colour(index: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, 0.8, 1.0))


def segments_of(mask: np.ndarray, classes: list[str], values: list[int]) -> list[dict[str, Any]]:
    """For each class in the mask: its name, its pixel count, and its region as COCO run lengths."""
    from faster_coco_eval.core import mask as run_lengths

    counts, columns, segments = np.bincount(mask.ravel(), minlength=max(values) + 1), np.asfortranarray(mask), []
    for name, value in zip(classes, values, strict=True):
        if counts[value]:
            region = run_lengths.encode((columns == value).view(np.uint8))
            rle = {"size": list(mask.shape), "counts": region["counts"].decode()}
            segments.append({"label": name, "value": value, "pixels": int(counts[value]), "rle": rle})
    return segments


def draw_prediction(source: str, result: dict[str, Any], classes: list[str], target: Path) -> None:
    """Writes `target`, and for a segmentation the mask itself beside it, as NAME.mask.png."""
    image = preview(source)
    tags = [((0, 0), f"{result['label']} {result['score']:.2f}", (255, 255, 255))] if "label" in result else []
    if words := result.get("caption") or result.get("answer"):
        tags.append(((0, 0), textwrap.fill(words, max(12, min(70, image.width // 6))), (255, 255, 255)))
    text_size = max(10, max(image.size) // 45)
    if "mask" in result:
        palette = np.zeros((result["mask"].max().item() + 1, 3), np.uint8)
        for row, segment in enumerate(result["segments"]):
            palette[segment["value"]] = colour = _colour(classes.index(segment["label"]))
            tags.append(((0, row * (text_size + 2)), segment["label"], colour))  # type: ignore[arg-type]
        image = Image.blend(image, Image.fromarray(palette[result["mask"]]), 0.5)
        with atomic(target.with_suffix(".mask.png")) as path:
            Image.fromarray(result["mask"]).save(path)
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(text_size)
    for item in result.get("objects", []):
        colour = _colour(classes.index(item["label"]))
        canvas.rectangle(item["box"], outline=colour, width=max(1, text_size // 6))
        tags.append((item["box"][:2], f"{item['label']} {item['score']:.2f}", colour))  # type: ignore[arg-type]
    for place, text, background in tags:
        canvas.rectangle(canvas.textbbox(place, text, font), fill=background)
        canvas.text(place, text, "black", font)
    with atomic(target) as path:
        image.save(path)
