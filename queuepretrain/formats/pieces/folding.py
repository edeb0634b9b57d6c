"""A CLIP or a SigLIP in its published shape again, with what adapting changed folded into its own layers."""

from typing import Literal

import torch
from timm.layers import GELUTanh, QuickGELU
from torch import Tensor, nn

from queuepretrain.formats.format import EmbeddingParts
from queuepretrain.models.description import CLIP_TEXT, SIGLIP_TEXT
from queuepretrain.models.published.transformers_clip import links_of
from queuepretrain.models.published.vit import VitShape
from queuepretrain.models.towers.image import ImageTower

Family = Literal["clip", "siglip"]

FAMILIES: dict[str, Family] = {CLIP_TEXT: "clip", SIGLIP_TEXT: "siglip"}
POOLINGS = {"clip": "token", "siglip": "map"}
ACTIVATIONS = {nn.GELU: "gelu", QuickGELU: "quick_gelu", GELUTanh: "gelu_pytorch_tanh"}
IMAGE, TEXT = "image.backbone.", "text.backbone."


def family_of(model: EmbeddingParts) -> Family | None:
    """None unless both towers have the family's own layers, and the projections can be folded into them."""
    family, image = FAMILIES.get(model.description.text.model_type), model.image
    if family is None or not image.patch_size or image.backbone.global_pool != POOLINGS[family]:
        return None
    links = links_of(family, len(image.backbone.blocks), 0)
    expected = {name for link in links for name in link.ours if name.startswith(IMAGE)}
    if expected != {IMAGE + name for name in image.backbone.state_dict()}:
        return None
    has_own_map = family == "siglip" and not torch.equal(image.projection.weight, torch.eye(image.width))
    return None if has_own_map else family


def vit_shape(tower: ImageTower) -> VitShape:
    vit, block = tower.backbone, tower.backbone.blocks[0]
    activation = next((name for kind, name in ACTIVATIONS.items() if isinstance(block.mlp.act, kind)), "gelu")
    sizes = tower.size[0], vit.patch_embed.patch_size[0], vit.embed_dim, len(vit.blocks), block.attn.num_heads
    return VitShape(*sizes, block.mlp.fc1.out_features, activation, block.norm1.eps)


def folded_image(tower: ImageTower, family: Family) -> dict[str, Tensor]:
    """Under our names, with the centre subtracted by the last bias ahead of it."""
    weights = {IMAGE + name: value for name, value in tower.backbone.state_dict().items()}
    last = IMAGE + ("norm.bias" if family == "clip" else "attn_pool.mlp.fc2.bias")
    weights[last] = weights[last] - tower.projection.center
    return weights | ({"image.projection.weight": tower.projection.weight.data} if family == "clip" else {})


def folded_text(model: EmbeddingParts) -> dict[str, Tensor]:
    """The same for a text tower of either family, with no more positions than it reads."""
    projection = model.text.projection
    weights = {TEXT + name: value for name, value in model.text.backbone.state_dict().items()}
    positions = TEXT + "embeddings.position_embedding.weight"
    weights[positions] = weights[positions][: model.text.max_tokens]
    if model.description.text.model_type == SIGLIP_TEXT:
        weights[TEXT + "head.weight"] = projection.weight @ weights[TEXT + "head.weight"]
        weights[TEXT + "head.bias"] = projection.weight @ (weights[TEXT + "head.bias"] - projection.center)
        return weights
    weights[TEXT + "final_layer_norm.bias"] = weights[TEXT + "final_layer_norm.bias"] - projection.center
    return weights | {"text.projection.weight": projection.weight.data}
