"""webdataset shards on disk, indexed once so that samples can be read in any order."""

import glob
import json
import os
import re
import tarfile
from pathlib import Path

from queuepretrain.data.images import IMAGE_SUFFIXES, ShardMember
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

END_MARKER_BYTES = 1024


def find_shards(source: Path) -> list[Path]:
    """The shards that a folder, a tar file, a brace pattern or a glob names; none if `source` is something else."""
    if source.is_dir():
        shards = {path for path in source.glob("*.tar") if not path.name.startswith(".")}
        recorded = {path.with_name(path.name.replace("_stats.json", ".tar")) for path in source.glob("*_stats.json")}
        return sorted(shards | recorded) if shards else []
    if source.suffix != ".tar":
        return []
    if source.exists() or not re.search(r"[{*?\[]", str(source)):
        return [source]
    from webdataset.shardlists import expand_urls

    names = expand_urls(str(source))
    return [Path(path) for name in names for path in (sorted(glob.glob(name)) or [name])]


def read_shards(shards: list[Path], encoding: str, skips: Skips) -> tuple[list[ShardMember], list[str]]:
    if not any(shard.is_file() for shard in shards):
        raise UserError(f"{shards[0]} does not exist")
    images: list[ShardMember] = []
    texts: list[str] = []
    for shard in shards:
        members, captions, damage = _index(shard, encoding)
        if damage:  # the sample at the cut may have lost its caption
            members = {key: member for key, member in members.items() if key in captions}
        expected = _recorded_count(shard)
        if expected is not None and len(members) < expected:
            lost = expected - len(members)
            skips.add(f"{shard}: {damage or 'incomplete'}, {lost} of {expected} samples lost", lost)
        elif damage:
            skips.add(f"{shard}: {damage} after {len(members)} samples; no _stats.json says how many are lost")
        images += members.values()
        texts += [captions.get(key, "") for key in members]
    return images, texts


def _index(shard: Path, encoding: str) -> tuple[dict[str, ShardMember], dict[str, str], str | None]:
    """Images and captions by key, wherever they lie in the file, and what is wrong with it."""
    members: dict[str, ShardMember] = {}
    captions: dict[str, str] = {}
    if not shard.is_file():
        return members, captions, "missing"
    size, end = shard.stat().st_size, 0
    try:
        with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                end = member.offset_data + member.size
                if end > size:
                    break
                key, suffix = os.path.splitext(member.name)  # not at the first dot: bottle_1.5l is a key
                if not member.isfile() or os.path.basename(key).startswith("."):
                    continue
                place = ShardMember(str(shard), member.name, member.offset_data, member.size)
                if suffix.lower() in IMAGE_SUFFIXES:
                    if members.setdefault(key, place) != place:
                        raise UserError(f"{shard} has two images with the key '{key}'")
                elif suffix.lower() == ".txt":
                    file.seek(member.offset_data)
                    captions[key] = file.read(member.size).decode(encoding).removeprefix("\ufeff").strip()
            file.seek(end)
            whole = file.read(2 * END_MARKER_BYTES).startswith(bytes(END_MARKER_BYTES))
    except tarfile.TarError:
        return members, captions, "cut short" if end else "not an uncompressed tar file"
    except UnicodeError:
        raise UserError(f"{shard}:{member.name} is not {encoding} text: set data.encoding") from None
    return members, captions, None if whole else "cut short"


def _recorded_count(shard: Path) -> int | None:
    """img2dataset writes each shard's count beside it."""
    try:
        return int(json.loads(shard.with_name(f"{shard.stem}_stats.json").read_bytes())["successes"])
    except (OSError, ValueError, KeyError):
        return None
