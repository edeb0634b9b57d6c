"""Random sets of rectangles, written in each layout that tools and published sets use."""

import io
import json
from typing import NamedTuple

import numpy as np
import yaml
from PIL import Image

from queuepretrain.config.finetuning import AnnotatedDataConfig
from queuepretrain.data.skips import Skips
from queuepretrain.tasks.choice import task_named
from queuepretrain.tasks.splits import read_parts

NAMES = ["bus", "café", "traffic light"]
COLOURS = [(0, 0, 0), (250, 50, 83), (9, 9, 200), (51, 221, 255)]


def read(task, source, **settings):
    data = AnnotatedDataConfig(train=source, **settings)
    return read_parts(task_named(task), data, Skips(0.1, quiet=True), "train" if data.val else "train and val")


class Photo(NamedTuple):
    stem: str
    pixels: np.ndarray
    things: list  # of a class number and a box

    @property
    def size(self):
        return self.pixels.shape[1::-1]

    def mask(self):
        mask = np.zeros(self.pixels.shape[:2], np.uint8)
        for label, (left, top, right, bottom) in self.things:
            mask[top:bottom, left:right] = label + 1
        return mask

    def save(self, folder):
        return save(folder / f"{self.stem}.png", self.pixels)


def random_photo(random, stem):
    """One rectangle of each class, in a column of its own, so that none overlap."""
    width, height = random.integers(30, 60, 2).tolist()
    things = []
    for column, label in enumerate(random.permutation(len(NAMES)).tolist()):
        left, top = 10 * column + int(random.integers(4)), int(random.integers(15))
        things.append((label, (left, top, left + int(random.integers(2, 7)), top + int(random.integers(2, 15)))))
    return Photo(stem, random.integers(256, size=(height, width, 3), dtype=np.uint8), things)


def random_set(seed, names=("train", "val", "test")):
    """The photos of each part, by the part's name."""
    random = np.random.default_rng(seed)
    return {
        name: [random_photo(random, f"p{part}.{index} x") for index in range(random.integers(1, 4))]
        for part, name in enumerate(names)
    }


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def corners(box):
    left, top, right, bottom = box
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def xywh(box):
    return [*box[:2], box[2] - box[0], box[3] - box[1]]


def coco_of(photos, prefix=""):
    images = [
        {"id": row, "file_name": f"{prefix}{photo.stem}.png", "width": photo.size[0], "height": photo.size[1]}
        for row, photo in enumerate(photos)
    ]
    notes = [
        {"image_id": row, "category_id": 7 * label, "bbox": xywh(box), "segmentation": [corners(box).ravel().tolist()]}
        for row, photo in enumerate(photos)
        for label, box in photo.things
    ]
    return {
        "images": images,
        "annotations": notes,
        "categories": [{"id": 7 * n, "name": x} for n, x in enumerate(NAMES)],
    }


def voc_of(photo):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(
        f"<object><name>{NAMES[label]}</name>{box.format(*edges)}</object>" for label, edges in photo.things
    )
    return f"<annotation><filename>{photo.stem}.png</filename>{objects}</annotation>"


def save_yolo(photo, images, labels, polygons=True):
    photo.save(images)
    lines = []
    for label, box in photo.things:
        points = corners(box) / photo.size
        numbers = points.ravel() if polygons else [*points.mean(0), *(points[2] - points[0])]
        lines.append(" ".join(map(str, [label, *numbers])))
    write(labels / f"{photo.stem}.txt", *lines)


def write_yaml(file, **content):
    return write(file, yaml.safe_dump({"names": NAMES} | content, allow_unicode=True))


def keyed(parts, place):
    return {key: place(name) for key, name in zip(("train", "val", "test"), parts, strict=False)}


def each(parts):
    return [(name, photo) for name, photos in parts.items() for photo in photos]


# Each writer takes a folder and the parts, and gives the paths that a user may name as data.train.


def coco_own_folder(root, parts):
    for name, photos in parts.items():
        for photo in photos:
            photo.save(root / f"{name}2017")
        write(root / f"annotations/instances_{name}2017.json", json.dumps(coco_of(photos)))
        write(root / f"annotations/person_keypoints_{name}2017.json", json.dumps(coco_of(photos[:1])))
    return [root, root / f"annotations/instances_{next(iter(parts))}2017.json"]


def coco_from_cvat(root, parts):
    for name, photo in each(parts):
        photo.save(root / "images" / name)
        write(root / f"annotations/instances_{name}.json", json.dumps(coco_of(parts[name])))
    return [root]


def coco_in_one_file(root, parts):
    for name, photo in each(parts):
        photo.save(root / "images" / name)
    renamed = [photo._replace(stem=f"{name}/{photo.stem}") for name, photo in each(parts)]
    return [root, write(root / "all.json", json.dumps(coco_of(renamed)))]


def coco_from_roboflow(root, parts):
    for name, photo in each(parts):
        photo.save(root / name)
        write(root / name / "_annotations.coco.json", json.dumps(coco_of(parts[name])))
    return [root, root / next(iter(parts)) / "_annotations.coco.json"]


def cvat_xml(root, parts):
    images = []
    for name, photo in each(parts):
        photo.save(root / "images" / name)
        (first, box), *others = photo.things
        left, top, width, height = xywh(box)
        place = f'left="{left}" top="{top}" width="{width}" height="{height}"'
        shapes = f'<mask label="{NAMES[first]}" rle="0, {width * height}" {place}/>'
        for label, box in others:
            points = ";".join(f"{x},{y}" for x, y in corners(box))
            shapes += f'<polygon label="{NAMES[label]}" points="{points}"/>'
        size = 'width="{}" height="{}"'.format(*photo.size)
        images.append(f'<image name="{photo.stem}.png" subset="{name}" {size}>{shapes}</image>')
    labels = "".join(f"<label><name>{name}</name></label>" for name in NAMES)
    meta = f"<meta><project><labels>{labels}</labels></project></meta>"
    return [root, write(root / "annotations.xml", "<annotations>", meta, *images, "</annotations>")]


def label_studio(root, parts):
    for name, photos in parts.items():
        tasks = []
        for photo in photos:
            photo.save(root / name / "photos")
            values = [
                {"points": (100 * corners(b) / photo.size).tolist(), "polygonlabels": [NAMES[n]]}
                for n, b in photo.things
            ]
            results = [{"from_name": "label", "type": "polygonlabels", "value": value} for value in values]
            image = f"/data/upload/4/8f3a1c2e-{photo.stem.replace(' ', '%20')}.png"
            tasks.append({"data": {"image": image}, "annotations": [{"result": results}]})
        write(root / name / "project-4.json", json.dumps(tasks))
    return [root]


def voc_devkit(root, parts):
    folder = root / "VOCdevkit/VOC2012"
    for _, photo in each(parts):
        photo.save(folder / "JPEGImages")
        write(folder / f"Annotations/{photo.stem}.xml", voc_of(photo))
        save(folder / f"SegmentationClass/{photo.stem}.png", np.uint8(COLOURS)[photo.mask()])
    legend = (f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip(["background", *NAMES], COLOURS, strict=True))
    write(folder / "labelmap.txt", "# label:color_rgb:parts:actions", *legend)
    train, *others = parts
    for kind in ("Main", "Segmentation"):
        for name, photos in parts.items():
            write(folder / f"ImageSets/{kind}/{name}.txt", *(photo.stem for photo in photos))
        write(folder / f"ImageSets/{kind}/bus_train.txt", f"{parts[train][0].stem} -1")
        write(
            folder / f"ImageSets/{kind}/trainval.txt", *(p.stem for name in (train, *others[:1]) for p in parts[name])
        )
    return [root, folder, folder / f"ImageSets/Main/{train}.txt"]


def voc_from_roboflow(root, parts):
    for name, photo in each(parts):
        write(photo.save(root / name).with_suffix(".xml"), voc_of(photo))
    return [root]


def voc_with_part_folders(root, parts):
    for name, photo in each(parts):
        photo.save(root / "images" / name)
        write(root / "annotations" / name / f"{photo.stem}.XML", voc_of(photo))
    return [root, root / "images" / next(iter(parts))]


def yolo_folders(root, parts):
    for name, photo in each(parts):
        save_yolo(photo, root / "Images" / name, root / "Labels" / name)
    write(root / "classes.txt", *NAMES)
    return [root, root / "Images" / next(iter(parts))]


def yolo_from_roboflow(root, parts):
    for name, photo in each(parts):
        save_yolo(photo, root / name / "images", root / name / "labels")
    described = write_yaml(root / "data.yaml", **keyed(parts, lambda name: f"../{name}/images"))
    return [root, described, root / next(iter(parts)) / "images"]


def yolo_with_lists_of_folders(root, parts):
    for _, photo in each(parts):
        save_yolo(photo, root / "set/images" / photo.stem, root / "set/labels" / photo.stem)
    places = keyed(parts, lambda name: [f"images/{photo.stem}" for photo in parts[name]])
    return [root, write_yaml(root / "cars.yml", path="/home/someone/set", names=dict(enumerate(NAMES)), **places)]


def yolo_with_text_lists(root, parts):
    for name, photo in each(parts):
        save_yolo(photo, root / "images", root / "labels")
        write(root / f"{name}.txt", *(f".\\images\\{photo.stem}.png" for photo in parts[name]))
    described = write_yaml(root / "data.yaml", path=".", **keyed(parts, lambda name: f"{name}.txt"))
    return [root, described, root / f"{next(iter(parts))}.txt"]


def yolo_from_cvat(root, parts):
    for name, photo in each(parts):
        save_yolo(photo, root / f"obj_{name}_data", root / f"obj_{name}_data", polygons=False)
        write(root / f"{name}.txt", *(f"data/obj_{name}_data/{photo.stem}.png" for photo in parts[name]))
    write(root / "obj.names", *NAMES)
    return [root, root / f"{next(iter(parts))}.txt"]


def yolo_with_masks(root, parts):
    for name, photo in each(parts):
        photo.save(root / "images" / name)
        save(root / "gt_maps" / name / f"{photo.stem}.png", photo.mask() + 7)
    content = {"names": ["background", *NAMES], "masks_dir": "gt_maps", "label_mapping": {7 + n: n for n in range(4)}}
    return [root, write_yaml(root / "streets.yaml", **content, **keyed(parts, lambda name: f"images/{name}"))]


def _mask_folders(root, parts, images, masks):
    for name, photo in each(parts):
        photo.save(root / images.format(name))
        save(root / masks.format(name) / f"{photo.stem}.png", photo.mask())
    write(root / "classes.txt", "background", *NAMES)


def parts_below_masks(root, parts):
    _mask_folders(root, parts, "images/{}", "annotations/{}")
    return [root, root / "images" / next(iter(parts))]


def parts_above_masks(root, parts):
    _mask_folders(root, parts, "{}/Images", "{}/Masks")
    return [root, root / next(iter(parts)) / "Images"]


def parts_in_the_names_of_masks(root, parts):
    _mask_folders(root, parts, "{}", "{}annot")
    return [root]


def masks_from_roboflow(root, parts):
    for name, photo in each(parts):
        photo.save(root / name)
        save(root / name / f"{photo.stem}_mask.png", photo.mask())
        write(
            root / name / "_classes.csv",
            "Pixel Value, Class",
            *(f"{n}, {x}" for n, x in enumerate(["background", *NAMES])),
        )
    return [root]


def objects_of(photo):
    return {"bbox": [xywh(box) for _, box in photo.things], "category": [NAMES[label] for label, _ in photo.things]}


def hub_image_folder(root, parts):
    for name, photo in each(parts):
        photo.save(root / name)
        records = ({"file_name": f"{photo.stem}.png", "objects": objects_of(photo)} for photo in parts[name])
        write(root / name / "metadata.jsonl", *map(json.dumps, records))
    return [root]


def hub_parquet(root, parts):
    import pyarrow
    from pyarrow import parquet

    def cell(pixels, name):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "png")
        return {"bytes": file.getvalue(), "path": name}

    (root / "data").mkdir()
    for name, photos in parts.items():
        rows = [
            {"image": cell(p.pixels, f"{p.stem}.png"), "annotation": cell(p.mask(), "m.png"), "objects": objects_of(p)}
            for p in photos
        ]
        parquet.write_table(pyarrow.Table.from_pylist(rows), root / f"data/{name.lower()}-00000-of-00001.parquet")
    return [root, root / "data/*.parquet"]


def class_folders(root, parts):
    for name, photo in each(parts):
        for label in NAMES:
            save(root / name / label / f"{photo.stem}.png", photo.pixels)
    return [root]


BOTH = [coco_own_folder, coco_from_cvat, coco_from_roboflow, cvat_xml, label_studio, voc_devkit, hub_parquet]
BOTH += [coco_in_one_file, yolo_folders, yolo_from_roboflow, yolo_with_lists_of_folders, yolo_with_text_lists]
BOXES = [*BOTH, voc_from_roboflow, voc_with_part_folders, yolo_from_cvat, hub_image_folder]
MASKS = [*BOTH, yolo_with_masks, parts_below_masks, parts_above_masks, parts_in_the_names_of_masks, masks_from_roboflow]
