"""Each side's items as cache keys, and as batches of a tower's inputs."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import PIL
import torch
import xxhash
from torch import Tensor

from queuepretrain.data.refs import ImageFile, exact_fingerprint
from queuepretrain.data.skips import Skips
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.inference.batching import decoded_batches
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.text import TextTower

TOKENS_A_BATCH = {"cpu": 2**11, "cuda": 2**15}
TEXTS_AT_ONCE = 2**14


class Inputs(NamedTuple):
    places: list[int]  # of the items that could be read
    tensors: Sequence[Tensor]
    lengths: list[int] | None = None  # of texts, in tokens


class Reader(Protocol):
    name: str
    facts: object  # all that decides the features, beside the weights and the item

    def key(self, item: Any) -> bytes: ...

    def batches(self, items: Sequence[Any]) -> Iterator[Inputs]: ...


class ImageReader:
    name = "images"

    def __init__(self, tower: ImageTower, skips: Skips) -> None:
        self.tower, self.skips = tower, skips
        self.facts: object = (tower.description.model_dump_json(exclude={"base"}), PIL.__version__)

    def key(self, item: ImageFile) -> bytes:
        try:
            return exact_fingerprint(item)
        except OSError:  # decoding will name it
            return b""

    def batches(self, items: Sequence[ImageFile]) -> Iterator[Inputs]:
        tower = self.tower
        patches = tower.size[0] * tower.size[1] // (tower.patch_size or 16) ** 2
        count = max(1, tokens_a_batch(tower.device) // patches)
        decoded = decoded_batches(items, tower.size, (1, 1), count, self._skip, tower.preprocessing)
        return (Inputs(places, [pixels]) for places, pixels in decoded)

    def _skip(self, place: int, problem: str) -> None:
        self.skips.add_all([problem])


class TextReader:
    name = "texts"

    def __init__(self, tower: TextTower, tokenizer: Tokenizer) -> None:
        self.tower, self.tokenizer = tower, tokenizer
        described = tower.description.model_dump(mode="json", exclude={"base"})
        self.facts: object = json.dumps([described, tokenizer.files()], sort_keys=True)

    def key(self, item: str) -> bytes:
        return xxhash.xxh3_128_digest(item.encode(errors="surrogatepass"))

    def batches(self, items: Sequence[str]) -> Iterator[Inputs]:
        """Texts of like length go together, so that little is padding."""
        for start in range(0, len(items), TEXTS_AT_ONCE):
            encoded = self.tokenizer.encode(items[start : start + TEXTS_AT_ONCE])
            order = sorted(range(len(encoded)), key=lambda place: -len(encoded[place]))
            while order:
                count = max(1, tokens_a_batch(self.tower.device) // (self.tokenizer.pad_to or len(encoded[order[0]])))
                places, order = order[:count], order[count:]
                batch = self.tokenizer.collate([encoded[place] for place in places])
                yield Inputs([start + place for place in places], batch, batch.mask.sum(1).tolist())


def tokens_a_batch(device: torch.device) -> int:
    return TOKENS_A_BATCH.get(device.type, TOKENS_A_BATCH["cpu"])
