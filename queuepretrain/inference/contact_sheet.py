"""A picture of queries beside their best matches."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from queuepretrain.data.images import ImageSource, open_image
from queuepretrain.files import atomic

TILE, GAP, TEXT_WIDTH = 96, 10, 250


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
            sheet.paste(ImageOps.pad(open_image(image, TILE), (TILE, TILE), color="white"), (left, top))
            if right:
                canvas.rectangle((left - 4, top - 4, left + TILE + 3, top + TILE + 3), outline="limegreen", width=4)
    with atomic(target) as path:
        sheet.save(path)
