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


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "spiece.model", "merges.txt"))


def stored_tokenizer(folder: Path) -> tuple[Json, dict[str, str]]:
    """Its definition and its special tokens by role."""
    if not has_vocabulary(folder):
        raise UnsupportedError("it has no tokenizer files")
    special = {}
    for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        for role, token in (read_json(path) if path.is_file() else {}).items():
            content = token.get("content") if isinstance(token, dict) else token
            if role.endswith("_token") and isinstance(content, str):
                special[role] = content
    if (folder / "tokenizer.json").is_file():
        return read_json(folder / "tokenizer.json"), special
    if (folder / "spiece.model").is_file():
        return _from_sentencepiece(folder / "spiece.model", special["eos_token"]), special
    from transformers import CLIPTokenizer

    return json.loads(CLIPTokenizer.from_pretrained(folder).backend_tokenizer.to_str()), special


def _from_sentencepiece(path: Path, end: str) -> Json:
    """transformers saves SigLIP's tokenizer in this form alone, and has no converter for it."""
    from google.protobuf.message import DecodeError
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
    from transformers.utils.sentencepiece_model_pb2_new import ModelProto

    try:
        stored = ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise ValueError(f"{path.name}: {error}") from None
    pieces = [(piece.piece, piece.score) for piece in stored.pieces]
    tokenizer = Tokenizer(models.Unigram(pieces, stored.trainer_spec.unk_id, stored.trainer_spec.byte_fallback))
    character_map = stored.normalizer_spec.precompiled_charsmap
    steps = [normalizers.Precompiled(character_map)] if character_map else []
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(Regex(" {2,}"), " ")])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens([end])
    ending = [(end, tokenizer.token_to_id(end))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {end}", special_tokens=ending)
    return json.loads(tokenizer.to_str())


def tokenizer_files(
    definition: Json, special: dict[str, str], cleaning: list[Json], pad_to: int | None, repairs: bool = False
) -> dict[str, str]:
    """As `Tokenizer.from_files` takes them. `cleaning` runs ahead of the tokenizer's own normalizer."""
    steps = [*cleaning, definition["normalizer"]] if definition.get("normalizer") else cleaning
    definition = definition | {"normalizer": {"type": "Sequence", "normalizers": steps}}
    return {
        "tokenizer.json": json.dumps(definition | {"padding": None, "truncation": None}, ensure_ascii=False),
        "special_tokens_map.json": json.dumps(special),
        "tokenizing.json": json.dumps({"pad_to": pad_to, "repairs": repairs}),
    }
