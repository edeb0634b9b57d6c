"""Each image's labels, from rows, from class folders, or from the objects and tags of an annotated set."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from queuepretrain.config.data import MEDIA_SUFFIXES
from queuepretrain.data import tables
from queuepretrain.data.annotations.class_names import ClassNames, classes_among, joined_classes
from queuepretrain.data.annotations.labels import sources_of
from queuepretrain.data.annotations.layouts.base import NoAnnotationsError, Reading, files_in
from queuepretrain.data.annotations.layouts.choice import recognise
from queuepretrain.data.annotations.layouts.coco import mentions
from queuepretrain.data.annotations.listings import read_listings
from queuepretrain.data.annotations.sets import Annotated, LabelSpace, Request
from queuepretrain.data.annotations.tags.rows import TAG_FILES, Tagged, tag_columns, tagged_rows
from queuepretrain.data.fingerprints import Fingerprints
from queuepretrain.data.layout.walk import walk, with_suffix
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.base import Source
from queuepretrain.data.sources.images import YOLO_LINES, caption_files
from queuepretrain.errors import UserError

Tags = tuple[int, ...]  # an image's classes, in order

TABLE_SUFFIXES = tuple(suffix for suffix in tables.TABLE_SUFFIXES if suffix != ".json")  # which may be COCO's


def read_tags(request: Request) -> list[Annotated[Tags]]:
    parts = _from_objects(request) if holds_objects(request) else _from_rows(request)
    if not any(parts[0].labels):
        raise UserError(f"{request.data} has no labelled image")
    if len(parts) > 1 and not any(parts[1].labels):
        request.skips.note("the part that would validate has no labels, and is not used")
        del parts[1]
    every_label = [[label for own in part.labels for label in own] for part in parts]
    declared = joined_classes([part.classes for part in parts]) if parts[0].classes else []
    names = ClassNames(request.space.classes or declared or classes_among(every_label, request.skips))
    found = [_by_image(part, names, request) for part in parts]
    if blank := sum(not tags for part in found for tags in part.targets):
        request.skips.note(f"{blank} images have no label, and count as having none of the classes")
    if request.wanted != "score" and all(len(tags) == 1 for tags in found[0].targets):
        request.skips.note("every image has exactly one label, which task=classification is made for")
    return found


def holds_objects(request: Request) -> bool:
    """Whether the set is in a layout of boxes. A table of images in its folder comes first."""
    data, config = request.data, request.config
    if not isinstance(data, Path) or not data.exists():
        return False
    if data.is_file() and data.suffix.lower() == ".json":
        return mentions(data, "categories", "category_id") or mentions(data, "result", "from_name")
    if data.is_file() and data.suffix.lower() != ".txt":
        return data.suffix.lower() in (".yaml", ".yml", ".xml")
    for table in files_in(data, *TABLE_SUFFIXES):
        if tables.has_columns(table, tag_columns(config), config.encoding):
            return False
    if data.is_dir() and _has_tag_files(data, config.encoding):
        return False
    with suppress(NoAnnotationsError):
        return bool(recognise(data, Reading(config, Skips(quiet=True), masks=False, tags=True)))
    return False


def _has_tag_files(folder: Path, encoding: str) -> bool:
    """YOLO too may have a .txt file beside each image, with numbers in it."""
    files = walk(folder)
    beside = caption_files(with_suffix(files, MEDIA_SUFFIXES), set(files)).values()
    first = next(filter(None, (" ".join(tables.read_text(Path(file), encoding).split()) for file in beside)), None)
    return first is not None and not (YOLO_LINES.fullmatch(first) and "." in first)


def _from_objects(request: Request) -> list[Tagged]:
    return [
        Tagged(
            [entry.image for entry in listing.images],
            [[item.name for item in entry.objects] for entry in listing.images],
            listing.classes,
        )
        for listing in read_listings(request, masks=False, tags=True)
    ]


def _from_rows(request: Request) -> list[Tagged]:
    data = request.data
    has_no_table = isinstance(data, Path) and data.is_dir() and not with_suffix(walk(data), tables.TABLE_SUFFIXES)
    sources = sources_of(request, [*tag_columns(request.config), *([TAG_FILES] if has_no_table else [])])
    rows = [source.rows() for source in sources]
    if sources[0].layout == "class folders" and "text" not in rows[0].cells:
        return list(map(_from_class_folders, sources))
    if "text" in rows[0].cells:
        request.skips.note("each image's labels are read from the text file beside it")
    return tagged_rows(rows, request)


def _from_class_folders(source: Source) -> Tagged:
    """An image has the label of each folder that holds a copy of it."""
    rows = source.rows()
    filed = [(image, label) for image, label in zip(rows.images or [], rows.cells["label"], strict=True) if label]
    source.reading.skips.leave_out("images in no class folder", len(rows) - len(filed))
    images = [image for image, _ in filed]
    prints = Fingerprints.of(images, Skips(quiet=True))
    firsts = [images[prints.first[row]] if prints.readable[row] else image for row, image in enumerate(images)]
    return Tagged(firsts, [[label] for _, label in filed])


def _by_image(part: Tagged, names: ClassNames, request: Request) -> Annotated[Tags]:
    classes_of: dict[ImageFile, set[int]] = defaultdict(set)
    for image, labels in zip(part.images, part.labels, strict=True):
        if image:
            classes_of[image].update(names.index(label, f"{request.data} ({image})") for label in labels)
        else:
            request.skips.leave_out("rows with no image")
    request.skips.total += len(classes_of)
    return Annotated(LabelSpace(names.names), list(classes_of), [tuple(sorted(own)) for own in classes_of.values()])
