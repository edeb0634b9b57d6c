"""Files with the same bytes are one image, whatever their names."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence

from queuepretrain.data import remote
from queuepretrain.data.images import ShardMember
from queuepretrain.data.pairs import ImageFile
from queuepretrain.data.skips import Skips

SAMPLE_BYTES = 1024


def originals(images: Sequence[ImageFile], skips: Skips) -> dict[ImageFile, ImageFile]:
    """Each image's first copy. Images that cannot be opened are left out and counted in `skips`."""
    marks: dict[ImageFile, bytes] = {}
    for image in images:
        try:
            marks[image] = _digest(image, whole=False)
        except IsADirectoryError:  # a clip's frames
            marks[image] = os.fsencode(str(image))
        except OSError as error:
            skips.add(f"{image}: {str(error.strerror).lower()}")
    counts = Counter(marks.values())
    first: dict[bytes, ImageFile] = {}
    return {
        image: first.setdefault(_digest(image, whole=True), image) if counts[mark] > 1 else image
        for image, mark in marks.items()
    }


def count_shared(first: Mapping[ImageFile, ImageFile], train: Sequence[ImageFile], val: Sequence[ImageFile]) -> int:
    """How many validation images, or copies of them, are also trained on. `first` is from `originals`."""
    return len({first.get(image) for image in val}.intersection(first[image] for image in train if image in first))


def _digest(image: ImageFile, whole: bool) -> bytes:
    """The size and a slice from the middle tell nearly all files apart without reading them."""
    with remote.open_file(image.shard) if isinstance(image, ShardMember) else open(image, "rb", buffering=0) as file:
        start, size = image[2:] if isinstance(image, ShardMember) else (0, os.fstat(file.fileno()).st_size)
        skip = 0 if whole else size // 2
        file.seek(start + skip)
        content = file.read(size if whole else min(SAMPLE_BYTES, size - skip))
    return hashlib.blake2b(b"%d:" % size + content, digest_size=16).digest()
