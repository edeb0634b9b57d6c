"""A picture of class values for each image: in a twin folder such as masks/, or beside it as NAME_mask.png."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from queuepretrain.config.data import IMAGE_SUFFIXES
from queuepretrain.data.annotations.layouts.base import (
    Found,
    NoAnnotationsError,
    Parts,
    Reading,
    enclosing,
    files_in,
    folder_within,
    folders_in,
    images_under,
    stem_of,
    subfolder,
)
from queuepretrain.data.annotations.layouts.lists import ReadFiles, parts_of, read_listed, root_of_list, split_lists
from queuepretrain.data.annotations.legends import Legend, legend_among
from queuepretrain.data.annotations.marks import Listing, MarkedImage
from queuepretrain.data.layout.parts import split_of
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

NAME = "images and masks"
IMAGE_WORD = re.compile("jpegimages|images?|imgdir|imgs?")
MASK_WORDS = (  # in order of preference
    "masks", "mask", "segmentationclass", "annotations", "labels", "anndir", "annot", "segmentations",
    "groundtruth", "gt",
)  # fmt: skip
MASK_ENDINGS = ("", "_mask", "-mask", "_masks", "_segmentation", "_seg", "_label", "_gt", "_L")


def find_mask_folders(source: Path, reading: Reading) -> Found | None:
    if not reading.masks:
        return None
    if source.is_file():
        return _from_list(source, reading) if source.suffix.lower() == ".txt" else None
    if twins := _twins_in(source):
        return _from_twins(source, twins, reading)
    for inner in (source, source.parent):  # masks/ or images/train/, named in place of the set
        for images, masks in _twins_in(inner.parent).items():
            if inner in (images, masks) and (images / source.relative_to(inner)).is_dir():
                parts = _parts(inner.parent, images, masks, source.relative_to(inner), reading)
                return Found(NAME, source, parts, is_piece=True)
    return _from_masks_beside(source, reading)


def _twins_in(root: Path) -> dict[Path, Path]:
    """Each folder of images with its folder of masks: images/ and masks/, train_images/ and train_masks/, and so on."""
    by_name = {re.sub(r"[\W_]", "", folder.name.lower()): folder for folder in folders_in(root)}
    twins = {}
    for name, folder in by_name.items():
        rest = IMAGE_WORD.sub("", name)
        for word in MASK_WORDS:
            masks = by_name.get(rest + word) or by_name.get(word + rest)
            if masks and masks != folder and images_under(masks):
                twins[folder] = masks
                break
    return twins


def _from_twins(root: Path, twins: dict[Path, Path], reading: Reading) -> Found:
    plain = subfolder(root, "images", "jpegimages")
    if plain in twins or (len(twins) == 1 and not split_of(next(iter(twins)).name)):
        images = plain if plain and plain in twins else next(iter(twins))
        return Found(NAME, twins[images], _parts(root, images, twins[images], Path(), reading))
    parts: Parts = {}
    for images, masks in twins.items():
        if split_of(images.name) in parts:
            raise UserError(f"{root} has several folders of images with masks ({', '.join(f.name for f in twins)})")
        parts[split_of(images.name)] = partial(_reader(root, images, masks, reading), images_under(images))
    return Found(NAME, next(iter(twins.values())), parts)


def _parts(root: Path, images: Path, masks: Path, within: Path, reading: Reading) -> Parts:
    files = images_under(images / within)
    if masks.name.lower() == "segmentationclass":  # VOC has masks for only some of its images
        drawn = set(map(stem_of, images_under(masks)))
        files = [file for file in files if stem_of(file) in drawn]
    lists = {} if within.parts else split_lists(root, "segmentation")
    return parts_of(files, images / within, lists, _reader(root, images, masks, reading), reading.config.encoding)


def _from_list(file: Path, reading: Reading) -> Found | None:
    root = root_of_list(file)
    twins = _twins_in(root)
    if len(twins) != 1:
        return None
    ((images, masks),) = twins.items()
    read = _reader(root, images, masks, reading)
    part = partial(read_listed, file, images_under(images), read, reading.config.encoding)
    return Found(NAME, file, {None: part}, is_piece=True)


def _from_masks_beside(folder: Path, reading: Reading) -> Found | None:
    files = files_in(folder, *IMAGE_SUFFIXES)
    images = [str(file) for file in files if not file.stem.lower().endswith("_mask")]
    if not images or len(images) == len(files):
        return None
    legend = _legend_near(folder, reading)
    return Found(NAME, folder, {None: partial(pair_masks, lambda _: folder, legend, images)})


def _reader(root: Path, images: Path, masks: Path, reading: Reading) -> ReadFiles:
    twin_of = cache(lambda folder: folder_within(masks, folder.relative_to(images)))
    return partial(pair_masks, lambda image: twin_of(image.parent), _legend_near(root, reading))


def _legend_near(root: Path, reading: Reading) -> Legend | None:
    files = [file for folder in reversed(enclosing(root, ())) for file in files_in(folder, ".txt", ".csv")]
    return legend_among(files, reading.config.encoding)


def pair_masks(
    folder_of: Callable[[Path], Path | None], legend: Legend | None, images: Sequence[str], skips: Skips
) -> Listing:
    """`folder_of` gives the folder of an image's mask."""

    @cache
    def masks_in(folder: Path | None) -> dict[str, Path]:
        files = files_in(folder, *IMAGE_SUFFIXES) if folder else []
        return {stem_of(file): file for file in sorted(files, key=lambda file: file.suffix.lower() == ".png")}

    def mask_of(image: Path) -> Path | None:
        folder = folder_of(image)
        masks, endings = masks_in(folder), MASK_ENDINGS[1:] if folder == image.parent else MASK_ENDINGS
        stems = [*(stem_of(image) + ending for ending in endings), image.name]
        return next((masks[stem] for stem in stems if stem in masks), None)

    found = {image: mask_of(Path(image)) for image in images}
    for image, mask in found.items():
        if mask is None:
            error = UserError if any(found.values()) else NoAnnotationsError
            raise error(f"{image} has no mask: expected {stem_of(image)}.png in {folder_of(Path(image)) or 'masks/'}")
    return Listing([MarkedImage(image, str(mask), mask=str(mask)) for image, mask in found.items()], legend=legend)
