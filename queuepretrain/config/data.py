"""The settings that name data and say how to read it."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from queuepretrain.config.access import Open, Uploaded
from queuepretrain.config.schema import Location, Section
from queuepretrain.errors import UserError

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".jfif", ".ppm", ".heic", ".heif",
)  # fmt: skip
VIDEO_SUFFIXES = (".mp4", ".webm", ".mov", ".mkv", ".m4v", ".avi")
MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
IN_MEMORY = "(data in memory)"


class NotDataError(UserError, ValueError):
    """Also a ValueError, so that a setting's error names the setting."""


class InMemory:
    """A list of records, a datasets.Dataset or a data frame. Settings refer to it and never copy it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: object) -> "InMemory":
        return self

    def __repr__(self) -> str:
        return IN_MEMORY


Data = Path | str | InMemory | list[Path | str | InMemory]  # a str is a URL


def as_source(value: object) -> Data:
    """What a user gives as a data set. A URL stays text, since Path would fold its slashes."""
    if isinstance(value, list | tuple):
        if not value:
            raise NotDataError("the list of data is empty")
        if all(map(_is_source, value)):
            return [_one_source(member) for member in value]
        return InMemory(list(value))
    return _one_source(value)


def _is_source(value: object) -> bool:
    """As opposed to a record or an image."""
    if isinstance(value, str | os.PathLike):
        return not os.fspath(value).lower().endswith(MEDIA_SUFFIXES) or "*" in os.fspath(value)
    return isinstance(value, InMemory) or hasattr(value, "column_names") or hasattr(value, "iloc")


def _one_source(value: object) -> Path | str | InMemory:
    if isinstance(value, InMemory):
        return value
    if isinstance(value, str) and value == IN_MEMORY:
        raise NotDataError("this run's data was given in Python: give it there again")
    if isinstance(value, str | os.PathLike):
        return value if isinstance(value, str) and "://" in value else Path(value).expanduser().resolve()
    if hasattr(value, "num_rows") or hasattr(value, "iloc"):
        return InMemory(value)
    raise NotDataError(
        "expected a path, a URL, a list of sources or records, or a datasets.Dataset that is not streamed"
    )


def is_in_memory(data: Data | None) -> bool:
    return any(isinstance(member, InMemory) for member in (data if isinstance(data, list) else [data]))


def _as_text(data: Data) -> str | list[str]:
    return list(map(str, data)) if isinstance(data, list) else str(data)


Source = Annotated[Data, PlainValidator(as_source), PlainSerializer(_as_text, when_used="json")]


class ReadConfig(Section):
    image_column: Open[str | None] = None
    """The table's column of image paths, if it has no usual name."""
    text_column: Open[str | None] = None
    """The table's column of captions, if it has no usual name; or several, as `title,description`."""
    label_column: Open[str | None] = None
    """The table's column of class labels, if it has no usual name."""
    encoding: Open[str] = "utf-8"
    """Encoding of tables and caption files."""
    image_root: Uploaded[Location | None] = None
    """The folder that relative image paths start from. Default: the table's folder."""
    max_skipped: Open[float] = Field(default=0.1, ge=0, le=1)
    """Stop when more than this share of the images is unreadable. One bad image is always let through."""


class DataConfig(ReadConfig):
    train: Uploaded[Source | None] = None
    """The training set. Required."""
    val: Uploaded[Source | None] = None
    """The validation set. Default: the validation part of `data.train`, or else a slice held out of it."""
    holdout: Open[float] = Field(default=0.05, ge=0, le=0.5)
    """With no other validation set, the share of images held out, at most 1,000. 0 holds none out."""
    workers: int | None = Field(default=None, ge=0)
    """Loader processes. Default: none on a CPU, up to 8 beside a GPU."""
    cache_mb: int = Field(default=2048, ge=0)
    """Memory for decoded images, and again for a frozen tower's features."""


class ExtraSource(Section):
    path: Uploaded[Source]
    """A further training set: captioned pairs, or labelled images."""
    weight: Open[float | None] = Field(default=None, gt=0, lt=1)
    """Its share of the samples. Default: in proportion to its rows. `data.train` gets what is left."""
    image_column: Open[str | None] = None
    """As `data.image_column`."""
    text_column: Open[str | None] = None
    """As `data.text_column`."""
    label_column: Open[str | None] = None
    """Train on this column's labels, as text."""


class PairDataConfig(DataConfig):
    sources: dict[str, ExtraSource] = {}
    label_template: Open[str] = Field(default="a photo of a {}", pattern=r"\{\}")
    """How a class label becomes a caption."""
    captions: Open[bool] = True
    """False reads the images alone, for a teacher to teach, whatever captions or labels they have."""

    @model_validator(mode="after")
    def _leaves_a_share(self) -> "PairDataConfig":
        if sum(source.weight or 0 for source in self.sources.values()) >= 1:
            raise ValueError("the weights of data.sources are shares of the samples, and must add up to less than 1")
        return self
