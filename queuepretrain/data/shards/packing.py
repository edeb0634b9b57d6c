"""Pairs to shuffled, resized webdataset shards with a manifest."""

import io
import json
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from queuepretrain.data.clips import is_clip, preview
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.refs import ImageFile, open_bytes
from queuepretrain.data.shards.finding import FINGERPRINTS, MANIFEST
from queuepretrain.data.skips import Skips
from queuepretrain.errors import ImageError, UserError

JPEG_QUALITY = 92


def write_shards(
    train: Pairs, val: Pairs | None, is_own_val: bool, folder: Path, size: int, shard_size: int, skips: Skips
) -> list[dict[str, Any]]:
    """The validation images go into a last shard of their own, with all their captions."""
    order = np.random.default_rng(0).permutation(len(train))
    groups = [(train, rows) for rows in np.array_split(order, -(-len(order) // shard_size))]
    if val:
        groups.append((val, np.arange(len(val))))
    entries: list[dict[str, Any]] = []
    for pairs, rows in groups:
        is_val = pairs is val
        path = folder / f"{'val-' if is_val and is_own_val else ''}{len(entries):06}.tar"
        written = _write_shard(path, pairs, rows, len(train) if is_val else 0, size, skips)
        entries.append({"name": path.name, "samples": written, "bytes": path.stat().st_size, "held_out": is_val})
        if is_val and is_own_val:
            entries[-1]["split"] = "val"
    (folder / MANIFEST).write_text(json.dumps({"format_version": 1, "shards": entries}, indent=1))
    return entries


def _write_shard(path: Path, pairs: Pairs, rows: np.ndarray, first_key: int, size: int, skips: Skips) -> int:
    """A key ends with the original image's fingerprint, so that a model that saw the original is known to have."""
    from webdataset import TarWriter

    assert pairs.marks is not None
    images, texts = pairs.rows[rows].T
    marks, written = pairs.marks[images], 0
    with (
        ThreadPoolExecutor(os.cpu_count()) as pool,
        path.open("wb") as file,
        TarWriter(file, format=tarfile.USTAR_FORMAT, mtime=0) as shard,
    ):
        encoded = pool.map(lambda image: _encode(pairs.images[image], size), images)
        for row, text, mark, image in zip(rows + first_key, texts, marks.tolist(), encoded, strict=True):
            if isinstance(image, ImageError):
                skips.add_all([str(image)])
            else:
                shard.write({"__key__": f"{row:010}-{mark:016x}", **image, "txt": pairs.texts[text]})
                written += 1
    path.with_suffix(FINGERPRINTS).write_bytes(marks.astype("<u8").tobytes())
    return written


def _encode(source: ImageFile, size: int) -> dict[str, bytes] | ImageError:
    """A video, or a JPEG or PNG that is small enough, keeps its bytes."""
    if os.path.isdir(str(source)):
        raise UserError(f"{source} is a folder of frames, which a shard cannot hold: save it as a video file")
    try:
        image, suffix = preview(source, size + 1), os.path.splitext(str(source))[1][1:].lower()
        if is_clip(source) or (min(image.size) <= size and suffix in ("jpg", "jpeg", "png")):
            with open_bytes(source) as file:
                return {suffix: file.read()}
    except ImageError as error:
        return error
    scale, file = min(1, size / min(image.size)), io.BytesIO()
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    image.save(file, "jpeg", quality=JPEG_QUALITY)
    return {"jpg": file.getvalue()}
