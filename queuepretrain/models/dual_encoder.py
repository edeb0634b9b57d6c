"""An image tower and a text tower that embed into one space."""

from typing import Any

from torch import nn

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.models.folder import ModelFolder
from queuepretrain.models.image_tower import ImageTower
from queuepretrain.models.linear import reroute_linear_layers
from queuepretrain.models.random_start import rescale_matrices, start_vit
from queuepretrain.models.text_tower import TextTower


class DualEncoder(nn.Module):
    def __init__(self, image: ImageTower, text: TextTower) -> None:
        super().__init__()
        self.image, self.text = image, text
        self.is_aligned = False  # whether its projections were trained before this run

    @classmethod
    def from_config(cls, config: PretrainConfig) -> "DualEncoder":
        """From `config.init` if it is set, else from the towers that `config` names."""
        if config.init:
            folder = ModelFolder(config.init)
            if folder.description["task"] != "retrieval" or "caption" in folder.description:
                kind = "CoCa" if folder.description["task"] == "retrieval" else folder.description["task"]
                raise UserError(f"init={config.init} is a {kind} model: this run starts from a dual encoder")
            encoder = folder.restore(lambda: cls.from_description(folder.description))
            encoder.is_aligned = True
        else:
            dim = config.embed_dim
            encoder = cls(ImageTower.from_config(config.image, dim), TextTower.from_config(config.text, dim))
            if not config.image.pretrained and encoder.image.is_plain_vit:
                start_vit(encoder.image.backbone)
            if not config.text.pretrained:
                rescale_matrices(encoder.text.backbone)
        encoder.prepare(config)
        return encoder

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "DualEncoder":
        image, text, dim = (description[key] for key in ("image", "text", "embed_dim"))
        return cls(ImageTower.from_description(image, dim), TextTower.from_description(text, dim))

    def prepare(self, config: PretrainConfig) -> None:
        """Apply the settings that do not depend on where the weights came from."""
        image, text = self.image, self.text
        if config.image.patch_drop and not image.is_plain_vit:
            raise UserError(f"image.patch_drop needs a plain ViT, and {image.description['architecture']} is not one")
        image.resize((config.image.size, config.image.size))
        image.set_frames(config.image.frames or 1)
        image.patch_drop = config.image.patch_drop
        image.checkpoint_activations = text.checkpoint_activations = config.train.checkpoint_activations
        for layer in set(self.modules()) - set(image.modules()):
            if isinstance(layer, nn.Dropout):
                layer.p = config.text.dropout
        reroute_linear_layers(self)
        self.requires_grad_(True).train()
        image.freeze(config.image.freeze)
        text.freeze(config.text.freeze)

    @property
    def description(self) -> dict[str, Any]:
        return {
            "task": "retrieval",
            "embed_dim": len(self.image.projection.weight),
            "image": self.image.description,
            "text": self.text.description,
        }
