"""An image tower and a text tower that embed into one space."""

from torch import nn

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.models.description import SIGLIP_TEXT, CoCaDescription, DualEncoderDescription
from queuepretrain.models.fast import switch
from queuepretrain.models.folder import ModelFolder
from queuepretrain.models.hardware import choose_device
from queuepretrain.models.installation import compile_problem
from queuepretrain.models.towers.clip_text import restored_text_tower
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.random_start import rescale_matrices, start_vit
from queuepretrain.models.towers.text import TextTower
from queuepretrain.models.towers.tower import Tower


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
            described = folder.description
            if type(described) is not DualEncoderDescription:
                kind = "CoCa" if isinstance(described, CoCaDescription) else described.task
                raise UserError(f"init={config.init} is a {kind} model: this run starts from a dual encoder")
            encoder = folder.restore(lambda: cls.from_description(described))
            encoder.is_aligned = True
        else:
            dim = config.embed_dim
            encoder = cls(ImageTower.from_config(config.image, dim), TextTower.from_config(config.text, dim))
            if not config.image.pretrained:
                start_vit(encoder.image)
            if not config.text.pretrained:
                rescale_matrices(encoder.text.backbone)
        encoder.prepare(config)
        return encoder

    @classmethod
    def from_description(cls, description: DualEncoderDescription) -> "DualEncoder":
        image, text, dim = description.image, description.text, description.embed_dim
        return cls(ImageTower.from_description(image, dim), restored_text_tower(text, dim))

    def prepare(self, config: PretrainConfig) -> None:
        """Apply the settings that do not depend on where the weights came from."""
        image, text, device = self.image, self.text, choose_device(config.train.accelerator)
        if config.train.compile and (problem := compile_problem(device)):
            raise UserError(f"train.compile cannot work here: {problem}")
        image.resize((config.image.size, config.image.size))
        image.set_frames(config.image.frames or 1)
        image.drop_patches(config.image.patch_drop)
        text.limit_tokens(config.text.max_tokens)
        image.checkpoint_activations = text.checkpoint_activations = config.train.checkpoint_activations
        for layer in set(self.modules()) - set(image.modules()):
            if isinstance(layer, nn.Dropout):
                layer.p = config.text.dropout
        switch.prepare_for_training(self, device)
        self.requires_grad_(True).train()
        image.freeze(config.image.freeze)
        text.freeze(config.text.freeze)
        if text.backbone.config.model_type == SIGLIP_TEXT:  # SiglipModel has no layer that could take this map
            image.projection.weight.requires_grad = False

    def tower(self, side: str) -> Tower:
        return {"image": self.image, "text": self.text}[side]

    @property
    def dim(self) -> int:
        return len(self.image.projection.weight)

    @property
    def description(self) -> DualEncoderDescription:
        return DualEncoderDescription(embed_dim=self.dim, image=self.image.description, text=self.text.description)
