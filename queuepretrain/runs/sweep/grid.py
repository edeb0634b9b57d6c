"""What a sweep varies, and the name of each cell's folder."""

import csv
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from queuepretrain.config.loader import flatten
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.config.yaml_text import parse_yaml
from queuepretrain.errors import UserError

Vary = str | Sequence[str] | Mapping[str, object]  # "KEY=A,B" words, or a list of values for each key
Value = str | int | float | bool  # a varied setting, as the table shows it

SIZE, METHOD, BATCH, SEED = "queue.size", "queue.method", "train.batch_size", "train.seed"
DEFAULT_SIZES, DEFAULT_SEEDS = (0, 256, 1024, 4096), 3
MAX_VALUE_CHARACTERS, MAX_VARIED_CHARACTERS = 40, 160  # of a folder's name


def read_vary(vary: Vary) -> dict[str, list[object]]:
    """Each key's values. The schema checks them later, in each cell."""
    if isinstance(vary, Mapping):
        given = list(flatten(vary).items())
    else:
        given = [_split_word(word) for word in ([vary] if isinstance(vary, str) else vary)]
    axes: dict[str, list[object]] = {}
    for key, values in given:
        if key in axes:
            raise UserError(f"--vary names {key} twice: give all its values at once, as {key}=A,B")
        if key in ("out", "preset", "resolve"):
            raise UserError(f"a sweep cannot vary {key}")
        if isinstance(values, str):
            values = _split_values(key, values)
        axes[key] = list(values) if isinstance(values, Iterable) else [values]
        if not axes[key] or "" in axes[key]:
            raise UserError(f"--vary {key} has an empty value: write {key}=A,B, with null for an unset one")
    return axes


def _split_word(word: str) -> tuple[str, object]:
    key, equals, values = word.partition("=")
    if not equals or not key.strip():
        raise UserError(f"--vary {word}: write KEY=A,B, such as loss.temperature=0.05,0.1")
    return key.strip(), values


def _split_values(key: str, text: str) -> list[object]:
    """A value with a comma goes in double quotes. Another library's option may also be a list in brackets."""
    if ".options" in key:
        return parse_yaml(f"[{text}]", f"--vary {key}")
    try:
        return [value.strip() for value in next(csv.reader([text], skipinitialspace=True, strict=True))]
    except csv.Error as error:
        raise UserError(f"--vary {key}: its quotes do not pair up ({error})") from None


def shown_value(config: PretrainConfig, key: str, given: object) -> Value:
    """A number or a flag as the schema read it, so that 0.10 and 1e-1 are one cell. Anything else as it was given."""
    typed = flatten(config.model_dump(mode="json")).get(key)
    if isinstance(typed, int | float):
        return typed
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    return json.dumps(given, default=str)


def as_text(value: Value) -> str:
    """As it is typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value)


def varied_part(varied: Mapping[str, Value]) -> str:
    """Of a folder's name. Different values give different names, even where letter case is ignored."""
    words = [f"{_safe(key, MAX_VARIED_CHARACTERS)}={_safe(as_text(varied[key]))}" for key in sorted(varied)]
    part = "-".join(words)
    return part if len(part) <= MAX_VARIED_CHARACTERS else _safe(part, MAX_VARIED_CHARACTERS)


def cell_name(config: PretrainConfig, varied: Mapping[str, Value]) -> str:
    queue = f"{config.queue.method}{config.queue.size}" if config.queue.size else "noqueue"
    parts = [f"batch{config.train.batch_size}", queue, varied_part(varied), f"seed{config.train.seed}"]
    return "-".join(filter(None, parts))


def _safe(text: str, limit: int = MAX_VALUE_CHARACTERS) -> str:
    plain = re.sub(r"[^a-z0-9._-]+", "_", text.lower())[-limit:]  # a path's end says the most
    if plain == text:
        return text
    return f"{plain}+{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}"
