"""Images and texts by their content, which is how the feature cache knows them."""

from collections.abc import Sequence

import numpy as np
import xxhash

from queuepretrain.data.refs import ImageFile, exact_fingerprint

NO_KEY = bytes(16)  # under which nothing is stored


def image_key(image: ImageFile) -> bytes:
    try:
        return exact_fingerprint(image)
    except OSError:  # decoding will name it
        return NO_KEY


def text_key(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"))


def key_array(keys: Sequence[bytes]) -> np.ndarray:
    """uint8 [n, 16], which a batch can carry."""
    return np.frombuffer(b"".join(keys), np.uint8).reshape(-1, len(NO_KEY))


class ImageKeys:
    """Reads each of a list's files for its key only once."""

    def __init__(self, images: Sequence[ImageFile]) -> None:
        self.images, self._known = images, np.zeros((len(images), len(NO_KEY)), np.uint8)

    def __getitem__(self, index: int) -> bytes:
        if not self._known[index].any():
            self._known[index] = key_array([image_key(self.images[index])])
        return self._known[index].tobytes()
