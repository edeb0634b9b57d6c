"""A published tokenizer as the files of one of ours, with its library's cleaning written into its normalizer."""

import json
import re
import string
from pathlib import Path

from queuepretrain.models.published.source import Json, UnsupportedError, read_json

LOWER_CASE: Json = {"type": "Lowercase"}


def replacing(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


NO_PUNCTUATION = replacing(f"[{re.escape(string.punctuation)}]", "")
SINGLE_SPACES: list[Json] = [replacing(r"\s+", " "), {"type": "Strip", "strip_left": True, "strip_right": True}]


def stored_tokenizer(folder: Path) -> tuple[Json, dict[str, str]]:
    """Its definition and its special tokens by role."""
    if not (folder / "tokenizer.json").is_file():
        raise UnsupportedError("it has no tokenizer.json")
    special = {}
    for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        for role, token in (read_json(path) if path.is_file() else {}).items():
            content = token.get("content") if isinstance(token, dict) else token
            if role.endswith("_token") and isinstance(content, str):
                special[role] = content
    return read_json(folder / "tokenizer.json"), special


def tokenizer_files(
    definition: Json, special: dict[str, str], cleaning: list[Json], pad_to: int | None, repairs: bool = False
) -> dict[str, str]:
    """As `Tokenizer.from_files` takes them. `cleaning` runs ahead of the tokenizer's own normalizer."""
    own = definition.get("normalizer")
    own_steps = [] if own is None else own.get("normalizers", [own])
    if own_steps[: len(cleaning)] != cleaning:  # an export of ours has it already
        definition = definition | {"normalizer": {"type": "Sequence", "normalizers": cleaning + own_steps}}
    return {
        "tokenizer.json": json.dumps(definition | {"padding": None, "truncation": None}, ensure_ascii=False),
        "special_tokens_map.json": json.dumps(special),
        "tokenizing.json": json.dumps({"pad_to": pad_to, "repairs": repairs}),
    }
