"""Pictures of queries and their best matches."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps
from PIL.PngImagePlugin import PngInfo

from queuepretrain.data.clips import preview
from queuepretrain.data.images import ImageSource
from queuepretrain.files import atomic
from queuepretrain.inference.wording import columns_line, one_line

TILE, GAP, TEXT_WIDTH = 96, 10, 250
COLUMNS, LINE, LETTER = 6, 16, 7  # the last two in px
MATCH_LINES, LONGEST_CAPTION, LONGEST_CELL = 7, 90, 30
MAKER = "queuepretrain"


def draw_matches(target: Path, rows: Sequence[tuple[str, Sequence[tuple[ImageSource, bool]]]]) -> None:
    """Each row is a query and its matches, best first; a match flagged as right is framed in green."""
    pitch = TILE + GAP
    size = (TEXT_WIDTH + pitch * max(len(matches) for _, matches in rows), GAP + pitch * len(rows))
    sheet = Image.new("RGB", size, "white")
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for row, (query, matches) in enumerate(rows):
        top = GAP + row * pitch
        canvas.multiline_text((GAP, top + GAP), textwrap.fill(query, 32, max_lines=4), "black", font)
        for column, (image, right) in enumerate(matches):
            left = TEXT_WIDTH + column * pitch
            sheet.paste(_tile(image), (left, top))
            if right:
                canvas.rectangle((left - 4, top - 4, left + TILE + 3, top + TILE + 3), outline="limegreen", width=4)
    with atomic(target) as path:
        sheet.save(path)


def draw_results(target: Path, title: str, tiles: Sequence[tuple[ImageSource, str]], lines: int = 1) -> None:
    """A grid of images, each with up to `lines` of text beneath it."""
    across, down, top = (TILE + GAP) * (1 if lines == 1 else 2), TILE + GAP + lines * LINE, GAP + 2 * LINE * bool(title)
    sheet = Image.new("RGB", (GAP + across * COLUMNS, top + down * -(-len(tiles) // COLUMNS)), "white")
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    canvas.text((GAP, GAP), one_line(title, 80), "black", ImageFont.load_default(15))
    for place, (image, text) in enumerate(tiles):
        x, y = GAP + place % COLUMNS * across, top + place // COLUMNS * down
        sheet.paste(_tile(image), (x, y))
        wrapped = [line for part in text.split("\n") for line in textwrap.wrap(part, across // LETTER)]
        if len(wrapped) > lines:
            wrapped[lines - 1 :] = [wrapped[lines - 1] + "..."]
        canvas.multiline_text((x, y + TILE + 2), "\n".join(wrapped), "black", font)
    notes = PngInfo()
    notes.add_text("Software", MAKER)
    with atomic(target) as path:
        sheet.save(path, pnginfo=notes)


def match_label(match: Mapping[str, Any]) -> str:
    caption = one_line(match.get("caption", ""), LONGEST_CAPTION)
    return f"{match['score']:.3f}  {caption}\n{columns_line(match.get('columns', {}), LONGEST_CELL)}"


def is_replaceable(target: Path) -> bool:
    """A new .png, or one that `draw_results` made."""
    if target.suffix.lower() != ".png" or not target.exists():
        return target.suffix.lower() == ".png"
    with Image.open(target) as picture:
        return picture.info.get("Software") == MAKER


def _tile(image: ImageSource) -> Image.Image:
    return ImageOps.pad(preview(image, TILE), (TILE, TILE), color="white")
