"""Writes one set of captioned, labelled images in each published layout. An image is a grey of its own shade."""

import csv
import gzip
import io
import json
import tarfile
from typing import NamedTuple

import pyarrow
from PIL import Image
from pyarrow import parquet

from queuepretrain.data.images import open_image

CLASSES = ["zebra", "apple", "train"]


class Item(NamedTuple):
    shade: int
    captions: list[str]
    label: int

    @property
    def name(self):
        return f"im_{self.shade:03}.png"


def png(shade):
    file = io.BytesIO()
    Image.new("L", (4, 4), shade).save(file, "png")
    return file.getvalue()


def shade_of(image):
    return open_image(image).getpixel((0, 0))[0]


def items(shades):
    return [Item(shade, [f"shade {shade}"], shade % len(CLASSES)) for shade in shades]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def put_images(folder, part):
    for item in part:
        put(folder / item.name, png(item.shade))


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def put_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as shard:
        for name, content in members.items():
            content = content if isinstance(content, bytes) else content.encode()
            info = tarfile.TarInfo(name)
            info.size = len(content)
            shard.addfile(info, io.BytesIO(content))
    return path


def put_parquet(path, part, rows_a_group=2, **more):
    """As the hub stores an Image column, a list of captions and a ClassLabel."""
    cells = {
        "image": [{"bytes": png(item.shade), "path": item.name} for item in part],
        "caption": [item.captions for item in part],
        "label": [item.label for item in part],
    }
    features = {"image": {"_type": "Image"}, "label": {"names": CLASSES, "_type": "ClassLabel"}}
    table = pyarrow.table(cells | more, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path, row_group_size=rows_a_group)
    return path


def rows_of(part, prefix=""):
    return [(prefix + item.name, text, CLASSES[item.label]) for item in part for text in item.captions]


# Each takes a folder and the parts by their names, and gives the data to name.


def tables_by_name(folder, parts):
    for name, part in parts.items():
        put_images(folder / "images", part)
        put(folder / f"{name}.csv.gz", gzip.compress(as_csv([("image", "caption", "label"), *rows_of(part)]).encode()))
    return folder


def split_column(folder, parts):
    rows = [(*row, name) for name, part in parts.items() for row in rows_of(part, "photos/")]
    put_images(folder / "photos", [item for part in parts.values() for item in part])
    return put(folder / "all.csv", as_csv([("File Name", "Text", "Class", "Split"), *rows]))


def spreadsheet(folder, parts):
    from openpyxl import Workbook

    book = Workbook()
    book.active.append(["Notes on this catalogue"])
    sheet = book.create_sheet("rows")
    sheet.append(["image", "label", "split", "caption_1", "caption_2", "caption_3"])
    for name, part in parts.items():
        put_images(folder, part)
        for item in part:
            sheet.append([item.name, CLASSES[item.label], name, *item.captions])
    book.save(folder / "all.xlsx")
    return folder / "all.xlsx"


def hub_image_folder(folder, parts):
    for name, part in parts.items():
        put_images(folder / "data" / name, part)
        records = [{"file_name": item.name, "text": item.captions, "label": CLASSES[item.label]} for item in part]
        put(folder / "data" / name / "metadata.jsonl", "\n".join(map(json.dumps, records)))
    return folder


def metadata_at_the_root(folder, parts):
    rows = [row for name, part in parts.items() for row in rows_of(part, f"{name}/")]
    for name, part in parts.items():
        put_images(folder / name, part)
    put(folder / "metadata.csv", as_csv([("file_name", "text", "label"), *rows]))
    return folder


def hub_parquet(folder, parts):
    put(folder / "README.md", "a card")
    for name, part in parts.items():
        put_parquet(folder / f"data/{name}-00000-of-00002.parquet", part[:1])
        put_parquet(folder / f"data/{name}-00001-of-00002.parquet", part[1:])
    return folder


def parquet_pattern(folder, parts):
    return hub_parquet(folder, parts) / "data/*.parquet"


def shards_with_json(folder, parts):
    for name, part in parts.items():
        members = {item.name: png(item.shade) for item in part}
        members |= {f"{item.name[:-4]}.json": json.dumps({"captions": item.captions}) for item in part}
        members |= {f"{item.name[:-4]}.cls": str(item.label) for item in part}
        put_tar(folder / name / "0.tar", members)
    put(folder / "classnames.txt", "\n".join(CLASSES) + "\n")
    return folder


def records(folder, parts):
    return [
        {"image": png(item.shade), "caption": item.captions, "label": CLASSES[item.label], "split": name}
        for name, part in parts.items()
        for item in part
    ]


def karpathy(folder, parts):
    images = []
    for name, part in parts.items():
        put_images(folder / "val2014", part)
        for item in part:
            sentences = [{"raw": text, "tokens": text.split()} for text in item.captions]
            images.append({"filepath": "val2014", "filename": item.name, "split": name, "sentences": sentences})
    return put(folder / "dataset_coco.json", json.dumps({"images": images, "dataset": "coco"}))


def coco(folder, parts):
    for name, part in parts.items():
        put_images(folder / f"{name}2017", part)
        images = [{"id": item.shade, "file_name": item.name} for item in part]
        notes = [{"image_id": item.shade, "caption": text} for item in part for text in item.captions]
        put(folder / f"annotations/captions_{name}2017.json", json.dumps({"images": images, "annotations": notes}))
        put(folder / f"annotations/instances_{name}2017.json", json.dumps({"images": images, "annotations": []}))
    return folder


def flickr(folder, parts):
    lines = []
    for name, part in parts.items():
        put_images(folder / "Flicker8k_Dataset", part)
        put(folder / f"Flickr_8k.{name.lower()}Images.txt", "\n".join(item.name for item in part))
        lines += [f"{item.name}#{n}\t{text}" for item in part for n, text in enumerate(item.captions)]
    return put(folder / "Flickr8k.token.txt", "\n".join(lines))


def class_folders(folder, parts, place="{split}/{label}"):
    """Each image has its first caption beside it."""
    for name, part in parts.items():
        for item in part:
            image = put(folder / place.format(split=name, label=CLASSES[item.label]) / item.name, png(item.shade))
            put(image.with_suffix(".txt"), item.captions[0])
    return folder


def listed(folder, parts):
    """As Food-101: class folders, and a list of each part's images."""
    for name, part in parts.items():
        put(folder / f"meta/{name}.txt", "\n".join(f"{CLASSES[item.label]}/{item.name[:-4]}" for item in part))
    return class_folders(folder, parts, "images/{label}")


def named_by_part(folder, parts):
    for name, part in parts.items():
        for item in part:
            image = put(folder / CLASSES[item.label] / f"{name}_{item.name}", png(item.shade))
            put(image.with_suffix(".txt"), item.captions[0])
    return folder


def one_table_of_a_folder(folder, parts):
    (metadata_at_the_root(folder, parts) / "metadata.csv").rename(folder / "all.csv")
    return folder
