"""Texts to token tensors."""

import html
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
from torch import Tensor

from queuepretrain.errors import UserError

OPTIONS = "tokenizing.json"
TEXTS_AT_ONCE = 2**16
MAX_CHARACTERS_PER_TOKEN = 32  # so that a page of text is not tokenised only to be cut


class TextBatch(NamedTuple):
    tokens: Tensor  # [B, L], padded on the right
    mask: Tensor  # [B, L], true on real tokens
    places: Tensor  # [T], the real tokens' positions in the flattened batch, then a few zeros as filler


class Tokenizer:
    """With `pad_to`, every text is padded to that length and the padding counts as real: SigLIP learned that way.

    `repairs` mends broken characters and HTML entities first, as open_clip does.
    """

    def __init__(
        self,
        definition: str,
        special_tokens: dict[str, str],
        max_tokens: int,
        pad_to: int | None = None,
        repairs: bool = False,
    ) -> None:
        self.definition, self.special_tokens, self.max_tokens = definition, special_tokens, max_tokens
        self.pad_to, self.repairs = pad_to, repairs
        self.backend = tokenizers.Tokenizer.from_str(definition)
        self.backend.no_padding()
        self.backend.enable_truncation(max_tokens)
        self.backend.encode_special_tokens = True  # "<s>" typed in a title is text, not a control token
        self.pad_id = self.backend.token_to_id(special_tokens.get("pad_token", "")) or 0

    def __reduce__(self) -> tuple[Any, ...]:  # pickling the backend would lose `encode_special_tokens`
        return Tokenizer, (self.definition, self.special_tokens, self.max_tokens, self.pad_to, self.repairs)

    @classmethod
    def from_pretrained(cls, name: str, max_tokens: int) -> "Tokenizer":
        from transformers import AutoTokenizer

        try:
            source: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            definition = source.backend_tokenizer.to_str()
        except Exception as error:  # transformers and the hub client raise a dozen unrelated types
            raise UserError(f"cannot load the tokenizer of '{name}': {error}") from error
        if len(source) <= len(source.all_special_ids):
            raise UserError(f"'{name}' has no tokenizer files")
        special = {role: token for role, token in source.special_tokens_map.items() if isinstance(token, str)}
        return cls(definition, special, max_tokens)

    @classmethod
    def from_files(cls, files: Mapping[str, str], max_tokens: int) -> "Tokenizer":
        """The inverse of `files`."""
        special, options = json.loads(files["special_tokens_map.json"]), json.loads(files.get(OPTIONS, "{}"))
        return cls(files["tokenizer.json"], special, max_tokens, options.get("pad_to"), options.get("repairs", False))

    @classmethod
    def from_folder(cls, folder: Path, max_tokens: int) -> "Tokenizer":
        """Of one of our own model folders."""
        paths = [folder / "tokenizer.json", folder / "special_tokens_map.json", *folder.glob(OPTIONS)]
        return cls.from_files({path.name: path.read_text(encoding="utf-8") for path in paths}, max_tokens)

    def with_normalizers(self, steps: Sequence[Mapping[str, Any]]) -> "Tokenizer":
        """A copy that first applies `steps`, which are normalizers as tokenizer.json writes them."""
        if not steps:
            return self
        definition = json.loads(self.definition)
        own = [definition["normalizer"]] if definition.get("normalizer") else []
        definition["normalizer"] = {"type": "Sequence", "normalizers": [*steps, *own]}
        text = json.dumps(definition, ensure_ascii=False)
        return Tokenizer(text, self.special_tokens, self.max_tokens, self.pad_to, self.repairs)

    def files(self) -> dict[str, str]:
        files = {"tokenizer.json": self.definition, "special_tokens_map.json": json.dumps(self.special_tokens)}
        if self.pad_to or self.repairs:
            files[OPTIONS] = json.dumps({"pad_to": self.pad_to, "repairs": self.repairs})
        return files

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        cut = [text[: self.max_tokens * MAX_CHARACTERS_PER_TOKEN] for text in texts]
        if self.repairs:
            cut = [_repaired(text) for text in cut]
        if len(cut) < 256:  # waking the thread pool costs more than it saves
            return [self.backend.encode(text).ids for text in cut]
        return [encoding.ids for encoding in self.backend.encode_batch_fast(cut)]

    def collate(self, encoded: Sequence[Sequence[int]], few_shapes: bool = False) -> TextBatch:
        """Kernels are built and cached for each shape, so T is rounded up; `few_shapes` rounds L too, and T further."""
        lengths = np.array([len(ids) for ids in encoded])
        longest = min(_round_up(int(lengths.max()), 0), self.max_tokens) if few_shapes else lengths.max()
        mask = np.arange(self.pad_to or longest) < lengths[:, None]
        tokens = np.full(mask.shape, self.pad_id)
        tokens[mask] = np.concatenate(encoded)
        if self.pad_to:
            mask[:] = True
        places = np.flatnonzero(mask)
        places = np.pad(places, (0, _round_up(len(places), 2 if few_shapes else 4) - len(places)))
        return TextBatch(torch.from_numpy(tokens), torch.from_numpy(mask), torch.from_numpy(places))

    def batches(self, texts: Sequence[str], tokens: int) -> Iterator[tuple[list[int], TextBatch]]:
        """Places in `texts`, and about `tokens` tokens. Texts of like length go together, so that little is padding.

        Those of one length are in order, so that a causal tower can share their starts.
        """
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            encoded = self.encode(texts[start : start + TEXTS_AT_ONCE])
            done = 0
            order = sorted(range(len(encoded)), key=lambda place: (-len(encoded[place]), encoded[place]))
            while done < len(order):
                length = self.pad_to or len(encoded[order[done]])
                places = order[done : done + max(1, tokens // length)]
                yield [start + place for place in places], self.collate([encoded[place] for place in places])
                done += len(places)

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


def _repaired(text: str) -> str:
    if text.isascii() and text.isprintable() and "&" not in text:  # most texts, and ftfy is slow
        return text
    import ftfy

    return html.unescape(html.unescape(ftfy.fix_text(text)))


def _round_up(count: int, bits: int) -> int:
    """To one of 2 ** bits sizes between each power of two and the next."""
    step = 1 << max(count.bit_length() - 1 - bits, 0)
    return -(-count // step) * step
