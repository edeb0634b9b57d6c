"""What a transformers image processor does to a picture, from its JSON."""

from pathlib import Path

from queuepretrain.config.preprocessing import Filter, Preprocessing
from queuepretrain.models.published.open_clip import OPENAI_MEAN, OPENAI_STD
from queuepretrain.models.published.source import Json, UnsupportedError, read_json

FILTERS: dict[int, Filter] = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
HALF = [0.5, 0.5, 0.5]
_SQUASHED: Json = {"size": 224, "crop_size": 224, "do_center_crop": False, "resample": 3}
_SQUASHED |= {"image_mean": HALF, "image_std": HALF, "is_square": True}
_CROPPED = _SQUASHED | {"do_center_crop": True, "image_mean": OPENAI_MEAN, "image_std": OPENAI_STD, "is_square": False}
# What each class assumes where its file is silent. `is_square`: whether a bare size is both sides or the shorter.
DEFAULTS: dict[str, Json] = {
    "CLIP": _CROPPED,
    "Bit": _CROPPED,
    "Siglip": _SQUASHED,
    "ViT": _SQUASHED | {"resample": 2},
    "DeiT": _SQUASHED | {"size": 256, "do_center_crop": True},
}


def read_image_processor(folder: Path) -> Json:
    """The `size`, `mean`, `std` and `preprocessing` of an ImageDescription."""
    stored = _stored(folder)
    name = stored.get("image_processor_type") or stored["feature_extractor_type"]
    family = name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    if family not in DEFAULTS:
        raise UnsupportedError(f"its image processor is a {name}")
    settings = DEFAULTS[family] | {key: value for key, value in stored.items() if value is not None}
    if not settings.get("do_resize", True):
        raise UnsupportedError("its image processor does not resize")
    if settings["resample"] not in FILTERS:
        raise UnsupportedError(f"its image processor has resample={settings['resample']}")
    size = settings["size"]
    keeps_aspect = "shortest_edge" in size if isinstance(size, dict) else not settings["is_square"]
    resized = _side(size)
    side = _side(settings["crop_size"]) if settings["do_center_crop"] else resized
    if side > resized or (keeps_aspect and not settings["do_center_crop"]):
        raise UnsupportedError("its image processor pads, or gives images of many sizes")
    mean, std = [0.0] * 3, [1.0] * 3
    if settings.get("do_normalize", True):
        mean, std = (_by_channel(settings[key]) for key in ("image_mean", "image_std"))
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    preprocessing = Preprocessing(
        keeps_aspect=keeps_aspect,
        zoom=resized / side,
        filter=FILTERS[settings["resample"]],
        resizer="transformers",
        reduced_jpeg=False,
    )
    mean, std = [value / scale for value in mean], [value / scale for value in std]
    return {"size": (side, side), "mean": mean, "std": std, "preprocessing": preprocessing}


def _stored(folder: Path) -> Json:
    nested, alone = folder / "processor_config.json", folder / "preprocessor_config.json"
    processor = read_json(nested) if nested.is_file() else {}
    if "image_processor" in processor:
        return processor["image_processor"]
    if not alone.is_file():
        raise UnsupportedError(f"it has no {alone.name} to say how its images are prepared")
    return read_json(alone)


def _side(size: int | Json) -> int:
    sides = {value for value in size.values() if value} if isinstance(size, dict) else {size}
    if len(sides) != 1:
        raise UnsupportedError(f"its image size of {size} is not square")
    return sides.pop()


def _by_channel(value: float | list[float]) -> list[float]:
    return value if isinstance(value, list) else [value] * 3
