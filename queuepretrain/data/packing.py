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

from queuepretrain.data import images
from queuepretrain.data.clips import is_clip, preview
from queuepretrain.data.pairs import ImageFile, Pairs, held_out
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.shards import MANIFEST
from queuepretrain.errors import ImageError, UserError

HELD_OUT_SHARE = 0.05
JPEG_QUALITY = 92


def write_shards(pairs: Pairs, folder: Path, size: int, shard_size: int, skips: Skips) -> list[dict[str, Any]]:
    """The images that training would hold out go into a last shard of their own, with all their captions."""
    from webdataset import TarWriter

    order = np.random.default_rng(0).permutation(len(pairs))
    held = held_out(len(pairs.images), HELD_OUT_SHARE)[pairs.rows[order, 0]]
    groups = [(rows, False) for rows in np.array_split(order[~held], -(-int((~held).sum()) // shard_size))]
    entries: list[dict[str, Any]] = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for rows, is_held in groups + [(order[held], True)] * bool(held.any()):
            path, written = folder / f"{len(entries):06}.tar", 0
            encoded = pool.map(lambda image: _encode(pairs.images[image], size), pairs.rows[rows, 0])
            with path.open("wb") as file, TarWriter(file, format=tarfile.USTAR_FORMAT, mtime=0) as shard:
                for row, image in zip(rows, encoded, strict=True):
                    if isinstance(image, ImageError):
                        skips.add_all([str(image)])
                    else:
                        shard.write({"__key__": f"{row:010}", **image, "txt": pairs.texts[pairs.rows[row, 1]]})
                        written += 1
            entries.append({"name": path.name, "samples": written, "bytes": path.stat().st_size, "held_out": is_held})
    (folder / MANIFEST).write_text(json.dumps({"format_version": 1, "shards": entries}, indent=1))
    return entries


def _encode(source: ImageFile, size: int) -> dict[str, bytes] | ImageError:
    """A video, or a JPEG or PNG that is small enough, keeps its bytes."""
    if os.path.isdir(str(source)):
        raise UserError(f"{source} is a folder of frames, which a shard cannot hold: save it as a video file")
    try:
        image, suffix = preview(source, size + 1), os.path.splitext(str(source))[1][1:].lower()
        if is_clip(source) or (min(image.size) <= size and suffix in ("jpg", "jpeg", "png")):
            with images.open_bytes(source) as file:
                return {suffix: file.read()}
    except ImageError as error:
        return error
    scale, file = min(1, size / min(image.size)), io.BytesIO()
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    image.save(file, "jpeg", quality=JPEG_QUALITY)
    return {"jpg": file.getvalue()}
