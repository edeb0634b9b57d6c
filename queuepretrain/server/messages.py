"""Messages in a client's terms: its own names for files, no folder of this machine, and no command-line flag."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import queuepretrain

UNREADABLE = r" images are unreadable, more than data\.max_skipped=\S+ The first: (.*)"
REWORDED = (
    (
        rf"\b(\d+) of \1{UNREADABLE}: no such file.*",
        r"the data names \1 images, and the upload has none of them. The first: \2. Add them, as a folder or a zip",
    ),
    (UNREADABLE, r" images are missing or cannot be read, which is too many to train on. The first: \1"),
    (
        r"\bleft out 1 ((?:unreadable|unread \.\w+|unread|system|run) )?(box|image|row|file|folder|object)e?s\b",
        r"left out 1 \1\2",
    ),
    (r"(data\.\w+)= or --[\w-]+", r"\1"),
    (r", or name the column with --[\w-]+", " that names it"),
    (r",? or --(?:encoding utf-16|image-root)", ""),
    (r"name one, or on a server set", "name the one to train on as"),
    (r"; `queuepretrain data check` lists them", ""),
    (r"; the same command resumes", ""),
    (r"add --labels cat dog", "send some `labels`"),
    (r"add --question", "send a `question`"),
    (r"a model from `finetune task=vqa`", "a model that was trained to answer questions"),
    (r"(?<!\S)--(labels|templates|question)\b", r"`\1`"),
)


class Messages:
    def __init__(self, root: Path, models: Mapping[str, str]) -> None:
        """`models`: those on offer, by the names that clients know."""
        self._in_a_job = re.compile(
            rf"{re.escape(str(root))}[\\/](?:jobs|uploads)[\\/](\w+)(?:[\\/]\.reading)?"
            r"(?:[\\/](data[\\/]|data\b|run[\\/]model\b|run[\\/]|run\b|))?"
        )
        own = [root, Path(queuepretrain.__file__).parents[1], Path(sys.prefix), Path(sys.base_prefix), Path.home()]
        folders = {str(folder): "..." for folder in own if folder.parent != folder}
        self._names = folders | {path: name for name, path in models.items() if os.path.isabs(path)}
        longest_first = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        self._elsewhere = re.compile(rf"(?<![\w.-])(?:{longest_first})(?![\w-])")

    def without_paths(self, text: str) -> str:
        def inside(match: re.Match[str]) -> str:
            job = f"job {match[1]}"
            return {"data": "the upload", "run": job, "run/model": job}.get((match[2] or "").replace("\\", "/"), "")

        return self._elsewhere.sub(lambda match: self._names[match[0]], self._in_a_job.sub(inside, text))

    def for_client(self, message: str) -> str:
        message = self.without_paths(message)
        for pattern, words in REWORDED:
            message = re.sub(pattern, words, message)
        return message
