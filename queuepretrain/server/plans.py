"""A client's request as settings that are safe to run: no server path, no URL, and no model but those offered."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.config.loader import Settings, flatten, merge, validate
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.runs.init_settings import follows_init
from queuepretrain.server.limits import Limits, past_limit
from queuepretrain.server.store import JobStore

# A list of what is allowed, so that a setting added later is closed until someone opens it.
OPEN_SECTIONS = ("queue.", "loss.", "caption.", "head.")
OPEN_KEYS = {
    "data": "image_column text_column label_column encoding max_skipped holdout classes ignore_index label_template",
    "data.sources": "weight image_column text_column label_column",
    "image": "freeze lr size height width min_crop flip patch_drop frames pretrained",
    "text": "freeze lr max_tokens dropout word_lr pretrained",
    "clicks": "weight co_click similar_click distance prior_showings min_showings",
    "train": "batch_size steps epochs lr optimizer weight_decay warmup clip seed accelerator precision chunk_size "
    "checkpoint_activations validate_every checkpoint_every log_every memory_gb compile closed_form_pairs layer_decay",
    "": "embed_dim objective task",
}
UPLOADED_FILES = ("data.train", "data.val", "data.image_root", "data.sources.path", "clicks.queries")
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
    preset = None if verb == "finetune" else request.preset or next(iter(presets))
    if preset is not None and preset not in presets:
        raise UserError(f"this server offers the presets {', '.join(presets)}, not '{preset[:50]}'")
    offered = list(presets.values())
    safe = {key: _checked(key, value, offered, store) for key, value in given.items()}
    settings = merge(presets[preset] if preset else {}, safe) | {"out": "run"}
    config = validate(FinetuneConfig if verb == "finetune" else PretrainConfig, settings)
    if (config.train.steps or 0) > limits.steps:  # type: ignore[attr-defined]
        raise past_limit("train.steps is", "steps", limits)
    return {
        "verb": verb,
        "preset": preset,
        "settings": settings,
        "given": given,
        "objective": settings.get("objective"),
    }


def settings_of(plan: dict[str, Any]) -> Settings:
    """What its job runs with. With an `init`, the preset's towers give way to the earlier job's."""
    settings = plan["settings"]
    if plan["verb"] != "pretrain" or not settings.get("init"):
        return settings
    return {key: value for key, value in settings.items() if key in plan["given"] or not follows_init(key)}


def _checked(key: str, value: Any, offered: list[Settings], store: JobStore) -> Any:
    section, _, leaf = key.rpartition(".")
    section = "data.sources" if section.startswith("data.sources.") else section
    if value is None or key.startswith(OPEN_SECTIONS) or leaf in OPEN_KEYS.get(section, "").split():
        return value
    if f"{section}.{leaf}" in UPLOADED_FILES:
        name = os.path.normpath(str(value).replace("\\", "/"))
        if os.path.isabs(name) or ":" in name or ".." in Path(name).parts or name.startswith("~"):
            raise UserError(f"{key}={str(value)[:200]}: name a file within the upload")
        return str(Path("data", name))
    if key == "init":
        if value != "random" and store.get(str(value))["state"] != "finished":
            raise UserError(f"init={value}: that job has not finished")
        return value if value == "random" else f"../{value}/run"
    if key in ("image.model", "text.model") and any(value == preset.get(key) for preset in offered):
        return value
    if section in ("image.options", "text.options") and leaf in LARGEST_OPTIONS:
        if not (str(value).isdecimal() and 0 < int(value) <= LARGEST_OPTIONS[leaf]):
            raise UserError(f"{key} must be a whole number from 1 to {LARGEST_OPTIONS[leaf]}")
        return value
    try:
        validate(PretrainConfig, {key: value})
    except UserError as error:
        if str(error).startswith("unknown setting"):
            raise
    only = ", except to a model of an offered preset" if leaf == "model" else ""
    raise UserError(f"a request cannot set {key}{only}")
