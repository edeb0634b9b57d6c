"""Video files, animated GIFs and folders of frames, as evenly spaced frames."""

import bisect
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from queuepretrain.config.data import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from queuepretrain.config.preprocessing import WHOLE_PICTURE, Preprocessing
from queuepretrain.data import images
from queuepretrain.data.images import ImageSource, load_pixels, reading_errors
from queuepretrain.data.layout.walk import find_images
from queuepretrain.data.refs import open_bytes
from queuepretrain.errors import ImageError
from queuepretrain.extras import require

# FFmpeg goes by content, and a playlist named clip.mp4 would make it open other files and URLs.
CONTAINERS = {"format_whitelist": "mov,matroska,avi"}
SAMPLE = 200
FILES_AT_ONCE = 4096


def is_clip(source: ImageSource) -> bool:
    if isinstance(source, Image.Image):
        return False
    name = str(source).lower()
    if name.endswith(".gif"):
        with reading_errors(source), images.opened(source) as gif:
            return getattr(gif, "is_animated", False)
    return name.endswith(VIDEO_SUFFIXES) or (not name.endswith(IMAGE_SUFFIXES) and _is_folder(source))


def _is_folder(source: ImageSource) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def mostly_clips(sources: Sequence[ImageSource]) -> bool:
    def readable_clip(source: ImageSource) -> bool:
        try:
            return is_clip(source)
        except ImageError:
            return False

    sample = sources[:: max(1, len(sources) // SAMPLE)]
    return 2 * sum(map(readable_clip, sample)) > len(sample)


def load_frames(
    source: ImageSource, size: tuple[int, int], frames: int, preprocessing: Preprocessing = WHOLE_PICTURE
) -> np.ndarray:
    """uint8 [3 * frames, height, width]. A still image is repeated."""
    if not is_clip(source):
        pixels = load_pixels(source, size, preprocessing)
        return np.tile(pixels, (frames, 1, 1)) if frames > 1 else pixels
    return np.concatenate([load_pixels(frame, size, preprocessing) for frame in read_frames(source, frames)])


def preview(source: ImageSource, at_least: int | None = None) -> Image.Image:
    """The image, or a clip's middle frame."""
    return images.open_image(read_frames(source, 1)[0] if is_clip(source) else source, at_least)


def decoding_problems(sources: Sequence[ImageSource]) -> Iterator[str]:
    def problem(source: ImageSource) -> str | None:
        try:
            preview(source, at_least=1)
        except ImageError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(sources), FILES_AT_ONCE):
            yield from filter(None, pool.map(problem, sources[start : start + FILES_AT_ONCE]))


def read_frames(clip: Any, count: int) -> list[ImageSource]:
    """The middle frame of each of `count` equal stretches."""
    with reading_errors(clip):
        if _is_folder(clip):
            return _spread(sorted(find_images(Path(clip)), key=_by_number), count)
        if not str(clip).lower().endswith(".gif"):
            return _decode_video(clip, count)
        with images.opened(clip) as gif:
            frames: list[ImageSource] = []
            for number in _spread(range(gif.n_frames), count):
                gif.seek(number)
                frames.append(gif.copy())
            return frames


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    if not items:
        raise ValueError("it has no frames")
    return [items[(2 * part + 1) * len(items) // (2 * count)] for part in range(count)]


def _by_number(path: Path) -> list[Any]:
    """frame_2 comes before frame_10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", str(path)))]


def _decode_video(clip: Any, count: int) -> list[ImageSource]:
    av = require("av", "video")
    try:
        with open_bytes(clip) as file, av.open(file, container_options=CONTAINERS) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            codec = stream.codec_context
            codec.thread_count = 1  # a loader worker that is forked while FFmpeg has threads hangs as it frees them
            images.check_pixel_count(codec.width, codec.height)
            packets = [(p.pts, p.is_keyframe) for p in container.demux(stream) if p.size and p.pts is not None]
            keys = sorted(time for time, is_key in packets if is_key)
            wanted = _spread(sorted(time for time, _ in packets), count)
            found: dict[int, Image.Image] = {}
            frame = None
            for time in dict.fromkeys(wanted):
                key = keys[max(0, bisect.bisect(keys, time) - 1)] if keys else 0
                if frame is None or key > frame.pts:  # decode only from the nearest key frame
                    container.seek(key, stream=stream)
                    decoded = container.decode(stream)
                frame = next((later for later in decoded if later.pts is not None and later.pts >= time), frame)
                if frame is None:
                    raise ValueError("no frame can be decoded")
                found[time] = frame.to_image(threads=1).rotate(frame.rotation, expand=True)
            return [found[time] for time in wanted]
    except av.FFmpegError as error:
        raise ValueError(f"not a readable video ({error.strerror})") from None
