"""Bytes to text."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from queuepretrain.errors import UserError

MAX_TABLE_BYTES = 4 * 2**30


@contextmanager
def decoding_errors(path: Path | str, encoding: str) -> Iterator[None]:
    try:
        "".encode(encoding)
    except LookupError:
        raise UserError(f"unknown encoding '{encoding}'") from None
    try:
        yield
    except UnicodeError:
        advice = "save it as UTF-8, or name its encoding (data.encoding=cp1252, or --encoding utf-16)"
        raise UserError(f"{path} is not {encoding} text: {advice}") from None
    except gzip.BadGzipFile, zlib.error, EOFError:
        raise UserError(f"{path} is not a whole gzip file") from None


def check_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_TABLE_BYTES >> 30} GB for a table")


class _LimitedGzip(gzip.GzipFile):
    """The limit on a table's size applies to what it unpacks to."""

    def read1(self, size: int = -1) -> bytes:
        check_size(Path(self.name), self.tell())
        return super().read1(size)


@contextmanager
def open_text(path: Path, encoding: str, limited: bool = True) -> Iterator[TextIO]:
    """With any line end read as a line feed. A .gz file is unpacked as it is read."""
    with decoding_errors(path, encoding):
        if path.suffix.lower() == ".gz":
            with io.TextIOWrapper(_LimitedGzip(path) if limited else gzip.GzipFile(path), encoding) as unpacked:
                yield unpacked
        else:
            with path.open(encoding=encoding) as file:
                yield file


def read_text(path: Path, encoding: str) -> str:
    with open_text(path, encoding) as file:
        return "".join(iter(lambda: file.read(2**24), "")).removeprefix("\ufeff")


def clean_caption(text: str) -> str:
    """Web pages and fixed-width exports leave these, and a tokenizer would make other words of them."""
    return text.removeprefix("\ufeff").replace("\xa0", " ").replace("\0", "").strip()
