"""The caption files of published sets: COCO's, Karpathy's splits, and Flickr's tokens."""

import re
from pathlib import Path
from typing import Any

from queuepretrain.config.data import Data
from queuepretrain.data import tables
from queuepretrain.data.layout.parts import split_named_files
from queuepretrain.data.sources.base import SPLIT_COLUMN, Listed, Reading, Rows, Source
from queuepretrain.data.sources.table import rows_of_table
from queuepretrain.data.tables.text import check_size, open_text
from queuepretrain.errors import UserError

TOKEN_LINE = re.compile(r"\ufeff?([^\t#]+)#\d+(?:\t(.*))?")


class JsonFile(Listed):
    """A list of records, COCO's captions, or Karpathy's splits."""

    layout = "JSON records"

    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path, reading)
        self.path = path

    @classmethod
    def recognises(cls, data: Data, reading: Reading) -> Source | None:
        is_json = isinstance(data, Path) and tables.suffix_of(data) == ".json" and data.is_file()
        return cls(Path(str(data)), reading) if is_json else None

    def read(self) -> Rows:
        check_size(self.path, self.path.stat().st_size)
        records = tables.read_json(self.path, self.reading.config.encoding)
        match records:
            case [{"annotations": _} as coco]:
                self.layout, records = "COCO captions", self._coco_records(coco)
            case [{"images": [{"sentences": _}, *_] as images}]:
                self.layout, records = "Karpathy's splits", self._karpathy_records(images)
        table = tables.table_of_records(self.path, records, [*self.reading.columns, SPLIT_COLUMN])
        return rows_of_table(table, self.path, self.reading)

    def _coco_records(self, coco: dict[str, Any]) -> list[dict[str, Any]]:
        try:
            files = {str(image["id"]): image["file_name"] for image in coco["images"]}
            for image in coco["images"]:
                if files[str(image["id"])] != image["file_name"]:
                    both = f"{image['file_name']} and {files[str(image['id'])]}"
                    raise UserError(f"{self.path}: two images have the id {image['id']} ({both})")
            notes = coco["annotations"]
            records = [{"caption": note["caption"], "image": files[str(note["image_id"])]} for note in notes]
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.path} is not a whole COCO caption file: it lacks {error}") from None
        uncaptioned = set(files.values()) - {record["image"] for record in records}
        self.reading.skips.leave_out("images with no caption", len(uncaptioned))
        return records

    def _karpathy_records(self, images: list[Any]) -> list[dict[str, Any]]:
        try:
            return [
                {
                    "image": "/".join(filter(None, (image.get("filepath"), image["filename"]))),
                    "caption": [sentence["raw"] for sentence in image["sentences"]],
                    "split": image.get("split"),
                }
                for image in images
            ]
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{self.path} is not a whole file of Karpathy's splits: it lacks {error}") from None


class FlickrTokens(Listed):
    """Lines of `name.jpg#0`, a tab and a caption. Lists such as Flickr_8k.devImages.txt beside it name the parts."""

    layout = "Flickr captions"

    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path, reading)
        self.path = path

    @classmethod
    def recognises(cls, data: Data, reading: Reading) -> Source | None:
        if not isinstance(data, Path) or tables.suffix_of(data) not in (".txt", ".token") or not data.is_file():
            return None
        with open_text(data, reading.config.encoding) as file:
            first = file.read(10_000).strip().partition("\n")[0]
        return cls(data, reading) if TOKEN_LINE.fullmatch(first) else None

    def read(self) -> Rows:
        split_by_name, records = self._listed_splits(), []
        for number, line in enumerate(tables.read_text(self.path, self.reading.config.encoding).split("\n"), 1):
            if found := TOKEN_LINE.fullmatch(line.strip()):
                records.append({"image": found[1], "caption": found[2], "split": split_by_name.get(found[1])})
            elif line.strip():
                raise UserError(f"{self.path}, line {number}: expected NAME#NUMBER, a tab and a caption")
        table = tables.table_of_records(self.path, records, [*self.reading.columns, SPLIT_COLUMN])
        return rows_of_table(table, self.path, self.reading)

    def _listed_splits(self) -> dict[str, str]:
        lists = [str(path) for path in sorted(self.path.parent.glob("*Images.txt"))]
        return {
            name: split
            for split, files in split_named_files(lists).items()
            if split
            for file in files
            for name in tables.read_text(Path(file), self.reading.config.encoding).split()
        }
