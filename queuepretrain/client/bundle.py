"""A job's data as one tar, made while it is sent. Tables are read here, and rewritten to name files within it."""

import json
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from queuepretrain.config.data import ReadConfig
from queuepretrain.config.loader import Settings, validate
from queuepretrain.config.pretraining import ClickConfig
from queuepretrain.data import tables
from queuepretrain.data.annotations.questions import read_questions
from queuepretrain.data.clicks.links import SIDES, click_tables
from queuepretrain.data.images import find_images
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.labels import label_column
from queuepretrain.data.sources.rows import read_rows, resolve_images
from queuepretrain.data.sources.shards import find_shards
from queuepretrain.errors import NoCaptionsError, UserError

CHUNK = 2**20
COLUMNS = ("image_column", "text_column", "label_column")


class Bundle:
    def __init__(self) -> None:
        self.members: dict[str, Path | bytes] = {}
        self._folders: dict[Path, str] = {}

    def take(self, settings: Settings, is_clicks: bool) -> Settings:
        """Adds the files that `settings` name, and gives the settings that name them in the upload."""
        sent = dict(settings)
        keys = [key for key in settings if key in ("data.train", "data.val") or key.endswith(".path")]
        for key in (key for key in keys if settings[key]):
            prefix, source = key.rpartition(".")[0], Path(settings[key]).expanduser().absolute()
            given = {name: settings.get(f"{prefix}.{name}") for name in (*COLUMNS, "image_root")}
            reading = validate(ReadConfig, given | {"encoding": settings.get("data.encoding") or "utf-8"})
            name = f"set{keys.index(key)}"
            if is_clicks and key == "data.train":
                sent[key] = self._add_clicks(source, reading, settings)
            elif shards := (not source.is_dir() and find_shards(source)):
                if missing := [shard.location for shard in shards if not os.path.exists(shard.location)]:
                    raise UserError(f"{missing[0]} does not exist")
                self.members |= {f"{name}/{number:06}.tar": Path(shard.location) for number, shard in enumerate(shards)}
                sent[key] = name
            elif source.is_dir() or source.suffix.lower() in (".yaml", ".yml"):
                sent[key] = self._add_folder(source)
            elif source.is_file():
                sent[key] = self._add_table(source, name, reading, settings.get("task"))
            else:
                raise UserError(f"{source} does not exist")
        return {key: value for key, value in sent.items() if key not in ("data.image_root", "clicks.queries")}

    def _name_of(self, image: str) -> str:
        """A missing file keeps its row, for the server to count."""
        if not image:
            return ""
        path = Path(image)
        name = f"{self._folders.setdefault(path.parent, f'images{len(self._folders)}')}/{path.name}"
        if path.is_file():
            self.members[name] = path
        elif path.is_dir():
            self.members |= {f"{name}/{frame.relative_to(path).as_posix()}": frame for frame in find_images(path)}
        return name

    def _add_folder(self, source: Path) -> str:
        folder = source if source.is_dir() else source.parent
        name = self._folders.setdefault(folder / "*", f"folder{len(self._folders)}")
        for parent, folders, files in os.walk(folder, followlinks=True):
            folders[:] = [inner for inner in folders if not inner.startswith(".")]
            paths = [Path(parent, file) for file in files if not file.startswith(".")]
            self.members |= {f"{name}/{p.relative_to(folder).as_posix()}": p for p in paths if p.is_file()}
        return name if source.is_dir() else f"{name}/{source.name}"

    def _add_records(self, name: str, columns: dict[str, Any], image_columns: tuple[str, ...]) -> str:
        columns |= {key: [self._name_of(str(image)) for image in columns[key]] for key in image_columns}
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        self.members[name] = "\n".join(map(json.dumps, rows)).encode()
        return name

    def _add_table(self, source: Path, name: str, reading: ReadConfig, task: str | None) -> str:
        """Only the columns that training reads are sent, under the names that the settings give."""
        image, text, label = reading.image_column or "image", reading.text_column, reading.label_column or "label"
        if task in ("detection", "segmentation"):
            return self._add_coco(source, name, reading)
        if task == "vqa":
            cells = zip(*read_questions(source, reading), strict=True)
            return self._add_records(
                f"{name}.jsonl", dict(zip((image, text or "question", label), cells, strict=True)), (image,)
            )
        if not task and not reading.label_column:
            try:
                images, texts = read_rows(source, reading, Skips())
                return self._add_records(f"{name}.jsonl", {image: images, text or "caption": texts}, (image,))
            except NoCaptionsError:
                if not tables.has_columns(source, [label_column(None)], reading.encoding):
                    raise
        columns = [tables.image_column(reading.image_column), label_column(reading.label_column)]
        table = tables.read_table(source, columns, reading.encoding)
        images = resolve_images(table["image"], source, reading.image_root)
        return self._add_records(f"{name}.jsonl", {image: images, label: table["label"]}, (image,))

    def _add_coco(self, source: Path, name: str, reading: ReadConfig) -> str:
        try:
            coco = tables.read_json(source, reading.encoding)[0] if source.suffix.lower() == ".json" else {}
            paths = resolve_images([entry["file_name"] for entry in coco["images"]], source, reading.image_root)
        except (KeyError, IndexError, TypeError):
            raise UserError(f"{source} is not a COCO file: for other formats, submit the set's folder") from None
        for entry, path in zip(coco["images"], paths, strict=True):
            entry["file_name"] = self._name_of(path)
        self.members[f"{name}.json"] = json.dumps(coco).encode()
        return f"{name}.json"

    def _add_clicks(self, source: Path, reading: ReadConfig, settings: Settings) -> str:
        """A log is counted here, so that no search id leaves this machine."""
        own = {key.removeprefix("clicks."): value for key, value in settings.items() if key.startswith("clicks.")}
        linked, asked = click_tables(source, reading, validate(ClickConfig, own))
        self._add_records("clicks.jsonl", linked if linked["image_a"] else dict.fromkeys(linked, ("",)), SIDES)
        if asked["image"]:
            self._add_records("clicks.queries.jsonl", asked, ("image",))
        return "clicks.jsonl"

    @property
    def size(self) -> int:
        """Of the tar, to within its headers for long names."""
        return sum(tarfile.BLOCKSIZE + _padded(_size(content)) for content in self.members.values())

    def chunks(self) -> Iterator[bytes]:
        buffer = bytearray()
        for name, content in self.members.items():
            header = tarfile.TarInfo(name)
            header.size = _size(content)
            buffer += header.tobuf()
            for piece in [content] if isinstance(content, bytes) else _pieces(content):
                buffer += piece
                if len(buffer) >= CHUNK:
                    yield bytes(buffer)
                    buffer.clear()
            buffer += bytes(_padded(header.size) - header.size)
        yield bytes(buffer + bytes(2 * tarfile.BLOCKSIZE))


def _size(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _padded(size: int) -> int:
    return size + -size % tarfile.BLOCKSIZE


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(CHUNK), b"")
