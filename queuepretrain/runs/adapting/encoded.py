"""An adapting run's training, slice, validation and everyday items, behind one cache for each tower."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.splits import Splits
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.metrics.retrieval import retrieval_scores
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.runs.adapting.caching import open_cache
from queuepretrain.runs.adapting.everyday import everyday_texts
from queuepretrain.runs.adapting.features import TowerFeatures
from queuepretrain.runs.adapting.pooled_pairs import Pool, PooledPairs
from queuepretrain.training.frozen.readers import ImageReader, TextReader
from queuepretrain.training.pairs.encoding import KnownFeatures, PooledFeatures, fit_memory
from queuepretrain.training.pairs.warm_start import SIDES

MOST_MAP_PAIRS = 100_000
EVERYDAY_TEXTS = 1024


class EncodedData:
    """Training items come first on each side, so a batch's ids are their places."""

    def __init__(
        self,
        config: PretrainConfig,
        encoder: DualEncoder,
        tokenizer: Tokenizer,
        splits: Splits,
        slice_rows: np.ndarray,
        val: Pairs | None,
    ) -> None:
        self.config, self.train, self._slice_rows = config, splits.train, slice_rows
        images, texts = list(self.train.images), list(self.train.texts)
        self._val_rows = None
        if val:
            self._val_rows = val.rows + np.array([len(images), len(texts)])
            images += val.images
            texts += val.texts
        everyday = everyday_texts(EVERYDAY_TEXTS if config.adapt.guard else 0)
        self.everyday_places = np.arange(len(everyday)) + len(texts)
        self.sides = (
            TowerFeatures(encoder.image, ImageReader(encoder.image, splits.skips), images, config.train),
            TowerFeatures(encoder.text, TextReader(encoder.text, tokenizer), texts + everyday, config.train),
        )

    def encode(self, constant_sides: Sequence[str]) -> None:
        """States are kept for a side whose upper blocks train on the same inputs each time, if most will be read."""
        loop = self.config.train
        reads = (loop.steps or 0) * loop.batch_size + MOST_MAP_PAIRS
        with_states = [
            side
            for name, side in zip(SIDES, self.sides, strict=True)
            if name in constant_sides and side.has_upper_blocks and len(side.items) <= reads
        ]
        open_cache(self.sides, with_states, self.config.cache)
        for side in self.sides:
            side.fill_states()

    def known_features(self, constant_sides: Sequence[str]) -> dict[str, KnownFeatures]:
        known: dict[str, KnownFeatures] = {}
        for name, side, count in zip(SIDES, self.sides, (len(self.train.images), len(self.train.texts)), strict=True):
            fits_memory = fit_memory(count, side.tower, self.config.data.cache_mb)
            if side.states:
                known[name] = side
            elif name in constant_sides and side.tower.is_frozen and fits_memory:
                known[name] = PooledFeatures(side.at_start(np.arange(count)).to(side.tower.device))
        return known

    def map_pairs(self) -> PooledPairs:
        rows = self.train.sample(MOST_MAP_PAIRS, self.config.train.seed)
        return PooledPairs.of(self.sides, rows, TowerFeatures.at_start)

    def slice_pairs(self, pool: Pool) -> PooledPairs:
        return PooledPairs.of(self.sides, self._slice_rows, pool)

    def everyday_features(self) -> Tensor:
        return self.sides[1].at_start(self.everyday_places)

    @torch.no_grad()
    def validation_scores(self, pool: Pool) -> dict[str, float]:
        if self._val_rows is None:
            return {}
        images, texts, rows = PooledPairs.of(self.sides, self._val_rows, pool).vectors(self.sides)
        sizes = {"images": float(len(images)), "texts": float(len(texts))}
        return retrieval_scores(images, texts, rows) | sizes if len(rows) else {}
