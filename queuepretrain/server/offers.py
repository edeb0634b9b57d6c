"""The presets and the models that a server offers. A request can name no others."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from queuepretrain.config.loader import Settings

TEACHER = "teacher.model"
STARTS = ("init", TEACHER)  # each names a finished job, or a model on offer
TOWERS = ("image.model", "text.model")


class Offer(NamedTuple):
    name: str  # for clients; never a path
    model: str  # as its preset has it
    key: str  # the preset's setting that names it


def offered_models(presets: Mapping[str, Settings]) -> list[Offer]:
    """A folder goes by its own name, and by its preset's as well if another has that name."""
    offers: list[Offer] = []
    for key in (*STARTS, *TOWERS):
        for preset, settings in presets.items():
            model = settings.get(key)
            if not model or any((offer.model, offer.key) == (model, key) for offer in offers):
                continue
            name = Path(model).name if os.path.isabs(model) else model
            is_taken = any(offer.name == name and offer.model != model for offer in offers)
            offers.append(Offer(f"{name} ({preset})" if is_taken else name, model, key))
    return offers


def offers_for(key: str, fine_tunes: bool, presets: Mapping[str, Settings]) -> list[Offer]:
    """The models that a request may give as `key`. Fine-tuning needs only an image encoder."""
    offers = offered_models(presets)
    if key == TEACHER:
        return [offer for offer in offers if offer.key in STARTS]
    if key != "init" or not fine_tunes:
        return [offer for offer in offers if offer.key == key]
    encoders = {settings.get("image.model") for settings in presets.values() if is_pretrained(settings)}
    return [offer for offer in offers if offer.model in encoders] + [offer for offer in offers if offer.key in STARTS]


def is_pretrained(settings: Settings) -> bool:
    return str(settings.get("image.pretrained")).lower() not in ("false", "no", "off", "0")
