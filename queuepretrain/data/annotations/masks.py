"""Segmentation targets: which class each value of a mask stands for, and which is void."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.data.annotations.class_names import ClassNames
from queuepretrain.data.annotations.geometry import Geometry
from queuepretrain.data.annotations.legends import Legend
from queuepretrain.data.annotations.listings import read_listings
from queuepretrain.data.annotations.marks import Listing, measured, object_classes
from queuepretrain.data.annotations.mask_files import CUT, WHITE, Census, MaskFile
from queuepretrain.data.annotations.outlines import CROWD_VALUE, Outlines
from queuepretrain.data.annotations.sets import Annotated, LabelSpace, Request
from queuepretrain.errors import UserError

MAX_CLASSES = 255
UNKNOWN = -1
MIN_GREY_STEP = 16  # between values that were spread out to be visible, as 0, 128 and 255 are


@dataclass(frozen=True, eq=False)
class ClassMask:
    drawing: MaskFile | Outlines
    table: np.ndarray  # the class index of each value, shared by a set's masks

    @property
    def geometry(self) -> Geometry:
        return self.drawing.geometry

    def indices(self) -> np.ndarray:
        """uint8 [height, width]: each pixel's class, or IGNORED."""
        values = self.drawing.values()
        indices = self.table[values]
        if indices.min() == UNKNOWN:
            raise _unknown_label(self.drawing.file, values[indices == UNKNOWN][0])
        return indices.astype(np.uint8)


def read_masks(request: Request) -> list[Annotated[ClassMask]]:
    listings = read_listings(request, masks=True)
    if any(entry.mask for entry in listings[0].images):
        return _from_files(listings, request)
    return _from_outlines(listings, request)


def _from_outlines(listings: Sequence[Listing], request: Request) -> list[Annotated[ClassMask]]:
    space, skips = request.space, request.skips
    if not any(item.outline and not item.crowd for entry in listings[0].images for item in entry.objects):
        raise UserError(f"{request.data} has no polygons or masks, which segmentation needs")
    names = ClassNames(space.classes or dict.fromkeys(["background", *object_classes(listings, skips)]))
    values = space.mask_values or list(range(len(names.names)))
    space, table = LabelSpace(names.names, values, space.ignore_index), _table(values, CROWD_VALUE, request)
    parts = []
    for listing in listings:
        images, targets = [], []
        for entry, geometry in measured(listing, skips):
            drawn = [item for item in entry.objects if item.outline]
            skips.leave_out("objects with a box but no outline", len(entry.objects) - len(drawn))
            own = [0 if item.crowd else values[names.index(item.name, entry.file)] for item in drawn]
            images.append(entry.image)
            targets.append(ClassMask(Outlines.of(entry._replace(objects=drawn), geometry, own), table))
        parts.append(Annotated(space, images, targets))
    return parts


def _from_files(listings: Sequence[Listing], request: Request) -> list[Annotated[ClassMask]]:
    parts = []
    for listing in listings:
        found = measured(listing, request.skips)
        parts.append([(entry.image, MaskFile(entry.mask, size, listing.legend)) for entry, size in found if entry.mask])
    census, legend = Census([mask for part in parts for _, mask in part]), listings[0].legend
    space = request.space
    if space.mask_values:
        may_be_binary = space.mask_values == [0, WHITE]
    else:
        may_be_binary = not space.classes or len(space.classes) == 2
    is_binary = may_be_binary and space.ignore_index != WHITE and census.is_black_and_white()
    if census.jpeg and not is_binary:
        raise UserError(f"{census.jpeg}: JPEG changes a mask's values, so only black and white ones can be read")
    if space.mask_values is None:
        space = _binary_space(legend, space) if is_binary else _space_of(census, legend, request)
    values = space.mask_values or []
    table = _table(values, space.ignore_index, request)
    if is_binary and space.ignore_index is None and set(census.values) - {0, WHITE}:
        request.skips.note(f"the masks are black and white with some grey pixels, and are cut at {CUT}")
        table[:CUT], table[CUT : WHITE + 1] = 0, 1
    elif legend and not is_binary:
        _follow_names(table, legend, ClassNames(space.classes or []))
    for value, file in census.first_with.items():
        if table[value] == UNKNOWN:
            raise _unknown_label(file, value)
    return [
        Annotated(space, [image for image, _ in part], [ClassMask(mask, table) for _, mask in part]) for part in parts
    ]


def _binary_space(legend: Legend | None, typed: LabelSpace) -> LabelSpace:
    values = [value for value in (0, WHITE) if value != typed.ignore_index]
    names = list(legend.names.values()) if legend and len(legend.names) == len(values) else list(map(str, values))
    return LabelSpace(typed.classes or names, values, typed.ignore_index)


def _space_of(census: Census, legend: Legend | None, request: Request) -> LabelSpace:
    classes, _, void = request.space
    if void is None:
        void = _default_void(census, legend, request)
    values = [value for value in census.values if value != void]
    if classes:
        numbered = [value for value in range(len(classes) + 1) if value != void][: len(classes)]
        are_levels = len(values) == len(classes) and not set(values) <= set(numbered) and _are_grey_levels(values)
        return LabelSpace(classes, values if are_levels else numbered, void)
    if legend and legend.is_hint and not set(values) <= legend.names.keys():
        request.skips.note("the set's list of class names does not fit its masks' values, which name the classes")
    elif legend:
        named = [value for value in sorted(legend.names) if value != void]
        return LabelSpace([legend.names[value] for value in named], named, void)
    return LabelSpace(list(map(str, values)), values, void)


def _default_void(census: Census, legend: Legend | None, request: Request) -> int | None:
    if legend and (legend.void is not None or WHITE in legend.names):
        return legend.void
    if not census.pixels[WHITE]:
        return WHITE
    if _are_grey_levels(census.values) and len(request.space.classes or census.values) == len(census.values):
        request.skips.note(f"the masks hold grey levels, so {WHITE} is a class. If it is void, set data.ignore_index")
        return None
    if census.values == [0, 1, WHITE] and not census.white_meets_another:
        raise UserError(
            f"{census.first_with[1]} holds 0 and 1, but {census.first_with[WHITE]} holds 0 and {WHITE}: save all masks "
            f"alike, or if {WHITE} marks void, set data.ignore_index={WHITE}"
        )
    request.skips.note(f"the value {WHITE} is void: {census.pixels[WHITE] / census.pixels.sum():.1%} of the pixels")
    return WHITE


def _are_grey_levels(values: Sequence[int]) -> bool:
    return len(values) > 2 and int(np.diff(values).min()) >= MIN_GREY_STEP


def _follow_names(table: np.ndarray, legend: Legend, names: ClassNames) -> None:
    """In place. A set may number the model's classes in another order."""
    indices = {value: names.find(name) for value, name in legend.names.items() if table[value] != IGNORED}
    if None not in indices.values():
        table[list(indices)] = list(indices.values())


def _table(values: Sequence[int], void: int | None, request: Request) -> np.ndarray:
    if len(values) > MAX_CLASSES:
        raise UserError(f"{request.data} has {len(values)} classes; segmentation takes at most {MAX_CLASSES}")
    table = np.full(2**16, UNKNOWN, np.int16)
    table[list(values)] = np.arange(len(values))
    if void is not None:
        table[void] = IGNORED
    return table


def _unknown_label(file: object, value: int) -> UserError:
    return UserError(f"{file}: unknown label {value}. If it marks void, set data.ignore_index={value}")
