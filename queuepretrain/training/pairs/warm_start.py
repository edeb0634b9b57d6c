"""What is computed from the data before the first step: starting weights, and frozen towers' features."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.hardware import active_dtype
from queuepretrain.models.running import Inference
from queuepretrain.models.towers.random_start import fit_patch_embedding
from queuepretrain.models.towers.tower import Tower
from queuepretrain.objectives.cca import canonical_projections
from queuepretrain.training.pairs.data import PairDataModule
from queuepretrain.training.pairs.encoding import fit_memory

log = logging.getLogger(__name__)

SIDES = ("image", "text")
MIN_CLOSED_FORM_PAIRS = 64
PATCHES_TO_FIT = 8192


class Sample(Protocol):
    """Some of the training data."""

    def pixels(self, count: int) -> Tensor:
        """Of at most `count` images."""

    def pooled_pairs(self, count: int) -> tuple[Tensor, Tensor] | None:
        """The images' and the texts' pooled features for at most `count` pairs, on the CPU. None if there are few."""


def set_starting_weights(config: PretrainConfig, encoder: DualEncoder, sample: Sample) -> None:
    image = encoder.image
    if not (config.init or config.image.pretrained) and image.patch_size and not image.is_frozen:
        pixels = sample.pixels(max(32, PATCHES_TO_FIT // image.backbone.patch_embed.num_patches))
        with torch.autocast(image.mean.device.type, enabled=False):
            fit_patch_embedding(image, pixels.to(image.mean.device))
    if config.teacher.model:  # the projections start from the teacher's vectors instead
        return
    if sides := sample.pooled_pairs(_closed_form_pairs(config, encoder)):
        _fit_projections(encoder, *sides)


def _closed_form_pairs(config: PretrainConfig, encoder: DualEncoder) -> int:
    is_pretrained = config.init or (config.image.pretrained and config.text.pretrained)
    return config.train.closed_form_pairs if is_pretrained and not encoder.is_aligned else 0


def _fit_projections(encoder: DualEncoder, image: Tensor, text: Tensor) -> None:
    readable = image.isfinite().all(1) & text.isfinite().all(1)
    if readable.sum() < MIN_CLOSED_FORM_PAIRS:
        return
    image, text = image[readable], text[readable]
    to_image, to_text = canonical_projections(image - image.mean(0), text - text.mean(0), encoder.dim)
    encoder.image.projection.start_from(image.mean(0), to_image)
    encoder.text.projection.start_from(text.mean(0), to_text)


class IndexedSample:
    """From a PairDataModule: random rows, with each distinct image and text encoded once."""

    def __init__(self, config: PretrainConfig, encoder: DualEncoder, data: PairDataModule) -> None:
        self.config, self.encoder, self.data = config, encoder, data
        self.frozen: dict[str, Tensor] = {}

    def pixels(self, count: int) -> Tensor:
        return self.data.sample_pixels(count)

    def pooled_pairs(self, count: int) -> tuple[Tensor, Tensor] | None:
        rows = self._rows(count)
        if not len(rows):
            return None
        log.info("fitting the projections on %d pairs", len(rows))
        return self.pooled("image", rows[:, 0]), self.pooled("text", rows[:, 1])

    def pooled(self, side: str, ids: np.ndarray) -> Tensor:
        """[ids, width] on the CPU; NaN for an unreadable image."""
        items, places = np.unique(ids, return_inverse=True)
        frozen = self.frozen.get(side)
        pooled = self._pooled(side, items, again=True) if frozen is None else frozen[torch.from_numpy(items)]
        return pooled.cpu()[torch.from_numpy(places)]

    def _rows(self, count: int) -> np.ndarray:
        rows = self.data.train.pairs.sample(count, self.config.train.seed)
        return rows if len(rows) >= MIN_CLOSED_FORM_PAIRS else rows[:0]

    def encode_frozen(self, steps: int, sides: Sequence[str]) -> dict[str, Tensor]:
        """For each of `sides` that is wholly frozen, all items' pooled features, if they fit and will save work.

        Each process computes them afresh in a fixed order, so they are never stale and a resumed run has the same.
        """
        config, data = self.config, self.data
        if config.objective == "coca" or data.links or data.uncaptioned or data.train.stream:
            return {}  # their batches need more than one vector for each row's image and text
        uses = steps * config.train.batch_size + len(self._rows(_closed_form_pairs(config, self.encoder)))
        for side, count in zip(SIDES, (len(data.train.pairs.images), len(data.train.pairs.texts)), strict=True):
            tower = self.encoder.tower(side)
            is_constant = side in sides and tower.pools_constantly
            if is_constant and count <= uses and fit_memory(count, tower, config.data.cache_mb):
                log.info("encoding %d %ss once with the frozen tower", count, side)
                self.frozen[side] = self._pooled(side, np.arange(count), again=False)
        return self.frozen

    def _pooled(self, side: str, items: np.ndarray, again: bool) -> Tensor:
        """[items, width] for sorted indices; NaN for an unreadable image. `again`: the pixels will be read again."""
        tower = self.encoder.tower(side)
        features = torch.full((len(items), tower.width), torch.nan, device=tower.device)
        pool = _Pooler(tower)
        for batch in self.data.one_side(side, items.tolist(), again):
            if batch["indices"]:
                features[np.searchsorted(items, batch["indices"])] = pool(*batch["inputs"])
        return features


class LoaderSample:
    """From the first batches of any loader."""

    def __init__(self, encoder: DualEncoder, loader: Iterable[Batch]) -> None:
        self.encoder, self.loader = encoder, loader

    def _batches(self, pairs: int) -> Iterator[Batch]:
        for batch in self.loader:
            yield batch
            pairs -= len(batch["pixels"])
            if pairs <= 0:
                return

    def pixels(self, count: int) -> Tensor:
        return torch.cat([batch["pixels"] for batch in self._batches(count)])[:count]

    def pooled_pairs(self, count: int) -> tuple[Tensor, Tensor] | None:
        if count < MIN_CLOSED_FORM_PAIRS:
            return None
        images, texts = [], []
        pool_images, pool_texts = _Pooler(self.encoder.image), _Pooler(self.encoder.text)
        for batch in self._batches(count):
            images.append(pool_images(batch["pixels"]).cpu())
            texts += [pool_texts(*chunk).cpu() for chunk in batch["texts"]]
        return torch.cat(images)[:count], torch.cat(texts)[:count]


class _Pooler:
    """A tower's pooled features as inference would give them, in the midst of training."""

    def __init__(self, tower: Tower) -> None:
        self.tower, self.inference = tower, Inference(tower.device, active_dtype(tower.device.type))

    def __call__(self, *inputs: Tensor) -> Tensor:
        self.tower.eval()
        with self.inference():
            pooled = self.tower.pooled(*(part.to(self.tower.device) for part in inputs))
        self.tower.train()
        return pooled.float()
