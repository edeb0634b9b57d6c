"""The data module for image-text pairs, and for the links between images that clicks add."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from queuepretrain.config.derived import derive_pretraining
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.loaders import StepLoader
from queuepretrain.data.batching.order import rows_of_step
from queuepretrain.data.batching.pairs import Batch, LinkBatches, PairBatches
from queuepretrain.data.batching.pixel_cache import PixelCache
from queuepretrain.data.splits import Splits, read_splits
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.folder import ModelFolder
from queuepretrain.training.data_module import CountingDataModule

VALIDATION_BATCH = 64
CAPTIONS_TO_VALIDATE = 1024


def tokenizer_of(config: PretrainConfig, max_tokens: int) -> Tokenizer:
    if config.init:
        return Tokenizer.from_folder(ModelFolder(config.init).path, max_tokens)
    return Tokenizer.from_pretrained(config.text.model, max_tokens)


class PairDataModule(CountingDataModule):
    """Reads `config.data`. Its own `config` has the settings that follow from the data filled in."""

    def __init__(self, config: PretrainConfig, encoder: DualEncoder, splits: Splits | None = None) -> None:
        self.splits = splits = splits or read_splits(config)
        self.config = derive_pretraining(config, splits.samples, splits.has_clips)
        super().__init__(splits.skips, config.data.workers, self.config.train)
        self.tokenizer = tokenizer_of(config, encoder.text.max_tokens)
        encoder.text.check_vocabulary(self.tokenizer.backend.get_vocab_size())
        encoder.image.set_frames(self.config.image.frames or 1)
        megabytes = config.data.cache_mb

        def cache(images: list[Any]) -> PixelCache:
            nonlocal megabytes
            pixels = PixelCache(images, encoder.image.size, megabytes, encoder.image.frames)
            megabytes -= pixels.pixels.nbytes >> 20
            return pixels

        self.train = PairBatches(splits.train, self.tokenizer, cache(splits.train.images), splits.parts, splits.stream)
        wants_links = config.clicks.weight or config.clicks.contrast or not splits.parts
        self.links = LinkBatches(splits.links, cache(splits.links.images)) if splits.links and wants_links else None
        self.val = splits.val and PairBatches(splits.val, self.tokenizer, cache(splits.val.images))

    def sample_pixels(self, count: int) -> Tensor:
        total, seed = len(self.train.pairs), self.loop.seed
        if self.links and not total:
            return self.links.of_step(0, count // 2, seed)["link_pixels"]
        return self.train.of_rows(rows_of_step(0, min(count, total), total, seed))["pixels"]

    def train_dataloader(self) -> StepLoader:
        loop = self.config.train
        pairs = partial(self.train.of_step, chunk_size=loop.chunk_size, few_shapes=loop.compile)
        if self.links is None:
            return self.step_loader(pairs, self.splits.samples)
        make_batch = partial(_with_links, pairs, self.links) if self.splits.parts else self.links.of_step
        return self.step_loader(make_batch, self.splits.samples)

    def val_dataloader(self) -> Any:
        if not self.val:
            return []
        val, pairs = self.val, self.val.pairs
        plan = val.plan_one_side("image", range(len(pairs.images)), VALIDATION_BATCH)
        plan += val.plan_one_side("text", range(len(pairs.texts)), VALIDATION_BATCH)
        if self.config.objective == "coca":
            rows = range(0, len(pairs), -(-len(pairs) // CAPTIONS_TO_VALIDATE))
            plan += val.plan_one_side("both", rows, VALIDATION_BATCH)
        return self.shared_loader(val.of_one_side, plan, ("image", []))


def _with_links(pairs: Callable[..., Batch], links: LinkBatches, step: int, batch_size: int, seed: int) -> Batch:
    """Half as many links as pairs, which is as many images again."""
    batch, more = pairs(step, batch_size, seed), links.of_step(step, max(1, batch_size // 2), seed)
    return batch | more | {"problems": batch["problems"] + more["problems"]}
