"""The places where an image may live. A plain path stands for a file, which keeps millions of rows cheap."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO, Protocol, runtime_checkable

import xxhash

from queuepretrain.data import remote
from queuepretrain.data.layout.walk import find_images

HEAD_BYTES, MIDDLE_BYTES = 16384, 1024
UNCOMPRESSED = (b"BM", b"II", b"MM", b"P5", b"P6")  # a change in these leaves the size and most bytes as they were


@runtime_checkable
class ImageRef(Protocol):
    """It is hashable and can be pickled. `str` of it names it in messages, and ends with its suffix if it has one."""

    def open(self) -> BinaryIO: ...

    def fingerprint(self) -> int:
        """As `fingerprint_of` gives for its bytes."""


ImageFile = str | ImageRef


def fingerprint_of(size: int, read: Callable[[int, int], bytes]) -> int:
    """64 bits from the content alone, never 0. `read` takes a count and an offset.

    A large compressed file is known by its size, its start and its middle, and its fingerprint is odd. All others
    are hashed whole, and theirs are even.
    """
    head = read(min(size, HEAD_BYTES), 0)
    if size > HEAD_BYTES and not head.startswith(UNCOMPRESSED):
        return xxhash.xxh3_64_intdigest(head + read(MIDDLE_BYTES, size // 2), size) | 1
    return xxhash.xxh3_64_intdigest(head if size <= HEAD_BYTES else read(size, 0)) & ~1 or 2


def fingerprint_of_bytes(content: bytes) -> int:
    return fingerprint_of(len(content), lambda count, offset: content[offset : offset + count])


def fingerprint_in(file: BinaryIO, start: int, size: int) -> int:
    def read(count: int, offset: int) -> bytes:
        file.seek(start + offset)
        return file.read(count)

    return fingerprint_of(size, read)


@dataclass(frozen=True, slots=True)
class ShardMember:
    """An image inside a tar file."""

    shard: str
    name: str
    offset: int
    size: int
    known: int = 0  # its fingerprint; from `data pack`, that of the image before it was resized

    def __str__(self) -> str:
        return f"{remote.shown(self.shard)}:{self.name}"

    def read(self) -> bytes:
        with remote.open_file(self.shard) as file:
            file.seek(self.offset)
            return file.read(self.size)

    def open(self) -> BinaryIO:
        return io.BytesIO(self.read())

    def fingerprint(self) -> int:
        if self.known:
            return self.known
        with remote.open_file(self.shard) as file:
            return fingerprint_in(file, self.offset, self.size)


@dataclass(frozen=True, slots=True)
class ImageBytes:
    """An image file's content. The name's suffix tells a video from a still."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content)

    def fingerprint(self) -> int:
        return fingerprint_of_bytes(self.content)


def open_bytes(image: ImageFile | os.PathLike[str]) -> BinaryIO:
    return open(image, "rb") if isinstance(image, str | os.PathLike) else image.open()


def fingerprint(image: ImageFile) -> int:
    """Quick, and the same wherever the image lives. Raises OSError if it cannot be read."""
    if not isinstance(image, str):
        return image.fingerprint()
    try:
        with open(image, "rb", buffering=0) as file:
            return fingerprint_in(file, 0, os.fstat(file.fileno()).st_size)
    except OSError:  # for a clip's folder of frames, Windows raises PermissionError
        if not os.path.isdir(image):
            raise
    return xxhash.xxh3_64_intdigest(repr([fingerprint(str(frame)) for frame in find_images(image)]).encode()) | 1


def exact_fingerprint(image: ImageFile) -> bytes:
    """16 bytes from every byte of the image, or of a folder's frames."""
    if isinstance(image, str) and os.path.isdir(image):
        return xxhash.xxh3_128_digest(b"".join(exact_fingerprint(str(frame)) for frame in find_images(image)))
    digest = xxhash.xxh3_128()
    with open_bytes(image) as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.digest()
