"""What a list of images holds: which can be opened, which are copies, and a digest of them all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from queuepretrain.data.refs import ImageFile, ShardMember, exact_fingerprint, fingerprint
from queuepretrain.data.skips import Skips


@dataclass(frozen=True)
class Fingerprints:
    """One entry for each image of a list. Files with the same bytes are one image, whatever their names."""

    marks: np.ndarray  # uint64; 0 where the image cannot be opened
    first: np.ndarray  # the place of its first copy in the list

    @classmethod
    def of(cls, images: Sequence[ImageFile], skips: Skips) -> "Fingerprints":
        """Images that cannot be opened are counted in `skips`."""
        marks = np.fromiter((_mark(image, skips) for image in images), np.uint64, len(images))
        _, places, groups, counts = np.unique(marks, return_index=True, return_inverse=True, return_counts=True)
        first = places[groups]
        exact: dict[ImageFile, bytes] = {}
        place_of: dict[bytes, int] = {}
        for place in np.flatnonzero((counts[groups] > 1) & (marks % 2 == 1)).tolist():  # alike in the sampled bytes
            image = images[place]
            if image not in exact:
                exact[image] = exact_fingerprint(image)
            first[place] = place_of.setdefault(exact[image], place)
        return cls(marks, first)

    @property
    def readable(self) -> np.ndarray:
        return self.marks != 0

    def count_shared(self, boundary: int) -> int:
        """How many different images from place `boundary` on also come before it."""
        first = self.first[boundary:][self.readable[boundary:]]
        return len(np.unique(first[first < boundary]))


def first_copies(images: list[ImageFile]) -> list[ImageFile]:
    """Stored images, each replaced by its first copy. Paths stay as they are."""
    places = [place for place, image in enumerate(images) if not isinstance(image, str)]
    stored = [images[place] for place in places]
    found, merged = Fingerprints.of(stored, Skips(quiet=True)), list(images)
    for place, first, mark in zip(places, found.first.tolist(), found.marks.tolist(), strict=True):
        if mark:
            image = stored[first]
            merged[place] = replace(image, known=mark) if isinstance(image, ShardMember) else image
    return merged


def _mark(image: ImageFile, skips: Skips) -> int:
    try:
        return fingerprint(image)
    except OSError as error:
        skips.add(f"{image}: {str(error.strerror).lower()}")
    except ValueError:  # a NUL or half a character in its name
        skips.add(f"{image!r}: not a file name")
    return 0
