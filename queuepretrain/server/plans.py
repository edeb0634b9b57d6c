"""A client's request as settings that are safe to run: no server path, no URL, and no model but those offered."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from queuepretrain.config.access import Access, access_of
from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.config.loader import Settings, flatten, merge, setting_fields, unknown_setting, validate
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.runs.init_settings import follows_init
from queuepretrain.server.limits import Limits, past_limit
from queuepretrain.server.store import JobStore

FEATURES = "features"  # in a job's folder, while it runs
MODELS = ("init", "image.model", "text.model")
TOWER_OPTIONS = ("image.options", "text.options")
LARGEST_OPTIONS = {
    "depth": 48, "embed_dim": 2048, "num_heads": 32,
    "num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "intermediate_size": 8192,
}  # fmt: skip


class JobRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    upload: str = Field(pattern=r"^[0-9a-f]{16}$")
    """From `POST /api/uploads`."""
    name: str = Field(default="", max_length=200)
    preset: str | None = None
    """One that the server offers; default: its first. Not for fine-tuning."""
    settings: dict[str, Any] = {}
    """As on the command line. `data.train` and `data.val` are paths within the upload, and `init` is a job's id."""


def plan_job(request: JobRequest, presets: dict[str, Settings], store: JobStore, limits: Limits) -> dict[str, Any]:
    """The job's verb and settings. Paths are relative to its folder, so that the server's folder can move."""
    given = flatten(request.settings)
    verb = "finetune" if given.get("task") else "pretrain"
    schema = FinetuneConfig if verb == "finetune" else PretrainConfig
    preset = None if verb == "finetune" else request.preset or next(iter(presets))
    if preset is not None and preset not in presets:
        raise UserError(f"this server offers the presets {', '.join(presets)}, not '{preset[:50]}'")
    base, offered = presets[preset] if preset else {}, list(presets.values())
    safe = {key: _checked(key, value, schema, offered, store) for key, value in merge({}, given).items()}
    settings = merge(base, safe) | {"out": "run"}
    if settings.get("objective") == "adapt":
        settings["cache.folder"] = FEATURES
    config = validate(FinetuneConfig, settings) if verb == "finetune" else validate(PretrainConfig, settings)
    if (config.train.steps or 0) > limits.steps:
        raise past_limit("train.steps is", "steps", limits)
    return {
        "verb": verb,
        "preset": preset,
        "settings": settings,
        "given": given,
        "has_presets_init": settings.get("init") == base.get("init"),
        "objective": settings.get("objective"),
    }


def settings_of(plan: dict[str, Any]) -> Settings:
    """What its job runs with. With a request's `init`, the preset's towers give way to that model's."""
    settings = plan["settings"]
    if plan["verb"] != "pretrain" or not settings.get("init") or plan.get("has_presets_init"):
        return settings
    return {key: value for key, value in settings.items() if key in plan["given"] or not follows_init(key)}


def _checked(key: str, value: object, schema: type[BaseModel], offered: list[Settings], store: JobStore) -> object:
    """Refuses all that the schema does not mark as open, but for the models on offer and their sizes."""
    section, _, leaf = key.rpartition(".")
    if section in TOWER_OPTIONS and leaf in LARGEST_OPTIONS:
        if not (str(value).isdecimal() and 0 < int(str(value)) <= LARGEST_OPTIONS[leaf]):
            raise UserError(f"{key} must be a whole number from 1 to {LARGEST_OPTIONS[leaf]}")
        return value
    if key in MODELS and value and any(value == preset.get(key) for preset in offered):
        return value
    if key == "init":
        return _starting_model(value, schema, store)
    field = setting_fields(schema).get(re.sub(r"^data\.sources\.[^.]+", "data.sources.NAME", key))
    if field is None and not key.startswith(TOWER_OPTIONS):
        raise UserError(unknown_setting(key, schema))
    match access_of(field) if field else Access.CLOSED:
        case Access.OPEN:
            return value
        case Access.UPLOADED:
            return None if value is None else _within_upload(key, str(value))
    only = ", except to a model of an offered preset" if key in MODELS else ""
    raise UserError(f"a request cannot set {key}{only}")


def _starting_model(init: object, schema: type[BaseModel], store: JobStore) -> object:
    if init is None or (init == "random" and schema is FinetuneConfig):
        return init
    if not re.fullmatch(r"[0-9a-f]+", str(init)):
        raise UserError("init must be the id of a finished job, or the init of an offered preset")
    if store.get(str(init))["state"] != "finished":
        raise UserError(f"init={init}: that job has not finished")
    return f"../{init}/run"


def _within_upload(key: str, path: str) -> str:
    name = os.path.normpath(path.replace("\\", "/"))
    if os.path.isabs(name) or ":" in name or ".." in Path(name).parts or name.startswith("~"):
        raise UserError(f"{key}={path[:200]}: name a file within the upload")
    return str(Path("data", name))
