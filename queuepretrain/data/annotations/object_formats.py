"""Object annotations as COCO JSON, Pascal VOC or YOLO write them."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from queuepretrain.config.data import ReadConfig
from queuepretrain.config.loader import parse_yaml
from queuepretrain.data.boundary import check_name, is_allowed
from queuepretrain.data.images import find_images
from queuepretrain.data.sources.rows import resolve_images
from queuepretrain.data.tables import read_json, read_text
from queuepretrain.errors import UserError

MAX_YOLO_CLASSES = 10_000


class Marked(NamedTuple):
    """One object, as its file gives it."""

    name: str
    box: list[float]  # left, top, right, bottom
    crowd: bool = False
    area: float | None = None
    outline: Any = None  # COCO's polygons or run lengths


class MarkedImage(NamedTuple):
    image: str
    file: str  # where its objects are written, for messages
    frame: tuple[int, int] | None  # the image's size according to that file
    objects: list[Marked]
    relative: bool = False  # boxes are shares of the image's size


Listing = tuple[list[MarkedImage], list[str] | None]  # with the classes in order, where the format lists them


def read_objects(source: Path, split: str, config: ReadConfig, classes: list[str] | None) -> Listing:
    """`split` picks the part, train or val, of a source that holds both."""
    source = source.absolute()
    suffix, above_lists = source.suffix.lower(), source.parent.parent.parent
    if source.is_file() and suffix == ".json":
        return read_coco(source, config)
    if source.is_file() and suffix == ".txt" and is_allowed(above_lists) and (above_lists / "Annotations").is_dir():
        return _read_voc(above_lists, source, config)
    if (source / "Annotations").is_dir() and any((source / "Annotations").glob("*.xml")):
        listed = source / "ImageSets" / "Main" / f"{split}.txt"
        return _read_voc(source, listed if listed.is_file() else None, config)
    if source.is_dir() and any(source.glob("*.xml")):
        return _read_voc(source, None, config)
    if source.is_dir() or suffix in (".yaml", ".yml"):
        return _read_yolo(source, split, config, classes)
    raise UserError(f"{source} is not a COCO .json, a Pascal VOC folder or split .txt, or a YOLO folder or .yaml")


def read_coco(source: Path, config: ReadConfig) -> Listing:
    try:
        coco = read_json(source, config.encoding)[0]
        categories = sorted(coco["categories"], key=lambda category: int(category["id"]))
        names = {str(category["id"]): str(category["name"]).strip() for category in categories}
        objects = defaultdict(list)
        for note in coco["annotations"]:
            if str(note["category_id"]) not in names:
                raise UserError(f"{source}: unknown label: category_id {note['category_id']} is not in 'categories'")
            left, top, width, height = map(float, note.get("bbox") or [0] * 4)
            box, crowd = [left, top, left + width, top + height], bool(int(note.get("iscrowd") or 0))
            marked = Marked(names[str(note["category_id"])], box, crowd, note.get("area"), note.get("segmentation"))
            objects[str(note["image_id"])].append(marked)
        paths = resolve_images([image["file_name"] for image in coco["images"]], source, config.image_root)
        images = [
            MarkedImage(path, f"{source} ({image['file_name']})", _frame(image), objects.pop(str(image["id"]), []))
            for path, image in zip(paths, coco["images"], strict=True)
        ]
    except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{source} is not a whole COCO instances file: {error!r}") from None
    if objects:
        raise UserError(f"{source}: image_id {next(iter(objects))} has annotations, but is not in 'images'")
    return images, list(dict.fromkeys(names.values()))


def _frame(size: dict[str, Any]) -> tuple[int, int] | None:
    width, height = (round(float(size.get(side) or 0)) for side in ("width", "height"))
    return (width, height) if width and height else None


def _read_voc(root: Path, listed: Path | None, config: ReadConfig) -> Listing:
    notes = root / "Annotations" if (root / "Annotations").is_dir() else root
    pictures = config.image_root or next((p for p in (root / "JPEGImages", root / "images") if p.is_dir()), root)
    by_stem = {path.stem: path for path in find_images(pictures)}
    files = sorted(notes.glob("[!.]*.xml"))
    if listed:
        stems = [line.strip() for line in read_text(listed, config.encoding).splitlines() if line.strip()]
        for stem in stems:
            check_name(stem, notes)
        files = [notes / f"{stem}.xml" for stem in stems]
    images = []
    for file in files:
        try:
            tree: Any = ElementTree.parse(file)
            objects = [
                Marked(
                    item.findtext("name").strip(),
                    [float(item.findtext(f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax")],
                    crowd=(item.findtext("difficult") or "").strip() == "1",
                )
                for item in tree.findall("object")
            ]
            frame = _frame({side: (tree.findtext(f"size/{side}") or "").strip() for side in ("width", "height")})
        except (ElementTree.ParseError, AttributeError, TypeError, ValueError, OverflowError, OSError) as error:
            raise UserError(f"{file} is not a whole Pascal VOC annotation: {error}") from None
        if not (image := by_stem.get(file.stem)):
            name = tree.findtext("filename") or f"{file.stem}.jpg"
            check_name(name, pictures)
            image = pictures / name
        images.append(MarkedImage(str(image.absolute()), str(file), frame, objects))
    return images, None


def _read_yolo(source: Path, split: str, config: ReadConfig, classes: list[str] | None) -> Listing:
    root = source if source.is_dir() else source.parent
    nearby = list(filter(is_allowed, [root, *root.parents[:2]]))
    described = [source] if source.is_file() else [p for folder in nearby for p in sorted(folder.glob("data*.y*ml"))]
    description = parse_yaml(read_text(described[0], config.encoding), described[0]) if described else {}
    if not isinstance(description, dict):
        raise UserError(f"{described[0]} must hold `names`, `train` and `val`")
    if described and described[0].parent == root and isinstance(description.get(split), str):
        part = description[split]
        places = (root / description.get("path", "") / part, root / part, root / part.removeprefix("../"))
        if not (folder := next((place for place in places if is_allowed(place) and place.is_dir()), None)):  # type: ignore[assignment]
            raise UserError(f"{described[0]}: the folder '{part}' does not exist")
    else:
        folder = next(place for place in (root / "images" / split, root / "images", root) if place.is_dir())
    lists = [path for near in nearby for path in (near / "classes.txt", near / "labels/classes.txt") if path.is_file()]
    names = description.get("names") or (lists and read_text(lists[0], config.encoding).strip().splitlines()) or classes
    if isinstance(names, list):
        names = {str(index): name.strip() for index, name in enumerate(names)}

    images, labelled = [], 0
    for image in find_images(folder):
        head, found, tail = image.with_suffix(".txt").as_posix().rpartition("/images/")
        files = [
            path
            for path in (Path(f"{head}/labels/{tail}" if found else tail), image.with_suffix(".txt"))
            if is_allowed(path) and path.is_file()
        ]
        lines = read_text(files[0], config.encoding).splitlines() if files else []  # no file means no objects
        objects = [
            _yolo_object(line, names, f"{files[0]}, line {n}") for n, line in enumerate(lines, 1) if line.strip()
        ]
        images.append(MarkedImage(str(image), str(files[0] if files else image), None, objects, relative=True))
        labelled += bool(files)
    if not labelled:
        raise UserError(f"{source} has no annotations: expected Pascal VOC .xml files, or YOLO images/ and labels/")
    if names:
        return images, list(names.values())
    highest = max((int(item.name) for image in images for item in image.objects), default=0)
    return images, [str(index) for index in range(highest + 1)]  # each number stays at its own index


def _yolo_object(line: str, names: dict[str, str] | None, where: str) -> Marked:
    try:
        label, *numbers = map(float, line.split())
        points, index = np.array(numbers).reshape(-1, 2), str(int(label))
        if not 0 <= label < MAX_YOLO_CLASSES or len(points) < 2 or not np.abs(points).max() <= 1.5:
            raise ValueError
    except (ValueError, OverflowError):
        raise UserError(f"{where}: expected a class number, then x, y, width and height from 0 to 1") from None
    if names and index not in names:
        raise UserError(f"{where}: unknown label {index}; there are {len(names)} class names")
    if len(points) == 2:
        points = np.stack([points[0] - points[1] / 2, points[0] + points[1] / 2])
    return Marked(names[index] if names else index, [*points.min(0), *points.max(0)])  # a polygon gives its box
