"""What lies beside shards: their recorded counts, and their classes' names."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from queuepretrain.data import remote
from queuepretrain.data.layout.boundary import check_name, is_allowed
from queuepretrain.data.shards.index import Shard
from queuepretrain.data.tables.text import decoding_errors
from queuepretrain.errors import UserError

MANIFEST = "manifest.json"
STATS = "_stats.json"
FINGERPRINTS = ".fingerprints"  # `data pack` lists each shard's images in a file of its name
SHARD_NOTES = (MANIFEST, STATS, FINGERPRINTS, ".parquet", "classnames.txt", "nshards.txt", "dataset_type.txt")


def listed_in(folder: str) -> list[Shard]:
    """The shards of a folder that `data pack` wrote."""
    try:
        entries = json.loads(remote.read_small(f"{folder}/{MANIFEST}") or "{}")["shards"]
        shards = [_shard_of(entry, folder) for entry in entries]
    except KeyError, TypeError, RecursionError:  # some other program's manifest
        return []
    except ValueError as error:
        raise UserError(f"{folder}/{MANIFEST} is damaged: {error}") from None
    for entry in entries:
        check_name(entry["name"], folder)
    return shards


def _shard_of(entry: dict[str, Any], folder: str) -> Shard:
    counts = int(entry["samples"]), int(entry["bytes"])
    return Shard(f"{folder}/{entry['name']}", *counts, entry["held_out"], entry.get("split") == "val")


def counted(locations: list[str]) -> list[Shard]:
    with ThreadPoolExecutor(16) as pool:
        return list(map(Shard, locations, pool.map(_recorded_count, locations), strict=True))


def _recorded_count(location: str) -> int | None:
    """img2dataset writes each shard's count beside it."""
    if not location.endswith(".tar"):
        return None
    try:
        return int(json.loads(remote.read_small(location.removesuffix(".tar") + STATS) or "")["successes"])
    except ValueError, KeyError, TypeError, RecursionError:
        return None


def lines_near(location: str, name: str, encoding: str) -> list[str] | None:
    """Of the file of that name in a shard's folder or the one above, where CLIP_benchmark keeps its notes."""
    folder = os.path.dirname(remote.shown(location))
    for place in (f"{folder}/{name}", f"{os.path.dirname(folder)}/{name}"):
        if remote.is_url(location) != remote.is_url(place) or not is_allowed(place):
            continue
        if content := remote.read_small(place):
            with decoding_errors(place, encoding):
                return [line.strip() for line in content.decode(encoding).removeprefix("\ufeff").strip().splitlines()]
    return None
