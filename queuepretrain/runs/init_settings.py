"""The settings that `init` decides. A run's config states them as they are, and a typed one that differs is refused."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from queuepretrain.config.loader import Settings, flatten, validate
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.models.description import CoCaDescription, DualEncoderDescription
from queuepretrain.training.run import Run

KEPT_UNLESS_TYPED = ("image.size", "text.max_tokens")
FIXED = ("embed_dim", "image.model", "image.pretrained", "text.model", "text.pretrained")
OPTIONS = ("image.options", "text.options")


def follows_init(key: str) -> bool:
    """Whether a preset's value for `key` gives way to `init`'s."""
    return key in KEPT_UNLESS_TYPED + FIXED or key.startswith(OPTIONS)


def with_init(config: PretrainConfig, typed: set[str]) -> PretrainConfig:
    """`typed` are the keys that the user gave, as against a preset's."""
    from queuepretrain.models.folder import ModelFolder

    assert config.init
    described = ModelFolder(config.init).description
    if not isinstance(described, DualEncoderDescription):
        raise UserError(f"init={config.init} is a {described.task} model: this needs a pretraining run")
    given, earlier = flatten(config.model_dump()), _settings_of_run(config.init)
    facts = _facts(described, str(config.init))
    checked = (
        facts | flatten(described.text.config, "text.options.") | flatten(described.image.options, "image.options.")
    )
    for key in sorted(typed & given.keys() - set(KEPT_UNLESS_TYPED)):
        is_decided = key in checked or key.startswith(OPTIONS)
        # The settings that made `init` describe it too, so one file can serve both runs.
        if is_decided and given[key] not in (checked.get(key), earlier.get(key, checked.get(key))):
            has = f"has {key}={checked[key]}" if key in checked else "decides the architecture"
            raise UserError(f"{key}={given[key]} cannot apply: init={config.init} {has}. Leave out one of the two")
    facts |= {key: given[key] for key in KEPT_UNLESS_TYPED if key in typed}
    if config.objective != "coca":
        facts = {key: value for key, value in facts.items() if not key.startswith("caption.")}
    return validate(PretrainConfig, {key: value for key, value in given.items() if not follows_init(key)} | facts)


def _facts(described: DualEncoderDescription, init: str) -> Settings:
    image, text = described.image, described.text
    facts: Settings = {
        "embed_dim": described.embed_dim,
        "image.model": image.base or image.architecture,
        "image.pretrained": True,
        "image.size": image.size[0],
        "text.model": text.base or init,
        "text.pretrained": True,
        "text.max_tokens": text.max_tokens,
    }
    facts |= flatten({key: value for key, value in image.options.items() if key != "img_size"}, "image.options.")
    if isinstance(described, CoCaDescription):
        facts |= {"caption.layers": described.caption.layers, "caption.pooler": "patches"}
        if image.queries:
            facts |= {"caption.pooler": "attention", "caption.queries": image.queries}
    return facts


def _settings_of_run(init: Path | str) -> dict[str, Any]:
    with suppress(OSError):
        return Run(Path(init)).started_with()["settings"]
    return {}
