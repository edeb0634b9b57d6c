"""A client's request as settings that are safe to run: no server path, no URL, and no model but those offered."""

import posixpath
import re
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from queuepretrain.config.access import Access, access_of
from queuepretrain.config.finetuning import AnnotatedDataConfig, FinetuneConfig
from queuepretrain.config.loader import Settings, flatten, merge, setting_fields, unknown_setting, validate
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.runs.init_settings import follows_init
from queuepretrain.server.limits import Limits, past_limit
from queuepretrain.server.offers import STARTS, TEACHER, TOWERS, offers_for
from queuepretrain.server.store import FEATURES, JobStore, stored_name

MODELS = (*STARTS, *TOWERS)
TOWER_OPTIONS = ("image.options", "text.options")
LARGEST_OPTIONS = {
    "depth": 48, "embed_dim": 2048, "num_heads": 32,
    "num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "intermediate_size": 8192,
}  # fmt: skip


class JobRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    upload: str = Field(pattern=r"^[0-9a-f]{16}$", examples=["UPLOAD"])
    """From `POST /api/uploads`."""
    name: str = Field(default="", max_length=200)
    """Shown in the list of jobs."""
    preset: str | None = Field(default=None, examples=["tiny"])
    """One that the server offers; default: its first. Not for fine-tuning."""
    settings: dict[str, Any] = Field(default={}, examples=[{"train.epochs": 3}])
    """`data.train` and `data.val` are paths within the upload. `init` and `teacher.model` are a finished job's id, or
    a model on offer. `task` makes it a fine-tuning job."""
    evaluate: bool = False
    """Write the evaluation report as soon as training ends, and not when it is first asked for."""


def plan_job(request: JobRequest, presets: dict[str, Settings], store: JobStore, limits: Limits) -> dict[str, Any]:
    """The job's verb and settings. Paths are relative to its folder, so that the server's folder can move."""
    given = flatten(request.settings)
    verb = "finetune" if given.get("task") else "pretrain"
    schema = FinetuneConfig if verb == "finetune" else PretrainConfig
    preset = None if verb == "finetune" else request.preset or next(iter(presets))
    if preset is not None and preset not in presets:
        raise UserError(f"this server offers the presets {', '.join(presets)}, not '{preset[:50]}'")
    base, safe = presets[preset] if preset else {}, {}
    for key, value in merge({}, given).items():
        safe[key] = _model(key, value, schema, presets, store) if key in MODELS else _checked(key, value, schema)
    settings = merge(base, safe) | {"out": "run"}
    if settings.get("objective") == "adapt" or settings.get(TEACHER):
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
        "name": request.name,
        "evaluate": request.evaluate,
    }


def settings_of(plan: dict[str, Any]) -> Settings:
    """What its job runs with. With a request's `init`, the preset's towers give way to that model's."""
    settings = plan["settings"]
    if plan["verb"] != "pretrain" or not settings.get("init") or plan.get("has_presets_init"):
        return settings
    return {key: value for key, value in settings.items() if key in plan["given"] or not follows_init(key)}


def reading_settings(given: dict[str, Any]) -> Settings:
    """The `data` settings with which to read an upload, before there is a plan."""
    safe = {}
    for key, value in merge({}, given).items():
        if not key.startswith("data."):
            raise UserError(f"{key[:100]} has no bearing on how data is read")
        is_annotated = key in setting_fields(AnnotatedDataConfig, "data.")
        safe[key] = _checked(key, value, FinetuneConfig if is_annotated else PretrainConfig)
    return safe


def job_named(model: object) -> str | None:
    """The id of the job that a planned `init` or teacher is."""
    match = re.fullmatch(r"\.\./([0-9a-f]+)/run", str(model))
    return match[1] if match else None


def _checked(key: str, value: object, schema: type[BaseModel]) -> object:
    """Refuses all that the schema does not mark as open, but for the towers' sizes."""
    section, _, leaf = key.rpartition(".")
    if section in TOWER_OPTIONS and leaf in LARGEST_OPTIONS:
        if not (str(value).isdecimal() and 0 < int(str(value)) <= LARGEST_OPTIONS[leaf]):
            raise UserError(f"{key} must be a whole number from 1 to {LARGEST_OPTIONS[leaf]}")
        return value
    field = setting_fields(schema).get(re.sub(r"^data\.sources\.[^.]+", "data.sources.NAME", key))
    if field is None and not key.startswith(TOWER_OPTIONS):
        raise UserError(unknown_setting(key, schema))
    match access_of(field) if field else Access.CLOSED:
        case Access.OPEN:
            return value
        case Access.UPLOADED:
            return None if value is None else _within_upload(key, str(value))
    raise UserError(f"a request cannot set {key}")


def _model(key: str, name: object, schema: type[BaseModel], presets: dict[str, Settings], store: JobStore) -> object:
    fine_tunes = schema is FinetuneConfig
    for offer in offers_for(key, fine_tunes, presets):
        if name in (offer.name, offer.model):
            return offer.model
    if key in TOWERS:
        raise UserError(f"a request cannot set {key}, except to a model of an offered preset")
    if name is None or (name == "random" and fine_tunes):
        return name
    if not re.fullmatch(r"[0-9a-f]+", str(name)):
        raise UserError(f"{key} must be the id of a finished job, or a model that this server offers")
    if store.get(str(name))["state"] != "finished":
        raise UserError(f"{key}={name}: that job has not finished")
    return f"../{name}/run"


def _within_upload(key: str, path: str) -> str:
    name = posixpath.normpath(path.replace("\\", "/"))
    if name.startswith(("/", "~")) or ":" in name or ".." in name.split("/"):
        raise UserError(f"{key}={path[:200]}: name a file within the upload")
    return posixpath.normpath(posixpath.join("data", *map(stored_name, name.split("/"))))
