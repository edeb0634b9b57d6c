"""The fine-tuning settings that `init` decides. A run's config states them as they are, or they are refused."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from queuepretrain.config.finetuning import DEFAULT_ENCODER, FinetuneConfig
from queuepretrain.errors import UserError

# Where each kind of folder that `init` may name records its timm architecture.
ARCHITECTURE_KEYS = {
    "model.json": ("image", "architecture"),
    "model/model.json": ("image", "architecture"),
    "open_clip_config.json": ("model_cfg", "vision_cfg", "timm_model_name"),
    "image/config.json": ("architecture",),
    "config.json": ("architecture",),
}


def follow_init(config: FinetuneConfig, typed: Collection[str]) -> None:
    """In place. `typed` are the keys given with the command, as against those of a YAML file."""
    if config.init == "random":
        if "layer_decay" not in config.train.model_fields_set:
            config.train.layer_decay = 1.0  # no layer has anything to preserve
        return
    architecture, wanted = _architecture_of(config.init), config.image.model
    # An earlier version wrote the default into every run's config.yaml, whatever ran.
    is_asked = "image.model" in typed or wanted != DEFAULT_ENCODER
    if is_asked and wanted not in (architecture, config.init):
        raise UserError(
            f"image.model={wanted} cannot apply: init={config.init} decides the architecture ({architecture}). "
            f"Leave it out, or set init={wanted}"
        )
    config.image.model = architecture


def _architecture_of(init: str) -> str:
    """A published model's name stands for it."""
    for name, keys in ARCHITECTURE_KEYS.items():
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            value = json.loads(Path(init, name).read_bytes())
            for key in keys:
                value = value[key]
            return str(value)
    return init
