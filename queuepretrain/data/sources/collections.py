"""A folder, a pattern or a hub repository: which of its files are the data set."""

import glob
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path

from queuepretrain.config.data import MEDIA_SUFFIXES, Data
from queuepretrain.data import remote, tables
from queuepretrain.data.layout.boundary import is_allowed
from queuepretrain.data.layout.parts import split_by_place, split_of
from queuepretrain.data.layout.walk import count_unread, walk, with_suffix
from queuepretrain.data.shards.finding import SHARD_NOTES, STATS, counted
from queuepretrain.data.sources.base import Joined, Reading, Source
from queuepretrain.data.sources.caption_files import FlickrTokens
from queuepretrain.data.sources.images import ImageFiles, caption_files
from queuepretrain.data.sources.shards import ShardSet
from queuepretrain.data.sources.table import ImageFolderTable, TableFile
from queuepretrain.errors import NoCaptionsError, UserError

MAX_FILES = 1_000_000
MAX_TABLES_TRIED = 200
MAX_STRAY_IMAGES = 9
NUMBERED = re.compile(r"(?<!\d)0\d*\.tar$")
NOT_DATA = re.compile(rf"(manifest\.json|{STATS}|\.queries\.\w+|submission[^/]*|dataset_infos?\.json)$", re.IGNORECASE)
CAPTION_LIST = re.compile(r"(caption|token)[^/]*\.txt$|\.token$", re.IGNORECASE)

Opener = Callable[[Data, Reading], Source]


def is_pattern(data: Data) -> bool:
    if not isinstance(data, Path | str) or os.path.exists(data):
        return False
    return bool(re.search(r"[{*?\[]", remote.shown(str(data))))


def open_pattern(data: Path | str, reading: Reading, open_file: Opener) -> Source:
    """Globs and braces. A name in braces is kept though its file is missing, so that its loss is reported."""
    from braceexpand import braceexpand  # webdataset's own expansion would also fill in ${VARIABLES}

    name = remote.shown(str(data))
    try:
        patterns = list(itertools.islice(braceexpand(str(data)), MAX_FILES + 1))
    except ValueError:
        raise UserError(f"{name} has a brace that is not closed") from None
    if len(patterns) > MAX_FILES:
        raise UserError(f"{name} names more than the limit of {MAX_FILES} files")
    if not all(map(is_allowed, patterns)):
        raise UserError(f"{name} names files outside the upload")
    files = [found for pattern in patterns for found in _matches(pattern)]
    if not files:
        raise UserError(f"{name} does not exist: no file matches it")
    root = os.path.dirname(re.split(r"[{*?\[]", name)[0])
    if all(remote.shown(file).endswith(".tar") for file in files):
        return ShardSet(data, counted(files), reading, root)
    if isinstance(data, Path) and (images := with_suffix(files, MEDIA_SUFFIXES)):
        return ImageFiles(Path(root), images, caption_files(images, set(walk(root))), reading)
    return _joined(name, files, root, reading, open_file)


def _matches(pattern: str) -> list[str]:
    if not re.search(r"[*?\[]", remote.shown(pattern)) or os.path.exists(pattern):
        return [pattern]
    if not remote.is_url(pattern):
        return [file for file in sorted(glob.glob(pattern, recursive=True)) if is_allowed(file)]
    return remote.with_retries(pattern, lambda store, path: sorted(map(store.unstrip_protocol, store.glob(path))))


def open_remote_folder(url: str, reading: Reading, open_file: Opener) -> Source:
    files: list[str] = []
    if not url.startswith("http"):  # a web server has no list of its files
        try:
            files = remote.with_retries(url, lambda store, path: sorted(map(store.unstrip_protocol, store.find(path))))
        except FileNotFoundError:
            raise UserError(f"{remote.shown(url)} does not exist, or is private") from None
    root = url.rstrip("/")
    if shards := with_suffix(files, (".tar",)):
        return ShardSet(url, counted(shards), reading, root)
    if stored := with_suffix(files, (".parquet",)):
        return _joined(url, stored, root, reading, open_file)
    raise UserError(f"{remote.shown(url)}: a URL must name Parquet files, .tar shards, or a folder of `data pack`")


def _joined(name: object, files: list[str], root: str, reading: Reading, open_file: Opener) -> Joined:
    members = []
    for split, own in split_by_place(files, root).items():
        folders = sorted({os.path.dirname(file) for file in own if split_of(os.path.basename(file))})
        if split and len({folder for folder in folders if "=" not in os.path.basename(folder)}) > 1:
            raise UserError(f"{name} holds several sets ({', '.join(folders[:5])}): name the folder of one")
        members += [(file, split) for file in own]
    return Joined(name, [(split, _member(file, reading, open_file)) for file, split in sorted(members)])


def _member(file: str, reading: Reading, open_file: Opener) -> Source:
    if remote.is_url(file):
        return open_file(file, reading)
    return ImageFolderTable(Path(file), reading) if _is_metadata(file) else open_file(Path(file), reading)


def _is_metadata(file: str) -> bool:
    return os.path.basename(file).lower() in ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def open_folder(folder: Path, reading: Reading, open_file: Opener) -> Source:
    """In order: its metadata table; shards; images with caption files; other tables; images alone."""
    files = walk(folder, reading.skips)
    images = with_suffix(files, MEDIA_SUFFIXES)
    captions = caption_files(images, set(files)) if reading.wants("text") else {}
    if with_suffix(files, (".arrow",)) and not images:
        raise UserError(f"{folder} holds a saved Dataset: in Python, pass what datasets.load_from_disk gives")
    own = [file for file in files if _is_metadata(file) and os.path.dirname(file) == str(folder)][:1]
    if own and reading.wants("label") and _has_columns(own[0], reading) is False:
        own = []
    if not own and (shards := _shards_among(folder, files, images, bool(captions))):
        count_unread(files, set(with_suffix(files, (".tar", *SHARD_NOTES))), reading.skips)
        return ShardSet(folder, counted(shards), reading, str(folder))
    covers_images = bool(images) and (2 * len(captions) > len(images) or reading.takes_everything)
    chosen = own or ([] if covers_images else _tables_among(folder, files, images, bool(captions), reading))
    if chosen:
        count_unread(files, {*chosen, *images}, reading.skips)
        source = _joined(folder, chosen, str(folder), reading, open_file)
        if images and _describes_all(source):
            source = Joined(folder, [(None, ImageFolderTable(Path(chosen[0]), reading))])
        if images:
            _count_unnamed(images, source)
        return source
    if not images:
        kinds = ", ".join(sorted({Path(file).suffix for file in files} - {""})[:10])
        raise UserError(f"{folder} holds no images, shards or table" + (f": it has {kinds} files" if kinds else ""))
    count_unread(files, {*images, *captions.values()}, reading.skips)
    return ImageFiles(folder, images, captions, reading)


def _describes_all(source: Joined) -> bool:
    """Whether it is one plain table, which is not itself a part."""
    return [(split, member.layout) for split, member in source.members] == [(None, TableFile.layout)]


def _count_unnamed(images: list[str], source: Joined) -> None:
    named: set[object] = set()
    for _, table in source.members:
        for column in source.reading.columns:
            if column.kind == "image":
                named.update(table.rows().cells.get(column.role, ()))
    unnamed = [image for image in images if image not in named and os.path.dirname(image) not in named]
    source.reading.skips.leave_out("images that no table names", len(unnamed))


def _shards_among(folder: Path, files: list[str], images: list[str], captioned: bool) -> list[str]:
    """None if they are stray archives beside the images. One that only its _stats.json recalls counts as lost."""
    present = [file for file in files if file.endswith(".tar")]
    if not present:
        return []
    recorded = [file.removesuffix(STATS) + ".tar" for file in files if file.endswith(STATS)]
    numbered = bool(recorded) or any(NUMBERED.search(file) for file in present)
    if not images or (numbered and not captioned and len(images) <= MAX_STRAY_IMAGES):
        return sorted({*present, *recorded})
    if not numbered and len(images) > 1:
        return []
    raise UserError(
        f"{folder} holds both shards ({os.path.basename(present[0])}) and {len(images)} images "
        f"({os.path.basename(images[0])}): name the shards by a pattern such as '*.tar', or move them away"
    )


def _tables_among(folder: Path, files: list[str], images: list[str], captioned: bool, reading: Reading) -> list[str]:
    """Those with the wanted columns, if they make one set: they are named after parts, or are pieces of one table."""
    stems = {image.rpartition(".")[0] for image in images}
    found = [
        file
        for file in files
        if (tables.suffix_of(file) in tables.TABLE_SUFFIXES or CAPTION_LIST.search(file))
        and not NOT_DATA.search(file)
        and file.rpartition(".")[0] not in stems
        and not os.path.basename(file).startswith("~$")  # Excel's lock file
    ]
    tried = found if len(found) <= MAX_TABLES_TRIED else with_suffix(found, (".parquet",))
    verdicts = {file: _has_columns(file, reading) for file in tried}
    if not any(verdicts.values()):
        if not captioned:
            _explain([file for file in tried if os.path.dirname(file) == str(folder) or not images], images, reading)
        return []
    # A table that cannot be read may be the data, so it counts, and reading it will say what is wrong.
    fitting = [file for file, fits in verdicts.items() if fits is not False]
    parts = split_by_place(fitting, str(folder))
    if "train" in parts:
        parts.pop(None, None)
    elif None in parts:
        parts = {None: fitting}
    for own in parts.values():
        pieces = {re.sub(r"\d+", "", os.path.basename(file)) for file in own}
        if len(pieces) > 1 and len(with_suffix(own, (".parquet",))) < len(own):
            names = ", ".join(os.path.relpath(file, folder) for file in own[:5])
            raise UserError(f"{folder} has several tables ({names}): name one, or on a server set data.train")
    return [file for own in parts.values() for file in own]


def _explain(unfit: list[str], images: list[str], reading: Reading) -> None:
    """Why its table does not serve, unless class folders may."""
    if not unfit or (images and not reading.needs("text")):
        return
    try:
        tables.read_table(Path(unfit[0]), reading.columns, reading.config.encoding)
    except UserError as error:
        raise (NoCaptionsError(str(error)) if images else error) from None


def _has_columns(file: str, reading: Reading) -> bool | None:
    """None if it cannot be read."""
    path, encoding = Path(file), reading.config.encoding
    try:
        if tables.suffix_of(file) == ".json" and reading.needs("text") and re.search(r"captions_|dataset_", path.name):
            return True  # COCO's and Karpathy's have their captions far from their start
        if reading.wants("text") and FlickrTokens.recognises(path, reading):
            return "lemma" not in path.name
        return tables.has_columns(path, reading.columns, encoding)
    except UserError:
        return None
