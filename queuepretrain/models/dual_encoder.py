"""An image tower and a text tower that embed into one space."""

from typing import Any

from torch import nn

from queuepretrain.config.schema import PretrainConfig
from queuepretrain.models.image_tower import ImageTower
from queuepretrain.models.random_start import rescale_matrices
from queuepretrain.models.text_tower import TextTower


class DualEncoder(nn.Module):
    def __init__(self, image: ImageTower, text: TextTower) -> None:
        super().__init__()
        self.image, self.text = image, text

    @classmethod
    def from_config(cls, config: PretrainConfig) -> "DualEncoder":
        dim = config.embed_dim
        encoder = cls(ImageTower.from_config(config.image, dim), TextTower.from_config(config.text, dim))
        encoder.image.checkpoint_activations = encoder.text.checkpoint_activations = config.train.checkpoint_activations
        if not config.image.pretrained and encoder.image.is_plain_vit:
            rescale_matrices(encoder.image.backbone)
        if not config.text.pretrained:
            rescale_matrices(encoder.text.backbone)
        return encoder

    @property
    def description(self) -> dict[str, Any]:
        return {
            "task": "retrieval",
            "embed_dim": len(self.image.projection.weight),
            "image": self.image.description,
            "text": self.text.description,
        }
