"""From whatever a user names as a data set to rows of images and texts."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from queuepretrain.config.data import ReadConfig
from queuepretrain.data import tables
from queuepretrain.data.boundary import check_name, is_allowed
from queuepretrain.data.copies import originals
from queuepretrain.data.images import find_images
from queuepretrain.data.pairs import ImageFile, Pairs
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.shards import find_shards, read_shards
from queuepretrain.errors import NoCaptionsError, UserError

log = logging.getLogger(__name__)


class Rows(NamedTuple):
    """One entry for each row of the source, blank ones included. A side that the source lacks is None."""

    images: Sequence[ImageFile] | None
    texts: Sequence[str] | None


def read_rows(source: Path | str, config: ReadConfig, skips: Skips, need_both: bool = True) -> Rows:
    images, texts = _read_any(source, config, skips, need_both)
    return Rows(images, texts and list(map(tables.clean_caption, texts)))


def _read_any(source: Path | str, config: ReadConfig, skips: Skips, need_both: bool) -> Rows:
    if shards := find_shards(source):
        members, captions = read_shards(shards, config.encoding, skips)
        first = originals(members, skips)  # a shard repeats an image for each of its captions
        return Rows([first[member] for member in members], captions)
    source = Path(source)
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
    """Absolute paths, all from one root."""
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"{source}: a row must name one image, not a list")
    cleaned = {name: name.replace("\\", "/") for name in dict.fromkeys(names) if name}
    sample = list(cleaned.values())[:100]
    if sample and all(name.startswith(("http://", "https://")) for name in sample):
        raise UserError(f"{source} lists URLs: download the images first, for example with img2dataset")
    root = image_root_of(sample, source, image_root)
    for name in cleaned.values():
        check_name(name, root)
    paths = {name: os.path.normpath(os.path.join(root, path)) for name, path in cleaned.items()}
    # `images/` with its file name missing is a blank cell, not a clip made of every other row's image.
    folders = set(map(os.path.dirname, paths.values()))
    return ["" if (path := paths.get(name, "")) in folders else path for name in names]


def image_root_of(sample: Sequence[str], source: Path, image_root: Path | None) -> Path:
    """The table's folder, or the usual place that holds more of the sample."""
    folder, split = source.parent, source.stem.partition("_")[2]  # COCO's captions_train2017.json
    usual = [folder, folder / "images", folder / "Images", folder.parent / split, folder.parent / "images" / split]
    roots = [image_root] if image_root else filter(is_allowed, [*usual, folder / split, folder.parent, Path.cwd()])
    return max(roots, key=lambda root: sum(os.path.exists(os.path.join(root, name)) for name in sample)).absolute()


def _read_folder(folder: Path, config: ReadConfig) -> Rows:
    """An image's caption is the .txt file with its name."""
    found = find_images(folder, videos=True)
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


def read_pairs(source: Path | str, config: ReadConfig, skips: Skips) -> Pairs:
    """The rows that have both an image and a caption."""
    lost_before = skips.count
    images, texts = read_rows(source, config, skips)
    whole = [(image, text) for image, text in zip(images or [], texts or [], strict=False) if image and text]
    if not whole:
        hint = ": put each caption in a .txt file with its image's name" if os.path.isdir(source) else ""
        raise NoCaptionsError(f"{source} has no image with a caption{hint}")
    if empty := len(images or []) - len(whole):
        skips.empty_rows += empty
        log.warning("%s: skipped %d rows with an empty caption or image", source, empty)
    pairs = Pairs.of(*zip(*whole, strict=True))
    skips.total += len(pairs.images) + skips.count - lost_before
    return pairs
