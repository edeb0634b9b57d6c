"""The settings that name data and say how to read it."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from queuepretrain.config.schema import Location, Section


def as_source(value: Any) -> Path | str:
    """A URL stays text, since Path would fold its slashes."""
    if not isinstance(value, str | os.PathLike):
        raise ValueError("expected a path or a URL")
    return value if isinstance(value, str) and "://" in value else Path(value).expanduser().resolve()


Source = Annotated[Path | str, PlainValidator(as_source), PlainSerializer(str, when_used="json")]


class ReadConfig(Section):
    image_column: str | None = None
    """The table's column of image paths, if it has no usual name."""
    text_column: str | None = None
    """The table's column of captions, if it has no usual name."""
    label_column: str | None = None
    """The table's column of class labels, if it has no usual name."""
    encoding: str = "utf-8"
    """Encoding of tables and caption files."""
    image_root: Location | None = None
    """The folder that relative image paths start from. Default: the table's folder."""
    max_skipped: float = Field(default=0.1, ge=0, le=1)
    """Stop when more than this share of the images is unreadable. One bad image is always let through."""


class DataConfig(ReadConfig):
    train: Location | None = None
    """The training set. Required."""
    val: Location | None = None
    """The validation set. Default: a slice held out of `data.train`."""
    holdout: float = Field(default=0.05, ge=0, le=0.5)
    """Without `data.val`, the share of images held out, at most 1,000. 0 turns validation off."""
    workers: int | None = Field(default=None, ge=0)
    """Loader processes. Default: none on a CPU, up to 8 beside a GPU."""
    cache_mb: int = Field(default=2048, ge=0)
    """Memory for decoded images, and again for a frozen tower's features."""


class ExtraSource(Section):
    path: Source
    """A further training set: captioned pairs, or labelled images."""
    weight: float | None = Field(default=None, gt=0, lt=1)
    """Its share of the samples. Default: in proportion to its rows. `data.train` gets what is left."""
    image_column: str | None = None
    """As `data.image_column`."""
    text_column: str | None = None
    """As `data.text_column`."""
    label_column: str | None = None
    """Train on this column's labels, as text."""


class PairDataConfig(DataConfig):
    train: Source | None = None  # type: ignore[assignment]
    """The training set. Required."""
    val: Source | None = None  # type: ignore[assignment]
    """The validation set. Default: a slice held out of `data.train`."""
    sources: dict[str, ExtraSource] = {}
    label_template: str = Field(default="a photo of a {}", pattern=r"\{\}")
    """How a class label becomes a caption."""

    @model_validator(mode="after")
    def _leaves_a_share(self) -> "PairDataConfig":
        if sum(source.weight or 0 for source in self.sources.values()) >= 1:
            raise ValueError("the weights of data.sources are shares of the samples, and must add up to less than 1")
        return self
