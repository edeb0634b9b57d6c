"""Files, stored images and tables as one tar, made while it is sent."""

import tarfile
from collections.abc import Iterator
from pathlib import Path

from queuepretrain.data.refs import ImageBytes, ImageRef, ShardMember
from queuepretrain.data.tables.parquet import ParquetCell

CHUNK = 2**20

Content = Path | ImageRef


class Archive:
    def __init__(self) -> None:
        self.members: dict[str, Content] = {}

    def add_text(self, name: str, text: str) -> str:
        self.members[name] = ImageBytes(name, text.encode())
        return name

    @property
    def size(self) -> int:
        """To within its headers for long names."""
        return sum(tarfile.BLOCKSIZE + _padded(_size(content)) for content in self.members.values())

    def chunks(self) -> Iterator[bytes]:
        buffer = bytearray()
        for name, content in self.members.items():
            header = tarfile.TarInfo(name)
            header.size = _size(content)
            buffer += header.tobuf()
            with content.open("rb") if isinstance(content, Path) else content.open() as file:
                while piece := file.read(CHUNK):
                    buffer += piece
                    if len(buffer) >= CHUNK:
                        yield bytes(buffer)
                        buffer.clear()
            buffer += bytes(_padded(header.size) - header.size)
        yield bytes(buffer + bytes(2 * tarfile.BLOCKSIZE))


def _size(content: Content) -> int:
    if isinstance(content, Path):
        return content.stat().st_size
    if isinstance(content, ShardMember | ParquetCell):
        return content.size
    return len(content.open().read())


def _padded(size: int) -> int:
    return size + -size % tarfile.BLOCKSIZE
