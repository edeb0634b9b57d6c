"""What is computed from the data before the first step: starting weights, and frozen towers' features."""

import logging

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.hardware import active_dtype
from queuepretrain.models.running import Inference
from queuepretrain.models.towers.random_start import fit_patch_embedding
from queuepretrain.objectives.cca import canonical_projections
from queuepretrain.training.pair_data import PairDataModule

log = logging.getLogger(__name__)

SIDES = ("image", "text")
MIN_CLOSED_FORM_PAIRS = 64
PATCHES_TO_FIT = 8192
ITEMS_AT_ONCE = {"image": 64, "text": 128}


def frozen_features(
    config: PretrainConfig, encoder: DualEncoder, data: PairDataModule, steps: int
) -> dict[str, Tensor]:
    """For each wholly frozen tower, all items' pooled features, if they fit the budget and will save work.

    They are computed afresh by each process, in a fixed order, so they are never stale and a resumed run has the same.
    """
    pairs, image, features = data.train.pairs, config.image, {}
    if config.objective == "coca" or data.links or data.train.stream:  # these need more than one vector an item
        return {}
    uses = steps * config.train.batch_size + len(_closed_form_rows(config, encoder, data))
    for side, count in zip(SIDES, (len(pairs.images), len(pairs.texts)), strict=True):
        tower = getattr(encoder, side)
        augmented = side == "image" and (image.min_crop < 1 or image.flip)
        fits = 4 * count * tower.width <= config.data.cache_mb * 2**20
        if tower.is_frozen and not tower.added_parameters() and fits and not augmented and uses >= count:
            log.info("encoding %d %ss once with the frozen tower", count, side)
            if side == "image":
                data.train.pixels.slots = 0  # no image will be read again
            features[side] = _pooled(encoder, data, side, np.arange(count))
    if "image" in features:
        data.train.readable = features["image"].isfinite().all(1).cpu().numpy()
    return features


def set_starting_weights(
    config: PretrainConfig, encoder: DualEncoder, data: PairDataModule, known: dict[str, Tensor]
) -> None:
    image, pairs = encoder.image, data.train.pairs
    if not (config.init or config.image.pretrained) and image.patch_size and not image.is_frozen:
        sample = data.sample_pixels(max(32, PATCHES_TO_FIT // image.backbone.patch_embed.num_patches))
        with torch.autocast(image.mean.device.type, enabled=False):
            fit_patch_embedding(image, sample.to(image.mean.device))
    if rows := _closed_form_rows(config, encoder, data):
        log.info("fitting the projections on %d pairs", len(rows))
        sides = []
        for side, ids in zip(SIDES, pairs.rows[rows].T, strict=True):
            items, places = np.unique(ids, return_inverse=True)
            sides.append((known[side][items] if side in known else _pooled(encoder, data, side, items)).cpu()[places])
        finite = sides[0].isfinite().all(1) & sides[1].isfinite().all(1)
        if finite.sum() >= MIN_CLOSED_FORM_PAIRS:
            centers = [side[finite].mean(0) for side in sides]
            centred = [side[finite] - center for side, center in zip(sides, centers, strict=True)]
            maps = canonical_projections(centred[0], centred[1], len(image.projection.weight))
            for tower, center, rows_of_map in zip((image, encoder.text), centers, maps, strict=True):
                tower.projection.start_from(center, rows_of_map)


def _closed_form_rows(config: PretrainConfig, encoder: DualEncoder, data: PairDataModule) -> list[int]:
    total = len(data.train.pairs)
    count = min(config.train.closed_form_pairs, total)
    pretrained = config.init or (config.image.pretrained and config.text.pretrained)
    if count < MIN_CLOSED_FORM_PAIRS or encoder.is_aligned or not pretrained:
        return []
    return np.random.default_rng(config.train.seed).permutation(total)[:count].tolist()


def _pooled(encoder: DualEncoder, data: PairDataModule, side: str, items: np.ndarray) -> Tensor:
    """[items, width] for sorted indices; NaN for an image that cannot be read."""
    tower = getattr(encoder, side)
    device = tower.projection.weight.device
    features = torch.full((len(items), tower.width), torch.nan, device=device)
    inference = Inference(device, active_dtype(device.type))
    tower.eval()
    plan = data.train.plan_one_side(side, items.tolist(), ITEMS_AT_ONCE[side])
    for batch in data.loader(data.train.of_one_side, plan):
        batch = data.transfer_batch_to_device(data.on_before_batch_transfer(batch, 0), device, 0)
        if batch["indices"]:
            with inference():
                features[np.searchsorted(items, batch["indices"])] = tower.pooled(*batch["inputs"]).float()
    tower.train()
    return features
