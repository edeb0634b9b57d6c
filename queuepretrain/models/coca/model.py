"""CoCa: a dual encoder whose text tower is the lower half of a caption decoder."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from queuepretrain.config.pretraining import CaptionConfig, PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.models.coca.poolers import PooledImageTower
from queuepretrain.models.coca.text_decoder import CausalTextTower, MultimodalLayers, TokenHead
from queuepretrain.models.description import CaptionDescription, CoCaDescription, DualEncoderDescription
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.fast.packed_layers import Packing
from queuepretrain.models.folder import ModelFolder


class CoCaOutput(NamedTuple):
    image: Tensor  # [B, D] unit vectors
    text: Tensor
    states: Tensor  # [about T - B, width], at the tokens that have a next one
    targets: Tensor  # that next token's class in the head, or -1


class CoCa(DualEncoder):
    image: PooledImageTower
    text: CausalTextTower

    def __init__(
        self, image: PooledImageTower, text: CausalTextTower, decoder: MultimodalLayers, head: TokenHead
    ) -> None:
        super().__init__(image, text)
        self.decoder, self.head = decoder, head

    @classmethod
    def for_captions(cls, config: PretrainConfig, token_counts: Tensor) -> "CoCa":
        """`token_counts` [V]: how often the training captions use each token."""
        folder = config.init and ModelFolder(config.init)
        if folder and isinstance(described := folder.description, CoCaDescription):
            model = folder.restore(lambda: cls.from_description(described))
            model.head = model.head.widened(token_counts, model.text.word_table.weight)
            model.is_aligned = True
        elif folder and folder.description.text and folder.description.text.prefix:
            raise UserError(f"init={config.init} puts a prefix ahead of every text, which CoCa would learn to write")
        else:
            model = cls.from_dual_encoder(DualEncoder.from_config(config), config.caption, token_counts)
        model.prepare(config)
        return model

    @classmethod
    def from_dual_encoder(cls, encoder: DualEncoder, config: CaptionConfig, token_counts: Tensor) -> "CoCa":
        """Takes over `encoder`'s backbones."""
        dim, queries = encoder.dim, config.queries * (config.pooler == "attention")
        image = PooledImageTower(encoder.image.backbone, encoder.image.description.changed(queries=queries), dim)
        text, upper = CausalTextTower.split(encoder.text, config.layers, dim)
        text.check_vocabulary(len(token_counts))
        head = TokenHead.for_counts(token_counts, text.word_table.weight)
        return cls(image, text, MultimodalLayers(upper, image.width), head)

    @classmethod
    def from_description(cls, description: DualEncoderDescription) -> "CoCa":
        assert isinstance(description, CoCaDescription)
        dim, caption = description.embed_dim, description.caption
        image = PooledImageTower.from_description(description.image, dim)
        text = CausalTextTower.from_description(description.text, dim)
        decoder = MultimodalLayers.like(text, caption.layers, image.width)
        return cls(image, text, decoder, TokenHead(text.width, caption.vocabulary))

    @property
    def description(self) -> CoCaDescription:
        caption = CaptionDescription(layers=len(self.decoder.layers), vocabulary=len(self.head.tokens))
        return CoCaDescription(**dict(super().description), caption=caption)

    def forward(self, pixels: Tensor, tokens: Tensor, mask: Tensor, places: Tensor) -> CoCaOutput:
        """One pass for both losses."""
        packing = Packing.of(mask, places, causal=True)
        context, lower = self.image.context(pixels), self.text.states(tokens, packing)
        upper = self.decoder(self.text, lower, packing, self.decoder.read(context))
        following = functional.pad(tokens.masked_fill(~mask, -1)[:, 1:], (0, 1), value=-1)
        is_filler = torch.arange(len(places), device=places.device) >= mask.sum()
        targets = self.head.classes_of(packing.flat(following).masked_fill(is_filler, -1))
        # At least B rows have no target. Sorting drops them at a shape that the host knows without asking the GPU.
        rows = (targets < 0).int().argsort(stable=True)[: len(places) - len(mask)]
        return CoCaOutput(
            self.image.projection(self.image.summarise(context)),
            self.text.projection(packing.at_last(lower)),
            upper.index_select(0, rows),
            targets[rows],
        )
