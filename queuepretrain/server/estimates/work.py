"""The arithmetic that a job needs, in floating-point operations, from its settings alone. Nothing is downloaded."""

import json
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from queuepretrain.commands.finetune import derive_finetuning_length
from queuepretrain.config.derived import derive_length
from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.config.loader import Settings, validate
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.models.description import Description
from queuepretrain.server.offers import TEACHER
from queuepretrain.tasks.choice import task_named
from queuepretrain.tasks.spatial import LONGEST_LONG_SIDE, SHORTEST_LONG_SIDE

# A model that is not on this machine yet is taken to be of base size, as most published ones are.
BASE_PATCH, BASE_SIDE, BASE_WIDTH, BASE_LAYERS = 16, 224, 768, 12
TRAINING = 3  # a forward and a backward pass, in forward passes
USUAL_WORDS, TOKENS_A_WORD = 12, 1.3
GUARD_PHRASES = 1024
DENSE_HEAD = 1.5  # an encoder with a detector's or a segmenter's head, in encoders
WEIGHT_FILES = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")


class Work(NamedTuple):
    steps: int
    a_step: float
    once: float  # encoding the data before the first step
    downloads: bool


def work_of(settings: Settings, facts: dict[str, Any]) -> Work:
    """`settings` name models by absolute path or by hub name. `facts` are those of reading the data."""
    return (_finetuning if settings.get("task") else _pretraining)(settings, facts)


def block_operations(width: int, tokens: float) -> float:
    """Of one transformer block's forward pass."""
    return tokens * (24 * width**2 + 4 * width * tokens)


def _pretraining(settings: Settings, facts: dict[str, Any]) -> Work:
    config, samples = validate(PretrainConfig, settings), facts["samples"]
    derive_length(config.train, samples)
    tokens = min(config.text.max_tokens, 2 + TOKENS_A_WORD * facts.get("words", USUAL_WORDS))
    if config.init:
        image, text = _of_model(str(config.init), tokens)
        fetched = [str(config.init)]
    else:
        side = config.image.size
        image = _image_operations(config.image.model, json.dumps(config.image.options), (side, side))
        text = _text_operations(_text_config(config.text.model) | config.text.options, tokens)
        fetched = [tower.model for tower in (config.image, config.text) if tower.pretrained]
    has_texts = facts.get("kind") != "images"
    images = (facts.get("images") or samples) + (facts.get("val_images") or 0)
    a_sample, once = 0.0, 0.0
    for tower, cost, count in ((config.image, image, images), (config.text, text * has_texts, samples)):
        if config.objective == "adapt" and config.adapt.blocks != "all":
            a_sample += TRAINING * cost * config.adapt.blocks / BASE_LAYERS
            once += cost * count
        elif tower.freeze == "all":
            once += cost * count
        else:
            a_sample += TRAINING * cost
            once += cost * min(count, config.train.closed_form_pairs) * (len(fetched) == 2)
    if config.objective == "adapt" and config.adapt.guard:
        once += text * GUARD_PHRASES
    if config.objective == "clicks":  # two linked images beside each pair
        a_sample += 2 * TRAINING * image
    if teacher := settings.get(TEACHER):
        taught_image, taught_text = _of_model(teacher, tokens)
        views = config.teacher.crops if config.image.is_augmented else 1
        once += taught_image * images * views + taught_text * samples * has_texts
        fetched.append(teacher)
    downloads = not all(map(_is_here, fetched))
    return Work(config.train.steps or 0, a_sample * config.train.total_batch, once, downloads)


def _finetuning(settings: Settings, facts: dict[str, Any]) -> Work:
    batch = task_named(settings["task"]).defaults.batch_size
    config = validate(FinetuneConfig, {"train.batch_size": batch} | settings)
    derive_finetuning_length(config, facts["an_epoch"])
    architecture, options, size = config.init, config.image.options, (BASE_SIDE, BASE_SIDE)
    if config.init == "random":
        architecture = config.image.model
    elif described := _description(config.init):
        architecture, options, size = described.image.architecture, described.image.options, described.image.size
    if typical := facts.get("size"):
        scale = min(max(*typical, SHORTEST_LONG_SIDE), LONGEST_LONG_SIDE) / max(typical)
        size = (round(typical[1] * scale), round(typical[0] * scale))
    cost = _image_operations(architecture, json.dumps(options), config.image.typed_size or size)
    cost *= (1 if config.image.freeze == "all" else TRAINING) * (DENSE_HEAD if typical else 1)
    downloads = config.init != "random" and not _is_here(config.init)
    return Work(config.train.steps or 0, cost * config.train.total_batch, 0, downloads)


def _of_model(name: str, tokens: float) -> tuple[float, float]:
    """For one image and for one text."""
    described = _description(name)
    if described is None:
        return _image_operations(name, "{}", (BASE_SIDE, BASE_SIDE)), _text_operations({}, tokens)
    image, text = described.image, described.text.config if described.text else {}
    return _image_operations(image.architecture, json.dumps(image.options), image.size), _text_operations(text, tokens)


def _description(name: str) -> Description | None:
    from queuepretrain.models.folder import ModelFolder

    with suppress(UserError):
        return ModelFolder(name).description if _is_here(name) and ("/" in name or os.path.isabs(name)) else None
    return None


def _is_here(name: str) -> bool:
    return os.path.isdir(name) or any(_cached(name if "/" in name else f"timm/{name}", file) for file in WEIGHT_FILES)


def _cached(name: str, file: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not a hub name
        return found if isinstance(found := try_to_load_from_cache(name, file), str) else None
    return None


def _text_config(name: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads(Path(_cached(name, "config.json") or Path(name, "config.json")).read_bytes())
    return {}


def _text_operations(config: dict[str, Any], tokens: float) -> float:
    width, layers = config.get("hidden_size", BASE_WIDTH), config.get("num_hidden_layers", BASE_LAYERS)
    return layers * block_operations(width, tokens)


@lru_cache(maxsize=256)
def _image_operations(architecture: str, options: str, size: tuple[int, int]) -> float:
    from queuepretrain.server.estimates.counting import counted_operations

    unknown = BASE_LAYERS * block_operations(BASE_WIDTH, size[0] * size[1] / BASE_PATCH**2)
    return counted_operations(architecture, json.loads(options), size) or unknown
