"""What sentence-transformers adds to a transformers text model: its pooling and its prefix."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from queuepretrain.config.pretraining import TextConfig
from queuepretrain.models.description import Pooling
from queuepretrain.models.published import tokenizing
from queuepretrain.models.published.hub import hub_file
from queuepretrain.models.published.source import Json, UnsupportedError, read_json, reading

POOLINGS: dict[str, Pooling] = {"mean": "mean", "cls": "first", "max": "max", "lasttoken": "last"}
# E5 needs a prefix that only its card states. `query: ` is the one for short texts and for use as features.
E5_NAME, E5_PREFIX = re.compile(r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?"), "query: "


class SentenceModel(NamedTuple):
    """The defaults are those of a plain transformers model."""

    pooling: Pooling = "mean"
    prefix: str = ""
    lower_case: bool = False

    def normalizers(self) -> list[Json]:
        """For `Tokenizer.with_normalizers`. Inside the tokenizer, a prefix reaches every saved model and export."""
        steps: list[Json] = [{"type": "Prepend", "prepend": self.prefix}] if self.prefix else []
        return [*steps, tokenizing.LOWER_CASE] if self.lower_case else steps


def read_sentence_model(config: TextConfig) -> SentenceModel:
    """Layers after the pooling are left out: the tower's own projection takes their place."""
    name = config.model
    with reading(name):
        listed = _file(name, "modules.json") if config.pretrained else None
        if listed is None:
            return SentenceModel()
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in json.loads(listed.read_bytes())}
        if "Pooling" not in paths:
            raise UnsupportedError(f"it is a sentence-transformers model of {', '.join(paths)}, with no Pooling")
        pooling = _settings(name, f"{paths['Pooling']}/config.json")
        reader, prefix = _settings(name, "sentence_bert_config.json"), _prefix(name)
        if prefix and not pooling.get("include_prompt", True):
            raise UnsupportedError("its pooling leaves out its prompt")
        return SentenceModel(_pooling(pooling), prefix, reader.get("do_lower_case", False))


def _pooling(settings: Json) -> Pooling:
    flagged = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    modes = settings.get("pooling_mode") or [re.sub("^pooling_mode_|_tokens?$", "", key) for key in flagged]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in POOLINGS:
        raise UnsupportedError(f"it pools by '{mode}'")
    return POOLINGS[mode]


def _prefix(name: str) -> str:
    """A caption stands for a query."""
    settings = _settings(name, "config_sentence_transformers.json")
    declared = (settings.get("prompts") or {}).get(settings.get("default_prompt_name") or "query")
    return declared or (E5_PREFIX if E5_NAME.fullmatch(Path(name).name) else "")


def _settings(name: str, file: str) -> Json:
    path = _file(name, file)
    return read_json(path) if path else {}


def _file(name: str, file: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    return hub_file(name, file)
