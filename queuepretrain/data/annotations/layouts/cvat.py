"""CVAT for images: one annotations.xml with every image's boxes, polygons and masks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from queuepretrain.data.annotations.layouts.base import Found, Parts, Reading, files_in
from queuepretrain.data.annotations.marks import Listing, Marked, MarkedImage, Polygon, RunLengths, frame_of
from queuepretrain.data.images import check_pixel_count
from queuepretrain.data.layout.image_paths import resolve_images
from queuepretrain.data.layout.parts import split_of
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

XML_ERRORS = (ElementTree.ParseError, ValueError, LookupError, OSError)
ELLIPSE_POINTS = 64


def parse_xml(file: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(file).getroot()
    except XML_ERRORS as error:
        raise UserError(f"{file} is not readable XML: {error}") from None


def is_cvat(file: Path) -> bool:
    try:
        with file.open("rb") as content:
            _, root = next(ElementTree.iterparse(content, ("start",)))
    except XML_ERRORS:
        return False
    return root.tag == "annotations"


def find_cvat(source: Path, reading: Reading) -> Found | None:
    files = files_in(source, "annotations.xml") if source.is_dir() else [source]
    if len(files) != 1 or files[0].suffix.lower() != ".xml" or not is_cvat(files[0]):
        return None
    file = files[0]
    tree = parse_xml(file)
    if tree.find("track") is not None:
        raise UserError(f"{file} holds the tracks of a video: export it as 'CVAT for images'")
    classes = [(name.text or "").strip() for name in tree.findall("meta/*/labels/label/name")]
    by_split = defaultdict(list)
    for image in tree.findall("image"):
        by_split[split_of(image.get("subset", ""))].append(image)
    parts: Parts = {split: partial(_read, file, images, classes, reading) for split, images in by_split.items()}
    return Found("CVAT XML", file, parts or {None: partial(_read, file, [], classes, reading)})


def _read(
    file: Path, elements: Sequence[ElementTree.Element], classes: list[str], reading: Reading, skips: Skips
) -> Listing:
    names = []
    for element in elements:  # a project keeps each subset's images in a folder of its own
        subset, name = Path(element.get("subset", "")).name, element.get("name", "")
        names.append(f"{subset}/{name}" if subset and (file.parent / "images" / subset).is_dir() else name)
    images = []
    for path, element in zip(resolve_images(names, file, reading.config.image_root), elements, strict=True):
        where = f"{file} ({element.get('name')})"
        try:
            frame = frame_of(element.get("width"), element.get("height"))
            shapes = [_object(shape, frame, reading, skips) for shape in element]
        except (KeyError, ValueError, OverflowError) as error:
            raise UserError(f"{where} has a shape that is not whole: {error!r}") from None
        images.append(MarkedImage(path, where, [shape for shape in shapes if shape], frame))
    return Listing(images, list(dict.fromkeys(classes)) or None)


def _object(shape: ElementTree.Element, frame: tuple[int, int] | None, reading: Reading, skips: Skips) -> Marked | None:
    fields, name = shape.attrib, shape.get("label", "").strip()
    degrees = float(shape.get("rotation", 0))
    match shape.tag:
        case "box":
            left, top, right, bottom = (float(fields[edge]) for edge in ("xtl", "ytl", "xbr", "ybr"))
            corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
            return Marked.of_polygon(name, turned(corners, corners.mean(0), degrees))._replace(outline=None)
        case "polygon":
            points = np.array([point.split(",") for point in fields["points"].split(";")], float)
            return Marked.of_polygon(name, points.reshape(-1, 2).ravel().tolist())
        case "ellipse":
            centre, radii = np.array([[fields["cx"], fields["cy"]], [fields["rx"], fields["ry"]]], float)
            angles = np.linspace(0, 2 * math.pi, ELLIPSE_POINTS, endpoint=False)
            points = centre + radii * np.stack([np.cos(angles), np.sin(angles)], 1)
            return Marked.of_polygon(name, turned(points, centre, degrees))
        case "mask":
            left, top, width, height = (round(float(fields[key])) for key in ("left", "top", "width", "height"))
            box = (left, top, left + width, top + height)
            outline = _run_lengths(fields["rle"], box, frame) if reading.masks and frame else None
            return Marked(name, list(map(float, box)), outline=outline)
        case "tag" if reading.tags:
            return Marked.of_whole_image(name)
    skips.leave_out(f"CVAT shapes of the kind '{shape.tag}'")
    return None


def turned(points: np.ndarray, pivot: np.ndarray, degrees: float) -> Polygon:
    """`points` [n, 2], turned clockwise on the screen."""
    if not degrees:
        return points.ravel().tolist()
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (pivot + (points - pivot) @ np.array([[cos, sin], [-sin, cos]])).ravel().tolist()


def _run_lengths(runs: str, box: tuple[int, int, int, int], frame: tuple[int, int]) -> RunLengths:
    """CVAT's runs go along the rows of the object's box, and COCO's down the columns of the image."""
    from faster_coco_eval.core import mask as run_lengths

    check_pixel_count(*frame)
    left, top, right, bottom = box
    counts = [int(count) for count in runs.split(",")]
    region = np.zeros(frame[::-1], np.uint8, order="F")
    inside = region[top:bottom, left:right]
    if sum(counts) != inside.size:
        raise ValueError("a mask's runs do not fill its box")
    inside[:] = np.repeat(np.arange(len(counts)) % 2, counts).reshape(inside.shape)
    return {"size": list(region.shape), "counts": run_lengths.encode(region)["counts"].decode()}
