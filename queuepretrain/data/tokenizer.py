"""Texts to token tensors."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
from torch import Tensor

from queuepretrain.errors import UserError

MAX_CHARACTERS_PER_TOKEN = 32  # so that a page of text is not tokenised only to be cut


class TextBatch(NamedTuple):
    tokens: Tensor  # [B, L], padded on the right
    mask: Tensor  # [B, L], true on real tokens
    places: Tensor  # [T], the real tokens' positions in the flattened batch, then a few zeros as filler


class Tokenizer:
    def __init__(self, definition: str, special_tokens: dict[str, str], max_tokens: int) -> None:
        self.definition, self.special_tokens, self.max_tokens = definition, special_tokens, max_tokens
        self.backend = tokenizers.Tokenizer.from_str(definition)
        self.backend.no_padding()
        self.backend.enable_truncation(max_tokens)
        self.backend.encode_special_tokens = True  # "<s>" typed in a title is text, not a control token
        self.pad_id = self.backend.token_to_id(special_tokens.get("pad_token", "")) or 0

    def __reduce__(self) -> tuple[Any, ...]:  # pickling the backend would lose `encode_special_tokens`
        return Tokenizer, (self.definition, self.special_tokens, self.max_tokens)

    @classmethod
    def from_pretrained(cls, name: str, max_tokens: int) -> "Tokenizer":
        from transformers import AutoTokenizer

        try:
            source: Any = AutoTokenizer.from_pretrained(name)
            definition = source.backend_tokenizer.to_str()
        except Exception as error:  # transformers and the hub client raise a dozen unrelated types
            raise UserError(f"cannot load the tokenizer of '{name}': {error}") from error
        if len(source) <= len(source.all_special_ids):
            raise UserError(f"'{name}' has no tokenizer files")
        special = {role: token for role, token in source.special_tokens_map.items() if isinstance(token, str)}
        return cls(definition, special, max_tokens)

    @classmethod
    def from_folder(cls, folder: Path, max_tokens: int) -> "Tokenizer":
        special = json.loads((folder / "special_tokens_map.json").read_text(encoding="utf-8"))
        return cls((folder / "tokenizer.json").read_text(encoding="utf-8"), special, max_tokens)

    def files(self) -> dict[str, str]:
        return {"tokenizer.json": self.definition, "special_tokens_map.json": json.dumps(self.special_tokens)}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        cut = [text[: self.max_tokens * MAX_CHARACTERS_PER_TOKEN] for text in texts]
        if len(cut) < 256:  # waking the thread pool costs more than it saves
            return [self.backend.encode(text).ids for text in cut]
        return [encoding.ids for encoding in self.backend.encode_batch_fast(cut)]

    def collate(self, encoded: Sequence[Sequence[int]], few_shapes: bool = False) -> TextBatch:
        """Kernels are built and cached for each shape, so T is rounded up; `few_shapes` rounds L too, and T further."""
        lengths = np.array([len(ids) for ids in encoded])
        longest = min(_round_up(int(lengths.max()), 0), self.max_tokens) if few_shapes else lengths.max()
        mask = np.arange(longest) < lengths[:, None]
        tokens = np.full(mask.shape, self.pad_id)
        tokens[mask] = np.concatenate(encoded)
        places = np.flatnonzero(mask)
        places = np.pad(places, (0, _round_up(len(places), 2 if few_shapes else 4) - len(places)))
        return TextBatch(torch.from_numpy(tokens), torch.from_numpy(mask), torch.from_numpy(places))

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids).strip()

    def frame(self) -> tuple[int, int]:
        """The tokens that start and end every text."""
        ids = self.encode([""])[0]
        if len(ids) != 2:
            raise UserError("captioning needs a tokenizer that puts one token before a text and one after it")
        return ids[0], ids[1]

    def __call__(self, texts: Sequence[str]) -> TextBatch:
        return self.collate(self.encode(texts))


def _round_up(count: int, bits: int) -> int:
    """To one of 2 ** bits sizes between each power of two and the next."""
    step = 1 << max(count.bit_length() - 1 - bits, 0)
    return -(-count // step) * step
