"""The last step for an export that has reached the machine where it will be used. No torch."""

import json
import logging
from pathlib import Path

log = logging.getLogger(__name__)

OPEN_CLIP_CONFIG = "open_clip_config.json"


def fit_to_place(folder: Path, place: Path) -> None:
    """Let the export in `folder`, which is about to become `place`, open there by its library's usual call.

    Only open_clip needs this, and only with no hub: it takes a hub name or a path for the text tower's config, and
    has no way to say "beside this file".
    """
    path = folder / OPEN_CLIP_CONFIG
    if not path.is_file():
        return
    from huggingface_hub import hf_hub_download

    config = json.loads(path.read_bytes())
    text = config["model_cfg"]["text_cfg"]
    if "hf_model_name" not in text:
        return
    try:
        hf_hub_download(text["hf_model_name"], "config.json")
    except OSError, ValueError:
        text["hf_model_name"] = str(place)
        path.write_text(json.dumps(config, indent=2), encoding="utf-8")
        log.warning("the hub is out of reach, so this export names %s; its README.md shows how to open it moved", place)
