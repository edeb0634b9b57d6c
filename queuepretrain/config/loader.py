"""Presets, YAML files and overrides, merged and checked against the schema."""

import difflib
import os
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeGuard, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from queuepretrain.config.yaml_text import check_yaml_limits, limit_depth, parse_yaml
from queuepretrain.errors import UserError

Settings = dict[str, Any]  # flat, with dotted keys

LENGTH_KEYS = {"train.steps", "train.epochs"}
NOTHING = {"", "~", "null", "none"}


def preset_names() -> list[str]:
    files = resources.files("queuepretrain.presets").iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Settings:
    limit_depth(prefix.count("."), prefix)
    flat: Settings = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def parse_overrides(words: Iterable[str]) -> Settings:
    overrides: Settings = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key:
            raise UserError(f"'{word}' is not a setting: write key=value, with no spaces around the =")
        overrides[key] = parse_yaml(value, key) if ".options" in key else value
    return overrides


def merge(base: Settings, overrides: Mapping[str, Any]) -> Settings:
    changes = {key: None if _is_nothing(value) else value for key, value in flatten(overrides).items()}
    lengths = [key for key in LENGTH_KEYS if changes.get(key) is not None]
    if len(lengths) > 1:
        raise UserError("set train.steps or train.epochs, not both")
    dropped = set(LENGTH_KEYS) if lengths else set()
    for tower in ("image", "text"):  # one architecture's options mean nothing to another
        if changes.get(f"{tower}.model", base.get(f"{tower}.model")) != base.get(f"{tower}.model"):
            dropped |= {key for key in base if key.startswith(f"{tower}.options.")}
    return {key: value for key, value in base.items() if key not in dropped} | changes


def read_settings(source: str | os.PathLike[str] | None) -> Settings:
    """A preset by name, or a YAML file, which may build on a preset with `preset: NAME`."""
    tree = _read_tree(source)
    preset = tree.pop("preset", None)
    if preset is not None and preset not in preset_names():
        raise UserError(f"{source}: unknown preset '{preset}' ({', '.join(preset_names())})")
    return merge(read_settings(preset) if preset else {}, tree)


def own_settings(source: str | os.PathLike[str] | None) -> Settings:
    """Those that a user wrote, and no preset's."""
    return {} if str(source) in preset_names() else flatten(_read_tree(source))


def _read_tree(source: str | os.PathLike[str] | None) -> dict[str, Any]:
    if source is None:
        return {}
    if str(source) in preset_names():
        text = (resources.files("queuepretrain.presets") / f"{source}.yaml").read_text(encoding="utf-8")
    elif Path(source).is_file():
        try:
            text = Path(source).read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise UserError(f"{source} is not UTF-8: save it as UTF-8") from error
    else:
        raise UserError(f"'{source}' is neither a YAML file nor a preset ({', '.join(preset_names())})")
    tree = parse_yaml(text, source) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{source} must hold settings as 'key: value' lines")
    return tree


def validate[Schema: BaseModel](schema: type[Schema], settings: Settings) -> Schema:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        if value is None and key in schema.model_fields:  # an empty section
            continue
        *parents, leaf = key.split(".")
        _check_value(key, value, len(parents))
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
            if not isinstance(branch, dict):
                raise UserError(f"{key}: '{parent}' was given both a value and settings of its own")
        branch[leaf] = value
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UserError(_explain(error, schema, settings)) from None


def load_config[Schema: BaseModel](
    schema: type[Schema], source: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> Schema:
    return validate(schema, merge(read_settings(source), overrides))


def to_yaml(config: BaseModel) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def setting_fields(schema: type[BaseModel], prefix: str = "") -> dict[str, FieldInfo]:
    """By dotted key. NAME stands for a name that the user chooses, as in `data.sources.NAME.path`."""
    fields: dict[str, FieldInfo] = {}
    for name, field in schema.model_fields.items():
        annotation = field.annotation
        if _is_section(annotation):
            fields |= setting_fields(annotation, f"{prefix}{name}.")
        elif get_origin(annotation) is dict and _is_section(entry := get_args(annotation)[1]):
            fields |= setting_fields(entry, f"{prefix}{name}.NAME.")
        else:
            fields[prefix + name] = field
    return fields


def unknown_setting(key: str, schema: type[BaseModel]) -> str:
    known = list(setting_fields(schema))
    close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
    return f"unknown setting {key}" + (f": did you mean {' or '.join(close)}?" if close else "")


def _is_section(annotation: object) -> TypeGuard[type[BaseModel]]:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _check_value(key: str, value: object, depth: int) -> None:
    """Values also come from Python and from the server's JSON, and the schema reads an option's text as YAML."""
    limit_depth(depth, key)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_value(key, item, depth + 1)
    elif isinstance(value, str) and ".options" in key:
        check_yaml_limits(value, key)


def _is_nothing(value: object) -> bool:
    return isinstance(value, str) and value.lower() in NOTHING


def _explain(error: ValidationError, schema: type[BaseModel], settings: Settings) -> str:
    lines: dict[str, str] = {}
    for problem in error.errors():
        where = ".".join(map(str, problem["loc"]))
        key = next((key for key in settings if f"{where}.".startswith(f"{key}.")), None)
        key = key or next((key for key in settings if key.startswith(f"{where}.")), where)
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            lines[key] = unknown_setting(key, schema)
        elif key in lines:  # another branch of a union
            lines[key] += f", or {message.removeprefix('Input should be ')}"
        elif key in settings:
            lines[key] = f"{key}={settings[key]}: {message}"
        elif problem["type"] == "missing":
            lines[key] = f"{key} is required"
        else:
            lines[key] = f"{key}: {message}" if key else message
    return "\n".join(lines.values())
