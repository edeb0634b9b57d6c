"""Objects and masks as their files give them. Every annotation layout is read into these."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict

from queuepretrain.data.annotations.class_names import classes_among, joined_classes
from queuepretrain.data.annotations.geometry import Geometry
from queuepretrain.data.annotations.legends import Legend
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.skips import Skips
from queuepretrain.errors import ImageError


class RunLengths(TypedDict):
    """COCO's: runs of background and object in turn, down each column."""

    size: list[int]  # height, width
    counts: list[int] | str


Polygon = list[float]  # x, y, x, y, ...
Outline = list[Polygon] | RunLengths


class Marked(NamedTuple):
    """One object."""

    name: str
    box: list[float]  # left, top, right, bottom
    crowd: bool = False
    area: float | None = None
    outline: Outline | None = None

    @classmethod
    def of_polygon(cls, name: str, polygon: Polygon) -> "Marked":
        return cls(name, box_around(polygon), outline=[polygon])

    @classmethod
    def of_whole_image(cls, name: str) -> "Marked":
        return cls(name, [0, 0, 0, 0])


class MarkedImage(NamedTuple):
    image: ImageFile
    file: str  # where its annotation is written, for messages
    objects: Sequence[Marked] = ()
    frame: tuple[int, int] | None = None  # the image's width and height according to that file
    relative: bool = False  # coordinates are shares of the image's size
    mask: ImageFile | None = None
    fields: Mapping[str, object] = {}  # a table's other columns, or the entries of COCO's record of the image


class Listing(NamedTuple):
    """One part of a set."""

    images: list[MarkedImage]
    classes: list[str] | None = None  # of the objects, in order, where the layout lists them
    legend: Legend | None = None  # of the masks


def box_around(polygon: Polygon) -> list[float]:
    across, down = polygon[0::2], polygon[1::2]
    return [min(across), min(down), max(across), max(down)]


def frame_of(width: str | float | None, height: str | float | None) -> tuple[int, int] | None:
    """Some tools write no size, or zeros."""
    frame = round(float(width or 0)), round(float(height or 0))
    return frame if all(frame) else None


def object_classes(listings: Sequence[Listing], skips: Skips) -> list[str]:
    """In the layout's own order, or else sorted."""
    if listings[0].classes:
        return joined_classes([listing.classes for listing in listings])
    return classes_among([[item.name for entry in part.images for item in entry.objects] for part in listings], skips)


def measured(listing: Listing, skips: Skips) -> Iterator[tuple[MarkedImage, Geometry]]:
    """Each entry whose image can be opened."""
    skips.total += len(listing.images)
    for entry in listing.images:
        try:
            yield entry, Geometry.of(entry.image)
        except ImageError as error:
            skips.add(str(error))
    skips.enforce_limit()
