"""Each side's items as cache keys, as batches of a tower's inputs, and as that tower's pooled features."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import PIL
import torch
from torch import Tensor

from queuepretrain.config.pretraining import TrainConfig
from queuepretrain.data.batching.decoding import decoded_batches
from queuepretrain.data.batching.keys import image_key, text_key
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.skips import Skips
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.models.hardware import training_dtype
from queuepretrain.models.running import Inference
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.text import TextTower
from queuepretrain.models.towers.tower import Tower
from queuepretrain.training.frozen.cache import network_mark

TOKENS_A_BATCH = {"cpu": 2**11, "cuda": 2**15}


class Inputs(NamedTuple):
    places: list[int]  # of the items that could be read
    tensors: Sequence[Tensor]
    lengths: list[int] | None = None  # of texts, in tokens


class Reader(Protocol):
    name: str
    hidden_width: int  # of the states between the tower's blocks
    facts: object  # all that decides the features, beside the weights and the item

    def key(self, item: Any) -> bytes: ...

    def batches(self, items: Sequence[Any]) -> Iterator[Inputs]: ...


class ImageReader:
    """`frames`: how many to make of a still, and to take from a clip."""

    name = "images"

    def __init__(self, tower: ImageTower, skips: Skips, frames: tuple[int, int] = (1, 1)) -> None:
        self.tower, self.skips, self.frames = tower, skips, frames
        self.size, self.preprocessing, self.hidden_width = tower.size, tower.preprocessing, tower.map_width
        self.passes = frames[1]  # through the tower, for one item
        self.facts: object = (tower.description.model_dump_json(exclude={"base"}), PIL.__version__)
        if frames != (1, 1):
            self.facts = (self.facts, frames)

    def key(self, item: ImageFile) -> bytes:
        return image_key(item)

    def batches(self, items: Sequence[ImageFile]) -> Iterator[Inputs]:
        tower = self.tower
        patches = tower.size[0] * tower.size[1] // (tower.patch_size or 16) ** 2
        count = max(1, tokens_a_batch(tower.device) // (patches * self.passes))
        decoded = decoded_batches(items, self.size, self.frames, count, self._skip, self.preprocessing)
        return (Inputs(places, [pixels]) for places, pixels in decoded)

    def _skip(self, place: int, problem: str) -> None:
        self.skips.add_all([problem])


class TextReader:
    name = "texts"

    def __init__(self, tower: TextTower, tokenizer: Tokenizer) -> None:
        self.tower, self.tokenizer, self.hidden_width = tower, tokenizer, tower.backbone.config.hidden_size
        described = tower.description.model_dump(mode="json", exclude={"base"})
        self.facts: object = json.dumps([described, tokenizer.files()], sort_keys=True)

    def key(self, item: str) -> bytes:
        return text_key(item)

    def batches(self, items: Sequence[str]) -> Iterator[Inputs]:
        for places, batch in self.tokenizer.batches(items, tokens_a_batch(self.tower.device)):
            yield Inputs(places, batch, batch.mask.sum(1).tolist())


def tokens_a_batch(device: torch.device) -> int:
    return TOKENS_A_BATCH.get(device.type, TOKENS_A_BATCH["cpu"])


def frozen_dtype(loop: TrainConfig, tower: Tower) -> torch.dtype:
    takes_int8 = loop.frozen_int8 and not tower.has_large_channels
    return training_dtype("int8" if takes_int8 else loop.precision, tower.device)


def pooled_mark(tower: Tower, reader: Reader, dtype: torch.dtype) -> str:
    """Names the file of a tower's pooled features. Adapting a model and learning from it share that file."""
    return network_mark([*tower.backbone.state_dict().values(), *tower.added_parameters()], reader.facts, dtype)


def pooled_batches(
    tower: Tower, reader: Reader, items: Sequence[Any], inference: Inference
) -> Iterator[tuple[list[int], Tensor]]:
    """Places in `items`, and their pooled features on the CPU."""
    for batch in reader.batches(items):
        with inference():
            pooled = tower.pooled(*(tensor.to(tower.device) for tensor in batch.tensors))
        yield batch.places, pooled.float().cpu()
