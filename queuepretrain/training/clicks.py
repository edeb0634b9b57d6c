"""The click-weighted distance, beside queue InfoNCE, as a Lightning module."""

import torch
from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.objectives.clicks import click_distance
from queuepretrain.objectives.infonce import QueueInfoNCE
from queuepretrain.training.pretraining import PretrainModule


class ClickModule(PretrainModule):
    """Queue InfoNCE is between queries and their clicked images, or, with no text, between the linked images."""

    def __init__(self, config: PretrainConfig, encoder: DualEncoder) -> None:
        super().__init__(config, encoder)
        # No queue: a long one holds many images that would be clicked together, and it measured worse.
        self.among_links = QueueInfoNCE(1, 0, temperature=config.loss.temperature, both_images=True)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if "link_pixels" not in batch:
            return super().training_step(batch, batch_idx)
        clicks, count = self.config.clicks, len(batch.get("ids", ()))
        pixels = torch.cat([batch[key] for key in ("pixels", "link_pixels") if key in batch])
        images = self.encoder.image(self.augmented(pixels))
        first, second = images[count::2], images[count + 1 :: 2]
        self.objective.both_images = not count
        if count:
            contrastive = self.contrast(images[:count], self.encoder.text(*batch["texts"][0]), batch["ids"])
            ids, *sides = self.of_all_ranks(batch["link_ids"], first, second)
            contrastive = contrastive + clicks.contrast * self.among_links(*sides, ids)
        else:
            contrastive = self.contrast(first, second, batch["link_ids"])
        distance = click_distance(first, second, batch["link_weights"], clicks.distance)
        loss = contrastive + clicks.weight * distance
        self.record(loss=loss, click_distance=distance)
        return loss
