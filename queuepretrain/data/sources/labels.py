"""Images with class labels, from any source."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

from queuepretrain.config.data import ReadConfig
from queuepretrain.data import tables
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.sources.base import Source
from queuepretrain.data.tables.text import clean_caption
from queuepretrain.errors import UserError


class Labelled(NamedTuple):
    images: list[ImageFile]
    labels: list[str]
    classes: list[str] | None  # as the set declares them


def labelled_columns(config: ReadConfig) -> list[tables.Column]:
    return [tables.image_column(config.image_column), tables.label_column(config.label_column)]


def question_columns(config: ReadConfig) -> list[tables.Column]:
    question = tables.Column("text", ("question", "questions", "query", "text"), config.text_column)
    return [
        tables.image_column(config.image_column),
        question,
        tables.Column("label", ("answer", "answers", "label"), config.label_column),
    ]


def labelled_rows(source: Source) -> Labelled:
    """Rows with a blank label are left out."""
    rows = source.rows()
    images, labels = rows.images or [], rows.cells.get("label", [])
    if not all(isinstance(label, str) for label in labels):
        raise UserError(f"{source}: its cells hold several labels, and a row must have one label, not a list")
    kept = [row for row, label in enumerate(labels) if label and images[row]]
    if not kept:
        raise UserError(f"{source} has no labelled image: expected a folder for each class, or a label column")
    source.reading.skips.leave_out("images with no label", len(images) - len(kept))
    return Labelled([images[row] for row in kept], [labels[row] for row in kept], rows.classes)


def pairs_of_labels(source: Source, template: str) -> Pairs:
    """Each label becomes one text, so images of one class are never each other's negatives."""
    images, labels, _ = labelled_rows(source)
    keys = {label: " ".join(unicodedata.normalize("NFC", label).casefold().split()) for label in dict.fromkeys(labels)}
    texts: dict[str, str] = {}
    for label, key in keys.items():
        texts.setdefault(key, template.replace("{}", clean_caption(label).replace("_", " ")))
    source.reading.skips.note(f"the {len(texts)} labels of {source} become the text")
    pairs = Pairs.of(images, [texts[keys[label]] for label in labels])
    source.reading.skips.total += len(pairs.images)
    return pairs


def split_folder(source: Path, split: str) -> Path:
    parts = {path.name.lower(): path for path in source.iterdir() if path.is_dir()} if source.is_dir() else {}
    held = next((parts[name] for name in ("val", "valid", "validation", "test") if name in parts), None)
    return source if "train" not in parts or held is None else parts["train"] if split == "train" else held


def read_labelled(source: Path, config: ReadConfig) -> tuple[list[str], list[str]]:
    from queuepretrain.data.skips import Skips
    from queuepretrain.data.sources.recognise import open_source

    images, labels, _ = labelled_rows(open_source(source, config, Skips(), labelled_columns(config)))
    return list(map(str, images)), labels
