"""From whatever a user names as a data set to rows of images and texts."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from queuepretrain.config.schema import DataConfig, ReadConfig
from queuepretrain.data import tables
from queuepretrain.data.copies import originals
from queuepretrain.data.images import find_images
from queuepretrain.data.pairs import ImageFile, Pairs
from queuepretrain.data.shards import find_shards, read_shards
from queuepretrain.data.skips import Skips
from queuepretrain.errors import NoCaptionsError, UserError

log = logging.getLogger(__name__)


class Rows(NamedTuple):
    """One entry for each row of the source, blank ones included. A side that the source lacks is None."""

    images: Sequence[ImageFile] | None
    texts: Sequence[str] | None


def read_rows(source: Path, config: ReadConfig, skips: Skips, need_both: bool = True) -> Rows:
    images, texts = _read_any(source, config, skips, need_both)
    # Web pages and fixed-width exports leave these, and a tokenizer would make other words of them.
    return Rows(images, texts and [text.replace("\xa0", " ").replace("\0", "").strip() for text in texts])


def _read_any(source: Path, config: ReadConfig, skips: Skips, need_both: bool) -> Rows:
    if shards := find_shards(source):
        members, captions = read_shards(shards, config.encoding, skips)
        first = originals(members, skips)  # a shard repeats an image for each of its captions
        return Rows([first[member] for member in members], captions)
    if not source.exists():
        raise UserError(f"{source} does not exist")
    if source.is_dir():
        metadata = [path for path in sorted(source.glob("metadata.*")) if path.suffix in (".csv", ".jsonl", ".parquet")]
        return _read_any(metadata[0], config, skips, need_both) if metadata else _read_folder(source, config)
    columns = [tables.image_column(config.image_column, need_both), tables.text_column(config.text_column, need_both)]
    if source.suffix.lower() == ".json":
        records = tables.read_json(source, config.encoding)
        if len(records) == 1 and isinstance(records[0], dict) and "annotations" in records[0]:
            return _read_coco(source, records[0], config)
        table = tables.table_of_records(source, records, columns)
    else:
        table = tables.read_table(source, columns, config.encoding)
    names, texts = table.get("image"), table.get("text")
    if texts and any(isinstance(cell, list) for cell in texts):  # several captions in one record
        lists = [(cell or [""]) if isinstance(cell, list) else [cell] for cell in texts]
        names = names and [name for name, cell in zip(names, lists, strict=True) for _ in cell]
        texts = [text for cell in lists for text in cell]
    return Rows(names and resolve_images(names, source, config.image_root), texts)


def resolve_images(names: Sequence[str], source: Path, image_root: Path | None) -> list[str]:
    """Absolute paths, all from one root: the table's folder, or the usual place that holds more of the first images."""
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"{source}: a row must name one image, not a list")
    cleaned = {name: name.replace("\\", "/") for name in dict.fromkeys(names) if name}
    sample = list(cleaned.values())[:100]
    if sample and all(name.startswith(("http://", "https://")) for name in sample):
        raise UserError(f"{source} lists URLs: download the images first, for example with img2dataset")
    folder, split = source.parent, source.stem.partition("_")[2]  # COCO's captions_train2017.json
    usual = [folder, folder / "images", folder / "Images", folder.parent / split, folder.parent / "images" / split]
    roots = [image_root] if image_root else [*usual, folder / split, folder.parent, Path.cwd()]
    root = max(roots, key=lambda root: sum(os.path.isfile(os.path.join(root, name)) for name in sample)).absolute()
    paths = {name: os.path.normpath(os.path.join(root, path)) for name, path in cleaned.items()}
    return [paths.get(name, "") for name in names]


def _read_folder(folder: Path, config: ReadConfig) -> Rows:
    """An image's caption is the .txt file with its name."""
    found = find_images(folder)
    if not found:
        raise UserError(f"{folder} holds no images, shards or metadata table")
    images, texts = [], []
    for image in found:
        beside = (image.with_suffix(".txt"), image.with_suffix(".TXT"), image.with_name(f"{image.name}.txt"))
        caption = next((tables.read_text(path, config.encoding) for path in beside if path.is_file()), "")
        images.append(str(image.absolute()))
        texts.append(" ".join(caption.split()))
    return Rows(images, texts if any(texts) else None)


def _read_coco(source: Path, coco: dict[str, Any], config: ReadConfig) -> Rows:
    try:
        files = {str(image["id"]): image["file_name"] for image in coco["images"]}
        texts = [str(note["caption"] or "").strip() for note in coco["annotations"]]
        names = [files[str(note["image_id"])] for note in coco["annotations"]]
    except (KeyError, TypeError) as error:
        raise UserError(f"{source} is not a whole COCO caption file: it lacks {error}") from None
    return Rows(resolve_images(names, source, config.image_root), texts)


def read_pairs(source: Path, config: ReadConfig, skips: Skips) -> Pairs:
    """The rows that have both an image and a caption."""
    lost_before = skips.count
    images, texts = read_rows(source, config, skips)
    whole = [(image, text) for image, text in zip(images or [], texts or [], strict=False) if image and text]
    if not whole:
        hint = ": put each caption in a .txt file with its image's name" if source.is_dir() else ""
        raise NoCaptionsError(f"{source} has no image with a caption{hint}")
    if empty := len(images or []) - len(whole):
        skips.empty_rows += empty
        log.warning("%s: skipped %d rows with an empty caption or image", source, empty)
    pairs = Pairs.of(*zip(*whole, strict=True))
    skips.total += len(pairs.images) + skips.count - lost_before
    return pairs


class Splits(NamedTuple):
    train: Pairs
    val: Pairs | None
    skips: Skips


def read_splits(config: DataConfig) -> Splits:
    """Training and validation pairs, less the missing files. In training, copies of an image share one id."""
    if config.train is None:
        raise UserError("data.train is required: name a table, a folder or shards")
    skips = Skips(config.max_skipped)
    train = read_pairs(config.train, config, skips)
    val = read_pairs(config.val, config, skips) if config.val else None
    first = originals(train.images + (val.images if val else []), skips)
    skips.enforce_limit()
    rows = [(first[train.images[i]], train.texts[t]) for i, t in train.rows.tolist() if train.images[i] in first]
    train = Pairs.of([image for image, _ in rows], [text for _, text in rows])
    if len(train.images) < 2 or len(train.texts) < 2:
        raise UserError(f"{config.train} needs at least two different images and captions to contrast")
    if val is None:
        return Splits(*train.hold_out(config.holdout), skips)
    if shared := len({first.get(image) for image in val.images}.intersection(train.images)):
        log.warning("%d validation images are also in the training set, which flatters the recall", shared)
    return Splits(train, val, skips)
