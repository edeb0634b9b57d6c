"""webdataset shards: finding them, and indexing one so that its samples can be read in any order."""

import glob
import itertools
import json
import os
import re
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from queuepretrain.data import remote
from queuepretrain.data.boundary import check_name, is_allowed
from queuepretrain.data.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES, ShardMember
from queuepretrain.data.skips import Skips
from queuepretrain.data.tables import clean_caption
from queuepretrain.errors import UserError

MANIFEST = "manifest.json"
MAX_SHARDS = 1_000_000
END_MARKER_BYTES = 1024


class Shard(NamedTuple):
    location: str  # a path or a URL
    samples: int | None = None  # as recorded when it was written
    size: int | None = None
    held_out: bool = False


class ShardIndex(NamedTuple):
    images: list[ShardMember]
    texts: list[str]
    problem: tuple[str, int] | None  # what is wrong, and the samples lost to it


def find_shards(source: Path | str) -> list[Shard]:
    """The shards that a folder, a tar file, a brace pattern, a glob or a URL names; none if it is something else."""
    name = str(source)
    if remote.is_url(source) and not remote.shown(name).endswith(".tar"):
        if shards := _listed(name.removesuffix(MANIFEST).rstrip("/")):
            return shards
        raise UserError(f"{remote.shown(name)}: a URL must name .tar shards, or a folder that `data pack` wrote")
    if isinstance(source, Path) and source.is_dir():
        if shards := _listed(name):
            return shards
        present = {str(path) for path in source.glob("[!.]*.tar")}
        recorded = {str(path).replace("_stats.json", ".tar") for path in source.glob("*_stats.json")}
        locations = sorted(present | recorded) if present else []
    elif not remote.shown(name).endswith(".tar"):
        return []
    elif os.path.exists(name) or not re.search(r"[{*?\[]", remote.shown(name)):
        locations = [name]
    else:
        from braceexpand import braceexpand  # webdataset's own expansion would also fill in ${VARIABLES}

        try:
            patterns = list(itertools.islice(braceexpand(name), MAX_SHARDS + 1))
        except ValueError:
            raise UserError(f"{remote.shown(name)} has a brace that is not closed") from None
        if len(patterns) > MAX_SHARDS:
            raise UserError(f"{remote.shown(name)} names more than the limit of {MAX_SHARDS} shards")
        if not all(map(is_allowed, patterns)):
            raise UserError(f"{name} names shards outside the upload")
        locations = [found for pattern in patterns for found in _matches(pattern) or [pattern]]
    with ThreadPoolExecutor(16) as pool:
        return list(map(Shard, locations, pool.map(_recorded_count, locations)))


def _matches(pattern: str) -> list[str]:
    if not remote.is_url(pattern):
        return sorted(glob.glob(pattern))
    if "*" not in remote.shown(pattern):
        return []
    return remote.with_retries(pattern, lambda store, path: sorted(map(store.unstrip_protocol, store.glob(path))))


def _listed(folder: str) -> list[Shard]:
    try:
        entries = json.loads(remote.read_small(f"{folder}/{MANIFEST}") or "{}")["shards"]
        shards = [Shard(f"{folder}/{e['name']}", int(e["samples"]), int(e["bytes"]), e["held_out"]) for e in entries]
    except (KeyError, TypeError):  # some other program's manifest
        return []
    except ValueError as error:
        raise UserError(f"{folder}/{MANIFEST} is damaged: {error}") from None
    for entry in entries:
        check_name(entry["name"], folder)
    return shards


def _recorded_count(location: str) -> int | None:
    """img2dataset writes each shard's count beside it."""
    try:
        stats = remote.read_small(f"{location.removesuffix('.tar')}_stats.json") if location.endswith(".tar") else None
        return int(json.loads(stats or "")["successes"])
    except (ValueError, KeyError, TypeError):
        return None


def read_shards(shards: list[Shard], encoding: str, skips: Skips) -> tuple[list[ShardMember], list[str]]:
    images: list[ShardMember] = []
    texts: list[str] = []
    for shard in shards:
        index = index_shard(shard, encoding)
        images += index.images
        texts += index.texts
        if index.problem:
            skips.add(*index.problem)
    if not images and all(remote.size_of(shard.location) == 0 for shard in shards):
        raise UserError(f"{remote.shown(shards[0].location)} does not exist")
    return images, texts


def index_shard(shard: Shard, encoding: str) -> ShardIndex:
    members, captions, damage = _scan(shard.location, encoding)
    if damage:  # the sample at the cut may have lost its caption
        members = {key: member for key, member in members.items() if key in captions}
    name, problem = remote.shown(shard.location), None
    if shard.samples is not None and len(members) < shard.samples:
        lost = shard.samples - len(members)
        problem = f"{name}: {damage or 'incomplete'}, {lost} of {shard.samples} samples lost", lost
    elif damage:
        problem = f"{name}: {damage} after {len(members)} samples; no manifest or _stats.json says how many are lost", 1
    return ShardIndex(list(members.values()), [captions.get(key, "") for key in members], problem)


def _scan(location: str, encoding: str) -> tuple[dict[str, ShardMember], dict[str, str], str | None]:
    """Images and captions by key, wherever they lie in the file, and what is wrong with it."""
    members: dict[str, ShardMember] = {}
    captions: dict[str, str] = {}
    end = 0
    try:
        with remote.open_file(location) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            size = os.fstat(file.fileno()).st_size
            for member in archive:
                end = member.offset_data + member.size
                if end > size:
                    break
                key, suffix = os.path.splitext(member.name)  # not at the first dot: bottle_1.5l is a key
                if not member.isfile() or os.path.basename(key).startswith("."):
                    continue
                place = ShardMember(location, member.name, member.offset_data, member.size)
                if suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES:
                    if members.setdefault(key, place) != place:
                        raise UserError(f"{remote.shown(location)} has two images with the key '{key}'")
                elif suffix.lower() == ".txt":
                    file.seek(member.offset_data)
                    captions[key] = clean_caption(file.read(member.size).decode(encoding))
            file.seek(end)
            whole = file.read(2 * END_MARKER_BYTES).startswith(bytes(END_MARKER_BYTES))
    except FileNotFoundError:
        return members, captions, "missing"
    except tarfile.TarError:
        return members, captions, "cut short" if end else "not an uncompressed tar file"
    except UnicodeError:
        raise UserError(f"{remote.shown(location)}:{member.name} is not {encoding} text: set data.encoding") from None
    return members, captions, None if whole else "cut short"
