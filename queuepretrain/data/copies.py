"""Files with the same bytes are one image, whatever their names."""

from collections.abc import Mapping, Sequence

from queuepretrain.data.fingerprints import Fingerprints
from queuepretrain.data.pairs import ImageFile
from queuepretrain.data.skips import Skips


def originals(images: Sequence[ImageFile], skips: Skips) -> dict[ImageFile, ImageFile]:
    found = Fingerprints.of(images, skips)
    return {image: images[first] for image, first, mark in zip(images, found.first, found.marks, strict=True) if mark}


def count_shared(first: Mapping[ImageFile, ImageFile], train: Sequence[ImageFile], val: Sequence[ImageFile]) -> int:
    """How many validation images, or copies of them, are also trained on. `first` is from `originals`."""
    return len({first.get(image) for image in val}.intersection(first[image] for image in train if image in first))
