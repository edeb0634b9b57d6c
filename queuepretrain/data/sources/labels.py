"""Images with class labels: class folders, or a table with a label column."""

import logging
from pathlib import Path

from queuepretrain.config.data import ReadConfig
from queuepretrain.data import tables
from queuepretrain.data.images import find_images
from queuepretrain.data.sources.rows import resolve_images
from queuepretrain.errors import UserError

log = logging.getLogger(__name__)


def label_column(chosen: str | None, required: bool = True) -> tables.Column:
    return tables.Column("label", ("label", "class", "category", "class_name", "labels"), chosen, required)


def split_folder(source: Path, split: str) -> Path:
    """A folder that holds train/ beside val/ or test/ stands for the one that is wanted."""
    parts = {path.name.lower(): path for path in source.iterdir() if path.is_dir()} if source.is_dir() else {}
    held = next((parts[name] for name in ("val", "valid", "validation", "test") if name in parts), None)
    return source if "train" not in parts or held is None else parts["train"] if split == "train" else held


def read_labelled(source: Path, config: ReadConfig) -> tuple[list[str], list[str]]:
    """Image paths and their labels. Rows with a blank label are left out."""
    if not source.exists():
        raise UserError(f"{source} does not exist")
    if source.is_dir():
        found = find_images(source, videos=True)
        images = [str(path.absolute()) for path in found]
        labels = [parts[0] if len(parts := path.relative_to(source).parts) > 1 else "" for path in found]
    else:
        columns = [tables.image_column(config.image_column), label_column(config.label_column)]
        table = tables.read_table(source, columns, config.encoding)
        images, labels = resolve_images(table["image"], source, config.image_root), table["label"]
        if not all(isinstance(label, str) for label in labels):
            raise UserError(f"{source}: a row must have one label, not a list")
    rows = [(image, label) for image, label in zip(images, labels, strict=True) if image and label]
    if not rows:
        raise UserError(f"{source} has no labelled image: expected a folder for each class, or a label column")
    if len(rows) < len(images):
        log.warning("%s: skipped %d images with no label", source, len(images) - len(rows))
    return [image for image, _ in rows], [label for _, label in rows]
