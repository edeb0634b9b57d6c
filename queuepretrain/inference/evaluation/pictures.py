"""Small pictures of an image with its boxes or its mask, for the report."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.data.clips import preview
from queuepretrain.data.refs import ImageFile
from queuepretrain.errors import ImageError
from queuepretrain.inference.drawing import Colour, colour_of
from queuepretrain.inference.wording import one_line
from queuepretrain.tasks.tiles.grid import Extent, Region

SIDE, TEXT_SIZE, LONGEST_NAME = 420, 12, 20
MOST_NAMED = 12  # more would hide the picture
VOID = (0, 0, 0)


@dataclass(frozen=True)
class View:
    """A region of a photo, at the size in which it is shown."""

    region: Region
    photo: Extent
    picture: Image.Image

    @property
    def remark(self) -> str:
        where = f"x={self.region.left}, y={self.region.top}"
        return "" if self.region.extent == self.photo else f". Shown: the tile at {where}"

    @classmethod
    def of(cls, image: ImageFile, size: Extent, tile: Extent | None, mistakes: np.ndarray) -> "View":
        """The whole photo; or with `tile`, whose objects are small, the tile with most of `mistakes` [n, 2]."""
        region = Region(0, 0, *size)
        if tile and len(mistakes):
            extent = min(tile[0], size[0]), min(tile[1], size[1])
            _, cells, counts = np.unique(mistakes // extent, axis=0, return_inverse=True, return_counts=True)
            region = Region.around(mistakes[cells.ravel() == counts.argmax()].mean(0), extent, size)
        width, height = (max(1, round(side * SIDE / max(region.extent))) for side in region.extent)
        try:
            photo = preview(image, None if tile else SIDE)
        except ImageError:  # it was there when it was scored, and the scores are still worth having
            return cls(region, size, Image.new("RGB", (width, height), "grey"))
        box = np.multiply(region, np.tile(photo.size, 2)) / np.tile(size, 2)  # a JPEG may have been decoded smaller
        return cls(region, size, photo.resize((width, height), box=tuple(box.tolist())))

    def with_boxes(self, groups: Iterable[tuple[np.ndarray, list[str], Colour]]) -> Image.Image:
        """Each group has boxes [n, 4] in the photo's pixels, their names if they are to be shown, and a colour."""
        picture, font = self.picture.copy(), ImageFont.load_default(TEXT_SIZE)
        canvas, scale = ImageDraw.Draw(picture), np.tile(np.divide(picture.size, self.region.extent), 2)
        for boxes, names, colour in groups:
            places = (boxes - np.tile(self.region[:2], 2)) * scale
            rows = np.flatnonzero(((places[:, 2:] > 0) & (places[:, :2] < picture.size)).all(1))
            for row in rows:
                canvas.rectangle(places[row].tolist(), outline=colour, width=2)
            for row in rows[:MOST_NAMED] if names else []:
                left, top = (places[row, :2] - [0, TEXT_SIZE + 2]).clip(min=0).tolist()
                name = one_line(names[row], LONGEST_NAME)
                canvas.rectangle(canvas.textbbox((left, top), name, font), fill=colour)
                canvas.text((left, top), name, "black", font)
        return picture

    def shrunk(self, mask: np.ndarray) -> np.ndarray:
        """A whole photo's mask, as the picture shows it."""
        return np.asarray(Image.fromarray(mask).resize(self.picture.size, Image.Resampling.NEAREST, self.region))

    def with_mask(self, shrunk: np.ndarray) -> Image.Image:
        palette = np.array([*map(colour_of, range(IGNORED)), VOID], np.uint8)
        return Image.blend(self.picture, Image.fromarray(palette[shrunk]), 0.55)
