"""The data module for image-text pairs."""

import os
from functools import partial
from typing import Any

import pytorch_lightning as pl

from queuepretrain.config.derived import derive_pretraining
from queuepretrain.config.schema import PretrainConfig
from queuepretrain.data.batches import PairBatches
from queuepretrain.data.order import StepLoader, batch_loader
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources import Splits, read_splits
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.models.dual_encoder import DualEncoder

VALIDATION_BATCH = 64


class CountingDataModule(pl.LightningDataModule):
    """Counts the unreadable images that batches report, and sizes the loaders for the device."""

    def __init__(self, skips: Skips, workers: int | None) -> None:
        super().__init__()
        self.skips, self.workers = skips, workers

    def loader_options(self) -> tuple[int, bool]:
        """Workers, and whether to pin memory. On a CPU, workers would take cores from the model."""
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        default = min(8, (os.cpu_count() or 2) - 1) if on_gpu else 0
        return default if self.workers is None else self.workers, on_gpu

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if problems := batch.pop("problems"):
            for problem in problems:
                self.skips.add(problem)
            self.skips.enforce_limit()
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"lost": self.skips.lost}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skips.lost |= state_dict["lost"]


class PairDataModule(CountingDataModule):
    """Reads `config.data`. Its own `config` has the settings that follow from the data filled in."""

    def __init__(self, config: PretrainConfig, encoder: DualEncoder, splits: Splits | None = None) -> None:
        train, val, skips = splits or read_splits(config.data)
        super().__init__(skips, config.data.workers)
        self.config = derive_pretraining(config, len(train))
        self.tokenizer = Tokenizer.from_pretrained(config.text.model, encoder.text.max_tokens)
        encoder.text.check_vocabulary(self.tokenizer.backend.get_vocab_size())
        size, megabytes = encoder.image.size, config.data.cache_mb
        self.train = PairBatches(train, self.tokenizer, size, megabytes)
        self.val = val and PairBatches(val, self.tokenizer, size, megabytes - (self.train.pixels.pixels.nbytes >> 20))

    def train_dataloader(self) -> StepLoader:
        loop = self.config.train
        make_batch = partial(
            self.train.of_step,
            batch_size=loop.batch_size,
            seed=loop.seed,
            chunk_size=loop.chunk_size,
            few_shapes=loop.compile,
        )
        return StepLoader(make_batch, -(-len(self.train.pairs) // loop.batch_size), *self.loader_options())

    def val_dataloader(self) -> Any:
        if not self.val:
            return []
        val, pairs = self.val, self.val.pairs
        plan = val.plan_one_side("image", range(len(pairs.images)), VALIDATION_BATCH)
        plan += val.plan_one_side("text", range(len(pairs.texts)), VALIDATION_BATCH)
        return batch_loader(val.of_one_side, plan, *self.loader_options())
