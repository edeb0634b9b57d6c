"""What a finished job's model can be asked, and what each download of it holds. From its description, with no torch."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from queuepretrain.formats.names import FormatName
from queuepretrain.models.description import (
    CoCaDescription,
    DualEncoderDescription,
    FinetunedDescription,
    parse_description,
)
from queuepretrain.tasks.choice import task_named

WHOLE, BOTH = "the whole model", "the image and text encoders"
ENCODER, HEADLESS = "only the image encoder", "only the image encoder, without the trained head"


@lru_cache(maxsize=4096)
def abilities_of(model: Path) -> dict[str, Any]:
    described = parse_description(json.loads((model / "model.json").read_bytes()))
    if isinstance(described, FinetunedDescription):
        min_score = task_named(described.task).min_score(described)
        return {"can": [described.task], "formats": _tuned_formats(described), "min_score": min_score}
    can = ["embed", "search_by_image"] + ([] if described.images_only else ["search_by_text", "label"])
    can += ["caption"] if isinstance(described, CoCaDescription) else []
    return {"can": can, "formats": _pretrained_formats(described), "min_score": None}


def _pretrained_formats(described: DualEncoderDescription) -> dict[FormatName, str]:
    if isinstance(described, CoCaDescription):
        return {"model": WHOLE, "onnx": f"{BOTH}, without the captioner", "timm": ENCODER, "transformers": ENCODER}
    both: tuple[FormatName, ...] = ("onnx", "transformers", "sentence_transformers", "open_clip")
    return {"model": WHOLE, **dict.fromkeys(both, BOTH), "timm": ENCODER}


def _tuned_formats(described: FinetunedDescription) -> dict[FormatName, str]:
    is_classifier = described.task in ("classification", "multilabel")
    keeps_head = is_classifier and described.pooler == "encoder" and described.image.frames == 1
    return {"model": WHOLE, "onnx": WHOLE, "timm": WHOLE if keeps_head else HEADLESS, "transformers": HEADLESS}
