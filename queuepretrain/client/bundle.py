"""A job's data, gathered for upload. Tables are read here as training reads them, and name files within the upload."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from queuepretrain.client.archive import Archive
from queuepretrain.config.data import MEDIA_SUFFIXES, Data, PairDataConfig, ReadConfig, as_source
from queuepretrain.config.finetuning import AnnotatedDataConfig
from queuepretrain.config.loader import Settings, validate
from queuepretrain.config.pretraining import ClickConfig
from queuepretrain.data import remote, tables
from queuepretrain.data.annotations.layouts import coco
from queuepretrain.data.annotations.listings import files_behind, read_listings
from queuepretrain.data.annotations.needs import NEEDS
from queuepretrain.data.annotations.sets import LabelSpace, Request, Wanted
from queuepretrain.data.annotations.tags.reader import read_tags
from queuepretrain.data.clicks.links import SIDES, click_tables
from queuepretrain.data.layout.walk import find_images, walk
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.shards.finding import STATS
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.base import Source
from queuepretrain.data.sources.captions import captioned_columns
from queuepretrain.data.sources.collections import is_pattern
from queuepretrain.data.sources.labels import labelled_columns
from queuepretrain.data.sources.recognise import open_source, part_to_score, training_and_validation
from queuepretrain.errors import NoCaptionsError, UserError

COLUMNS = ("image_column", "text_column", "label_column")

Parts = dict[str, Source]  # by the name of the split


class Bundle(Archive):
    def __init__(self) -> None:
        super().__init__()
        self._folders: dict[Path, str] = {}
        self._stored: dict[ImageFile, str] = {}
        self._classes: list[str] | None = None

    def take(self, settings: Settings, is_clicks: bool) -> Settings:
        """Adds the data that `settings` name, and gives the settings that name it in the upload."""
        needs = NEEDS[settings["task"]] if settings.get("task") else None
        sent = dict(settings)
        keys = [key for key in settings if key in ("data.train", "data.val") or key.endswith(".path")]
        keys.sort(key="data.train".__ne__)  # it comes first, as it decides the classes
        for number, key in enumerate(keys):
            if settings[key] is None or (isinstance(settings[key], str) and not settings[key]):
                continue
            prefix, data = key.rpartition(".")[0], as_source(settings[key])
            given = {name: settings.get(f"{prefix}.{name}") for name in (*COLUMNS, "image_root")}
            reading = validate(ReadConfig, given | {"encoding": settings.get("data.encoding") or "utf-8"})
            if is_clicks and key == "data.train":
                sent[key] = self._add_clicks(data, reading, settings)
            elif settings.get("task") == "multilabel":
                space = LabelSpace(
                    self._classes or validate(AnnotatedDataConfig, {"classes": settings.get("data.classes")}).classes
                )
                request = Request(data, _wanted(key, settings), reading, space, Skips(quiet=True))
                sent |= {
                    key: self._add_tags(request, f"set{number}.jsonl"),
                    "data.image_column": None,
                    "data.label_column": None,
                }
            elif needs and not needs.columns:
                request = Request(data, _wanted(key, settings), reading, LabelSpace(), Skips(quiet=True))
                sent |= zip((key, "data.val"), self._add_annotated(request, f"set{number}", needs.masks), strict=False)
            elif isinstance(data, Path) and data.is_dir():
                sent[key] = self._add_files(data, set(map(Path, walk(data))))
            else:
                columns = needs.columns(reading) if needs and needs.columns else []
                if not validate(PairDataConfig, {"captions": settings.get("data.captions", True)}).captions:
                    columns = [tables.image_column(reading.image_column)]
                sent[key] = self._add_source(data, f"set{number}", reading, columns, key)
        if needs and self._classes and not sent.get("data.classes"):
            sent["data.classes"] = self._classes
        return {key: value for key, value in sent.items() if key not in ("data.image_root", "clicks.queries")}

    def _name_of(self, image: ImageFile) -> str:
        """A missing file keeps its row, for the server to count."""
        if not isinstance(image, str):
            suffix = next((suffix for suffix in MEDIA_SUFFIXES if str(image).lower().endswith(suffix)), "")
            name = self._stored.setdefault(image, f"stored/{len(self._stored)}{suffix}")
            self.members[name] = image
            return name
        if not image:
            return ""
        path = Path(image)
        name = f"{self._folders.setdefault(path.parent, f'images{len(self._folders)}')}/{path.name}"
        if path.is_file():
            self.members[name] = path
        elif path.is_dir():
            self.members |= {f"{name}/{frame.relative_to(path).as_posix()}": frame for frame in find_images(path)}
        return name

    def _add_files(self, data: Path, files: set[Path]) -> str:
        """They keep their places under the folder that holds them all. Gives the name of `data` there."""
        root = Path(os.path.commonpath([data if data.is_dir() else data.parent, *files]))
        top = Path(self._folders.setdefault(root / "*", f"folder{len(self._folders)}"))
        self.members |= {(top / file.relative_to(root)).as_posix(): file for file in sorted(files) if file.is_file()}
        return (top / data.relative_to(root)).as_posix()

    def _add_records(self, name: str, columns: dict[str, Any], image_columns: Sequence[str]) -> str:
        columns |= {key: [self._name_of(image) for image in columns[key]] for key in image_columns}
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return self.add_text(name, "\n".join(json.dumps(row, default=str) for row in rows))

    def _add_source(self, data: Data, name: str, reading: ReadConfig, of_task: list[tables.Column], key: str) -> str:
        """Only the parts and the columns that training reads are sent."""

        def add(columns: list[tables.Column]) -> str:
            source = open_source(data, reading, Skips(reading.max_skipped), columns)
            if key == "data.val":
                parts = {"val": part_to_score(source)}
            else:
                train, val = training_and_validation(source, key == "data.train")
                parts = {"train": train, "val": val} if val else {"train": train}
            shards = [shard.location for part in parts.values() for shard in part.shards()]
            is_whole = all(part.shards() for part in parts.values()) and all(
                name.endswith(".tar") and not remote.is_url(name) for name in shards
            )
            if is_whole and not of_task and columns[1].role == "text":
                return self._add_shards(name, parts)
            return self._add_rows(f"{name}.jsonl", parts, columns)

        if of_task or reading.label_column:
            return add(of_task or labelled_columns(reading))
        try:
            return add(captioned_columns(reading))
        except NoCaptionsError:
            if not key.endswith(".path"):
                raise
            return add(labelled_columns(reading))

    def _add_shards(self, name: str, parts: Parts) -> str:
        for split, part in parts.items():
            for number, shard in enumerate(part.shards()):
                if not os.path.exists(shard.location):
                    raise UserError(f"{shard.location} does not exist")
                self.members[f"{name}/{split}/{number:06}.tar"] = Path(shard.location)
                if shard.samples is not None:
                    self.add_text(f"{name}/{split}/{number:06}{STATS}", json.dumps({"successes": shard.samples}))
        return name

    def _add_rows(self, name: str, parts: Parts, columns: list[tables.Column]) -> str:
        """Under the names that the settings give."""
        names = {column.role: column.chosen or column.usual_names[0] for column in columns}
        cells: dict[str, list[Any]] = {title: [] for title in (*names.values(), "split")}
        for split, part in parts.items():
            rows = part.rows()
            self._classes = self._classes or rows.classes
            cells["split"] += [split] * len(rows)
            for role, title in names.items():
                cells[title] += rows.cells.get(role) or [""] * len(rows)
        return self._add_records(name, cells, [names["image"]])

    def _add_tags(self, request: Request, name: str) -> str:
        """As a list of labels for each image, whatever form they had."""
        cells: dict[str, list[Any]] = {"image": [], "labels": [], "split": []}
        splits = ["val"] if request.wanted == "score" else ["train", "val"]
        for split, part in zip(splits, read_tags(request), strict=False):
            self._classes = part.classes
            cells["image"] += part.images
            cells["labels"] += [[part.classes[label] for label in tags] for tags in part.targets]
            cells["split"] += [split] * len(part)
        return self._add_records(name, cells, ["image"])

    def _add_annotated(self, request: Request, name: str, masks: bool) -> list[str]:
        """The set's name in the upload, and after it that of its validation part if that is sent apart."""
        data = request.data
        if not isinstance(data, Path) or is_pattern(data):
            raise UserError(f"{data}: to submit boxes or masks, name a file or a folder")
        listings = read_listings(request, masks)
        if request.skips.layouts == [coco.NAME]:  # its paths may lead anywhere
            texts = (json.dumps(coco.as_coco(listing, self._name_of)) for listing in listings)
            return [self.add_text(f"{name}.{number}.json", text) for number, text in enumerate(texts)]
        if data.is_file() and not isinstance(listings[0].images[0].image, str):  # it holds its images
            return [self._add_files(data, {data})]
        beside = set(map(Path, walk(data if data.is_dir() else data.parent)))
        return [self._add_files(data, beside | files_behind(listings, data, request.config.encoding))]

    def _add_clicks(self, source: Data, reading: ReadConfig, settings: Settings) -> str:
        """A log is counted here, so that no search id leaves this machine."""
        own = {key.removeprefix("clicks."): value for key, value in settings.items() if key.startswith("clicks.")}
        linked, asked = click_tables(source, reading, validate(ClickConfig, own))
        self._add_records("clicks.jsonl", linked if linked["image_a"] else dict.fromkeys(linked, ("",)), SIDES)
        if asked["image"]:
            self._add_records("clicks.queries.jsonl", asked, ("image",))
        return "clicks.jsonl"


def _wanted(key: str, settings: Settings) -> Wanted:
    if key == "data.val":
        return "score"
    validates = float(settings.get("data.holdout", 1)) and not settings.get("data.val")
    return "train and val" if validates else "train"
