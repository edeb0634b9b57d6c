"""The data module for image-text pairs, and for the links between images that clicks add."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.keys import ImageKeys
from queuepretrain.data.batching.order import rows_of_step
from queuepretrain.data.batching.pairs import Batch, LinkBatches, PairBatches
from queuepretrain.data.batching.pixel_cache import PixelCache
from queuepretrain.data.pairs import ImageFile
from queuepretrain.data.splits import Splits, read_splits
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.training.data_module import CountedLoader, CountingDataModule, TrainingLoader
from queuepretrain.training.pairs.encoders import tokenizer_of

VALIDATION_BATCH = 64
CAPTIONS_TO_VALIDATE = 1024
ITEMS_AT_ONCE = {"image": 64, "text": 128}


class PairDataModule(CountingDataModule):
    """Reads `config.data`, in the form that `encoder` takes. Its own `config` has the derived settings filled in."""

    def __init__(self, config: PretrainConfig, encoder: DualEncoder, splits: Splits | None = None) -> None:
        self.splits = splits = splits or read_splits(config)
        self.config = splits.derive(config)
        super().__init__(splits.skips, config.data.workers, self.config.train)
        self.tokenizer = tokenizer_of(config, encoder.text.max_tokens)
        encoder.text.check_vocabulary(self.tokenizer.backend.get_vocab_size())
        self._image, self._megabytes_left = encoder.image.description, config.data.cache_mb

        self.keys = ImageKeys(splits.train.images) if config.teacher.model else None
        self.train = self._train_batches(self._cache(splits.train.images))
        self.uncaptioned = None
        if splits.uncaptioned:
            pixels, parts = self.train.pixels, splits.uncaptioned_parts
            self.uncaptioned = PairBatches(splits.uncaptioned, self.tokenizer, pixels, parts, keys=self.keys)
        wants_links = config.clicks.weight or config.clicks.contrast or not splits.parts
        self.links = None
        if splits.links and wants_links:
            self.links = LinkBatches(splits.links, self._cache(splits.links.images))
        self.val = PairBatches(splits.val, self.tokenizer, self._cache(splits.val.images)) if splits.val else None

    def _cache(self, images: Sequence[ImageFile], keep: bool = True) -> PixelCache:
        """Takes its memory from what earlier caches have left of the budget."""
        megabytes, frames = self._megabytes_left if keep else 0, self.config.image.frames or 1
        pixels = PixelCache(images, self._image.size, megabytes, frames, preprocessing=self._image.preprocessing)
        self._megabytes_left -= pixels.pixels.nbytes >> 20
        return pixels

    def _train_batches(self, pixels: PixelCache, readable: np.ndarray | None = None) -> PairBatches:
        splits = self.splits
        return PairBatches(splits.train, self.tokenizer, pixels, splits.parts, splits.stream, readable, self.keys)

    def sample_pixels(self, count: int) -> Tensor:
        batches = max(self.train, self.uncaptioned or self.train, key=lambda batches: len(batches.pairs))
        total, seed = len(batches.pairs), self.loop.seed
        if self.links and not total:
            return self.links.of_step(0, count // 2, seed)["link_pixels"]
        return batches.of_rows(rows_of_step(0, min(count, total), total, seed))["pixels"]

    def one_side(self, side: str, items: Sequence[int], keep_pixels: bool) -> Iterable[Batch]:
        """Batches of distinct training images or texts."""
        batches = self.train if keep_pixels else self._train_batches(self._cache(self.splits.train.images, keep=False))
        return self.counted_loader(batches.of_one_side, batches.plan_one_side(side, items, ITEMS_AT_ONCE[side]))

    def batch_maker(self, readable: np.ndarray | None = None, few_shapes: bool = False) -> Callable[..., Batch]:
        """With `readable`, a flag for each image, the batches hold no pixels."""
        loop, train = self.config.train, self._train_batches(self.train.pixels, readable)
        pairs = partial(train.of_step, chunk_size=loop.chunk_size, few_shapes=few_shapes or loop.compile)
        if self.uncaptioned:
            pairs = partial(with_uncaptioned, pairs, self.uncaptioned, self.splits.batch_shares(loop.batch_size))
        if self.links is None:
            return pairs
        return partial(_with_links, pairs, self.links) if self.splits.parts else self.links.of_step

    def train_dataloader(self) -> TrainingLoader:
        return self.step_loader(self.batch_maker(), self.splits.samples)

    def val_dataloader(self) -> CountedLoader | list[Batch]:
        if not self.val:
            return []
        val, pairs = self.val, self.val.pairs
        plan = val.plan_one_side("image", range(len(pairs.images)), VALIDATION_BATCH)
        if not self.splits.validates_texts:
            return self.shared_loader(val.of_one_side, plan, ("image", []))
        plan += val.plan_one_side("text", range(len(pairs.texts)), VALIDATION_BATCH)
        if self.config.objective == "coca":
            rows = range(0, len(pairs), -(-len(pairs) // CAPTIONS_TO_VALIDATE))
            plan += val.plan_one_side("both", rows, VALIDATION_BATCH)
        return self.shared_loader(partial(_validation_batch, val), [*plan, ("rows", ())], ("image", []))


def _validation_batch(val: PairBatches, part: tuple[str, Sequence[int]]) -> Batch:
    return {"side": "rows", "rows": val.pairs.rows, "problems": []} if part[0] == "rows" else val.of_one_side(part)


def with_uncaptioned(
    pairs: Callable[..., Batch], images: PairBatches, shares: tuple[int, int], step: int, batch_size: int, seed: int
) -> Batch:
    """`shares` of `batch_size`. The images' `lone_pixels`, `lone_ids` and `lone_keys` lie beside those of any pairs."""
    batch = pairs(step, shares[0], seed) if shares[0] else {"problems": []}
    more = images.of_step(step, shares[1], seed, None, False)
    lone = {"lone_pixels": more["pixels"], "lone_ids": more["ids"][:, 0], "lone_keys": more["image_keys"]}
    return batch | lone | {"problems": batch["problems"] + more["problems"]}


def _with_links(pairs: Callable[..., Batch], links: LinkBatches, step: int, batch_size: int, seed: int) -> Batch:
    """Half as many links as pairs, which is as many images again."""
    batch, more = pairs(step, batch_size, seed), links.of_step(step, max(1, batch_size // 2), seed)
    return batch | more | {"problems": batch["problems"] + more["problems"]}
