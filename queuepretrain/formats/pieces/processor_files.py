"""A tower's preprocessing as a transformers image processor."""

import json
from pathlib import Path

from PIL import Image

from queuepretrain.models.description import ImageDescription


def write_image_processor(image: ImageDescription, folder: Path, stem: str, processor: str | None = None) -> None:
    """`stem` begins the name of a class that can resize and crop. `processor` is the class that adds a tokenizer."""
    preprocessing, (height, width) = image.preprocessing, image.size
    high, wide = (round(side * preprocessing.zoom) for side in image.size)
    settings = {
        "image_processor_type": f"{stem}ImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "size": {"shortest_edge": high} if preprocessing.keeps_aspect else {"height": high, "width": wide},
        "resample": int(Image.Resampling[preprocessing.filter.upper()]),
        "do_center_crop": preprocessing.crops,
        "crop_size": {"height": height, "width": width},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": image.mean,
        "image_std": image.std,
    }
    if processor:
        settings["processor_class"] = processor
    (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
