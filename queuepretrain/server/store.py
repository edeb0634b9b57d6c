"""The jobs' state, in SQLite. Each job's files are in a folder named by its id."""

import hashlib
import json
import os
import re
import sqlite3
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from queuepretrain.data.refs import ImageFile, ShardMember
from queuepretrain.data.tables.parquet import ParquetCell, RowGroup
from queuepretrain.errors import UserError
from queuepretrain.server.limits import RefusalError

FORMAT_VERSION = 1
PLAN, EVALUATION, FEATURES = "plan.json", "evaluation", "features"  # in a job's folder; the last while it runs
READING = ".reading"  # in an upload's folder: its files unpacked, and what was found in them
LONGEST_NAME = 255  # bytes
SCHEMA = """CREATE TABLE IF NOT EXISTS jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE NOT NULL, state TEXT NOT NULL, created REAL NOT NULL,
    error TEXT, details TEXT NOT NULL)"""

Job = dict[str, Any]  # its `state` is queued, running, finished, failed or cancelled


class JobStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        for name in ("jobs", "uploads"):
            (root / name).mkdir(exist_ok=True, mode=0o700)
        if self._run("PRAGMA user_version")[0][0] > FORMAT_VERSION:
            raise UserError(f"{root} was written by a newer release: upgrade queuepretrain")
        self._run(SCHEMA)
        self._run(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _run(self, statement: str, *values: Any) -> list[sqlite3.Row]:
        with closing(sqlite3.connect(self.root / "jobs.sqlite", timeout=30)) as database, database:
            database.row_factory = sqlite3.Row
            return database.execute(statement, values).fetchall()

    def folder(self, job_id: str) -> Path:
        return self.root / "jobs" / job_id

    def add(self, job_id: str, details: dict[str, Any]) -> None:
        insert = "INSERT INTO jobs (id, state, created, details) VALUES (?, 'queued', ?, ?)"
        self._run(insert, job_id, time.time(), json.dumps(details))

    def jobs(self, *states: str) -> list[Job]:
        """Oldest first."""
        rows = self._run("SELECT * FROM jobs ORDER BY number")
        return [_job(row) for row in rows if not states or row["state"] in states]

    def get(self, job_id: str) -> Job:
        if rows := self._run("SELECT * FROM jobs WHERE id = ?", job_id):
            return _job(rows[0])
        raise RefusalError(404, f"there is no job '{job_id[:50]}'")

    def move(self, job_id: str, sources: tuple[str, ...], state: str, error: str | None = None) -> bool:
        """Change its state, if that is one of `sources`."""
        update = f"UPDATE jobs SET state = ?, error = ? WHERE id = ? AND state IN ({','.join('?' * len(sources))})"
        return bool(self._run(f"{update} RETURNING id", state, error, job_id, *sources))

    def remove(self, job_id: str) -> None:
        self._run("DELETE FROM jobs WHERE id = ?", job_id)


def stored_name(name: str) -> str:
    """A file's name on this disk. A name that macOS or Windows allows can be too long in bytes for Linux."""
    if os.name == "nt":
        name = re.sub(r'[<>:"|]', "_", name)  # after a colon comes another drive, or a hidden stream
    if len(encoded := name.encode(errors="replace")) <= LONGEST_NAME:
        return name
    start, end = encoded[:150].decode(errors="ignore"), encoded[-50:].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(encoded).hexdigest()[:16]}~{end}"


def _job(row: sqlite3.Row) -> Job:
    return {key: row[key] for key in ("id", "number", "state", "created", "error")} | json.loads(row["details"])


def write_images(folder: Path, images: Iterable[ImageFile]) -> None:
    """A job's images, with paths relative to its folder: they are what its `search` looks through."""

    def entry(image: ImageFile) -> list[Any]:
        match image:
            case ShardMember(shard, name, offset, size):
                return [os.path.relpath(shard, folder), name, offset, size]
            case ParquetCell(RowGroup(location, column, number), row, name, offset, size, known):
                return [os.path.relpath(location, folder), column, number, row, name, offset, size, known]
        return [os.path.relpath(str(image), folder)]

    (folder / "images.json").write_text(json.dumps([entry(image) for image in images]))


def read_images(folder: Path) -> list[ImageFile]:
    def image(entry: list[Any]) -> ImageFile:
        path = str(folder / entry[0])
        match entry[1:]:
            case [name, offset, size]:
                return ShardMember(path, name, offset, size)
            case [column, number, *cell]:
                return ParquetCell(RowGroup(path, column, number, 0), *cell)
        return path

    return [image(entry) for entry in json.loads((folder / "images.json").read_bytes())]
