"""A tokenizer for an export, which gives our tokens in `tokenizers` alone and in transformers."""

import json
from pathlib import Path

import tokenizers

from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import UserError
from queuepretrain.formats.pieces.probes import probe_texts
from queuepretrain.models.published.tokenizing import replacing

# No tokenizer file can run ftfy. These are the repairs that ordinary titles need.
COMMON_REPAIRS = [replacing("&amp;", "&"), replacing("[\u02bc\u2018-\u201b]", "'"), replacing("[\u201c-\u201f]", '"')]


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """One that pads to a fixed length gives no mask, since its model reads the padding."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if tokenizer.repairs:
        tokenizer = tokenizer.with_normalizers(COMMON_REPAIRS)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.definition),
        model_max_length=tokenizer.max_tokens,
        model_input_names=["input_ids"] if tokenizer.pad_to else ["input_ids", "attention_mask"],
        split_special_tokens=True,
        **tokenizer.special_tokens,
    ).save_pretrained(folder)
    path = folder / "tokenizer.json"
    path.write_text(_self_sufficient(path, tokenizer), encoding="utf-8")

    texts = probe_texts(tokenizer.max_tokens)
    ours = tokenizer(texts).tokens.tolist()
    alone = [encoding.ids for encoding in tokenizers.Tokenizer.from_file(str(path)).encode_batch(texts)]
    padding = "max_length" if tokenizer.pad_to else "longest"
    wrapped = AutoTokenizer.from_pretrained(folder)(texts, padding=padding, truncation=True)["input_ids"]
    if alone != ours or wrapped != ours:
        raise UserError("the exported tokenizer differs from the source; nothing was written")


def _self_sufficient(path: Path, tokenizer: Tokenizer) -> str:
    """`tokenizers` alone reads no tokenizer_config.json, so the definition itself must cut and pad."""
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.enable_truncation(tokenizer.max_tokens)
    backend.enable_padding(
        pad_id=tokenizer.pad_id, pad_token=backend.id_to_token(tokenizer.pad_id), length=tokenizer.pad_to
    )
    definition = json.loads(backend.to_str())
    # The file has no setting for "<s> typed in a title is text", but only added tokens are looked for in a text.
    definition["added_tokens"] = [
        token
        for token in definition["added_tokens"]
        if not token["special"] or backend.model.token_to_id(token["content"]) is None
    ]
    return json.dumps(definition, ensure_ascii=False)
