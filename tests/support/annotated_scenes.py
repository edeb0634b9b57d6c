"""Generated scenes, written in each annotation format."""

import json

from queuepretrain.generated.scenes import SHAPES, random_scenes

SIZE = (96, 64)
CATEGORY_IDS = dict(zip(SHAPES, (1, 5, 90), strict=True))


def draw(folder, count, seed):
    scenes = dict(enumerate(random_scenes(count, seed, SIZE)))
    folder.mkdir(parents=True, exist_ok=True)
    for index, scene in scenes.items():
        scene.image().save(folder / f"{index:03}.png")
    return scenes


def write_classes(folder, count=8, seed=0):
    for index, scene in enumerate(random_scenes(count, seed, (32, 32), most_things=1)):
        (folder / scene.background).mkdir(parents=True, exist_ok=True)
        scene.image().save(folder / scene.background / f"{index:03}.png")
    return folder


def write_coco(folder, count=8, seed=0):
    scenes, notes = draw(folder / "images", count, seed), []
    for index, scene in scenes.items():
        for thing in scene.things:
            left, top, right, bottom = thing.box
            note = {"id": len(notes) + 1, "image_id": index, "category_id": CATEGORY_IDS[thing.shape], "iscrowd": 0}
            note |= {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
            notes.append(note | {"segmentation": [[left, top, right, top, right, bottom, left, bottom]]})
    images = [{"id": index, "file_name": f"{index:03}.png", "width": SIZE[0], "height": SIZE[1]} for index in scenes]
    categories = [{"id": number, "name": name} for name, number in CATEGORY_IDS.items()]
    (folder / "coco.json").write_text(json.dumps({"images": images, "annotations": notes, "categories": categories}))
    return folder / "coco.json"


def write_voc(folder, count=8, seed=0):
    (folder / "Annotations").mkdir(parents=True)
    (folder / "ImageSets/Main").mkdir(parents=True)
    scenes = draw(folder / "JPEGImages", count, seed)
    for index, scene in scenes.items():
        box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        objects = "".join(f"<object><name>{t.shape}</name>{box.format(*t.box)}</object>" for t in scene.things)
        (folder / f"Annotations/{index:03}.xml").write_text(f"<annotation>{objects}</annotation>")
    (folder / "ImageSets/Main/all.txt").write_text("\r\n".join(f"{index:03}" for index in scenes) + "\r\n\r\n")
    return folder


def write_yolo(folder, count=8, seed=0):
    (folder / "labels/train").mkdir(parents=True)
    for index, scene in draw(folder / "images/train", count, seed).items():
        lines = []
        for thing in scene.things:
            left, top, right, bottom = (edge / side for edge, side in zip(thing.box, SIZE * 2, strict=True))
            lines.append(
                f"{SHAPES.index(thing.shape)} {(left + right) / 2} {(top + bottom) / 2} {right - left} {bottom - top}"
            )
        (folder / f"labels/train/{index:03}.txt").write_text("\n".join(lines))
    (folder / "data.yaml").write_text(f"train: images/train\nnames: [{', '.join(SHAPES)}]")
    return folder


def write_masks(folder, count=8, seed=0):
    (folder / "masks").mkdir(parents=True)
    for index, scene in draw(folder / "images", count, seed).items():
        scene.mask().save(folder / f"masks/{index:03}.png")
    return folder
