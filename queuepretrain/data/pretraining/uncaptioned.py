"""Images with no captions, from any source. They are pairs whose text is empty."""

import os
import re
from pathlib import PurePath

import numpy as np

from queuepretrain.data.annotations.layouts.mask_folders import IMAGE_WORD, MASK_ENDINGS, MASK_WORDS
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.sources.base import Source
from queuepretrain.errors import UserError

NO_TEXT = ""
FOLDERS_LOOKED_AT = 2  # masks/train/a.png


def has_text(pairs: Pairs) -> np.ndarray:
    """A flag for each row."""
    return pairs.rows[:, 1] != (pairs.texts.index(NO_TEXT) if NO_TEXT in pairs.texts else -1)


def uncaptioned_of(source: Source) -> Pairs:
    skips = source.reading.skips
    lost_before = skips.count
    listed = list(dict.fromkeys(filter(None, source.rows().images or [])))
    masks = _masks_among(listed)
    skips.leave_out("masks", len(masks))
    images = [image for image in listed if image not in masks]
    if not images:
        raise UserError(f"{source} has no images")
    skips.total += len(images) + skips.count - lost_before
    return Pairs.of(images, [NO_TEXT] * len(images))


def _masks_among(images: list[ImageFile]) -> set[ImageFile]:
    """The files that are named and placed as another image's mask, as they are in a segmentation set."""
    files = [image for image in images if isinstance(image, str)]
    # The folders that hold them all say nothing. commonpath would refuse files on two drives.
    shared = os.path.commonprefix(files).rfind(os.sep) + 1  # noqa: RUF071
    paths = {file: PurePath(file[shared:]) for file in files}
    likely = {image for image, path in paths.items() if _is_named_as_mask(path)}
    if not likely:
        return set()
    photos = {path.stem: path for image, path in paths.items() if image not in likely}

    def has_photo(mask: PurePath) -> bool:
        twins = filter(None, (photos.get(mask.stem.removesuffix(ending)) for ending in MASK_ENDINGS))
        is_lossless = mask.suffix.lower() not in (".jpg", ".jpeg")  # a class folder may be called mask, too
        return any(is_lossless or any(map(IMAGE_WORD.search, _folders(twin))) for twin in twins)

    return {image for image in likely if has_photo(paths[image])}


def _is_named_as_mask(path: PurePath) -> bool:
    in_mask_folder = any(name.startswith(MASK_WORDS) or name.endswith(MASK_WORDS) for name in _folders(path))
    return in_mask_folder or path.stem.endswith(MASK_ENDINGS[1:])


def _folders(path: PurePath) -> list[str]:
    return [re.sub(r"[\W_]", "", name.lower()) for name in path.parts[-1 - FOLDERS_LOOKED_AT : -1]]
