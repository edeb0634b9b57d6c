"""Pascal VOC: an .xml file for each image, under Annotations/ or beside it."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from queuepretrain.data.annotations.layouts.base import (
    Found,
    NoAnnotationsError,
    Reading,
    files_in,
    images_under,
    stem_of,
    subfolder,
)
from queuepretrain.data.annotations.layouts.cvat import is_cvat, parse_xml
from queuepretrain.data.annotations.layouts.lists import FileIndex, parts_of, read_listed, root_of_list, split_lists
from queuepretrain.data.annotations.marks import Listing, Marked, MarkedImage, frame_of
from queuepretrain.data.layout.boundary import check_name
from queuepretrain.data.layout.walk import walk, with_suffix
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

NAME = "Pascal VOC"
NOTE_FOLDERS = ("annotations", "annotation", "xmls", "xml", "labels")
IMAGE_FOLDERS = ("jpegimages", "images")


def find_voc(source: Path, reading: Reading) -> Found | None:
    if reading.masks:
        return None
    if source.is_file():
        return _from_list(source, reading) if source.suffix.lower() == ".txt" else None
    for inner in (source, source.parent):  # Annotations/ or images/train/, named in place of the set
        if inner.name.lower() in (*NOTE_FOLDERS, *IMAGE_FOLDERS):
            found = _in_folder(inner.parent, source.relative_to(inner), reading)
            if found and found.place != inner.parent:
                return found._replace(is_piece=True)
    return _in_folder(source, Path(), reading)


def _notes_of(root: Path, within: Path) -> tuple[Path, list[str]]:
    """The folder of the .xml files, and the files."""
    for name in NOTE_FOLDERS:
        folder = subfolder(root, name)
        if folder and (folder / within).is_dir() and (files := with_suffix(walk(folder / within), (".xml",))):
            return folder, files
    return root, [str(file) for file in files_in(root, ".xml")]


def _in_folder(root: Path, within: Path, reading: Reading) -> Found | None:
    notes, files = _notes_of(root, within)
    if not files or is_cvat(Path(files[0])):
        return None
    read = partial(_read, notes, _pictures_of(root, reading))
    lists = {} if within.parts else split_lists(root, "main")
    return Found(NAME, notes, parts_of(files, notes / within, lists, read, reading.config.encoding))


def _from_list(file: Path, reading: Reading) -> Found | None:
    root = root_of_list(file)
    notes, files = _notes_of(root, Path())
    if not files:
        return None
    read = partial(_read, notes, _pictures_of(root, reading))
    return Found(NAME, file, {None: partial(read_listed, file, files, read, reading.config.encoding)}, is_piece=True)


def _pictures_of(root: Path, reading: Reading) -> Path:
    return reading.config.image_root or subfolder(root, *IMAGE_FOLDERS) or root


def _read(notes: Path, pictures: Path, files: Sequence[str], skips: Skips) -> Listing:
    index, images = FileIndex({*images_under(pictures), *images_under(notes)}), []
    for file in files:
        tree = parse_xml(Path(file))
        if tree.tag != "annotation" and tree.find("object") is None and tree.find("filename") is None:
            skips.leave_out(".xml files that are not Pascal VOC's")
            continue
        try:
            objects = [_object(item) for item in tree.findall("object")]
            frame = frame_of(_text(tree, "size/width"), _text(tree, "size/height"))
        except (ValueError, OverflowError) as error:
            raise UserError(f"{file} is not a whole Pascal VOC annotation: {error}") from None
        named = _text(tree, "filename").replace("\\", "/")
        # The file's own name comes first, since <filename> keeps the old one when a pair is renamed.
        folder = pictures / Path(file).parent.relative_to(notes)
        image = index.find(f"{folder / stem_of(file)}{os.path.splitext(named)[1] or '.jpg'}")
        if image is None:
            check_name(named, pictures)
            image = os.path.normpath(folder / (named or f"{stem_of(file)}.jpg"))
        images.append(MarkedImage(image, file, objects, frame))
    if not images:
        raise NoAnnotationsError(f"{notes} holds no annotation of the listed images")
    return Listing(images)


def _object(item: ElementTree.Element) -> Marked:
    edges = [_text(item, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")]
    name = _text(item, "name")
    if not (name and all(edges)):
        raise ValueError("an <object> needs a <name>, and a <bndbox> with xmin, ymin, xmax and ymax")
    return Marked(name, [float(edge) for edge in edges], crowd=_text(item, "difficult") == "1")


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
