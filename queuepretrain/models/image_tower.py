"""Any timm model as the image tower, with a shorter path through plain ViTs."""

from pathlib import Path
from typing import Any, Self

import timm
import torch
from timm.layers import Attention, PatchEmbed
from timm.models import group_parameters
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.config.pretraining import ImageConfig
from queuepretrain.errors import UserError
from queuepretrain.models.attention import attend
from queuepretrain.models.tower import Projection, Tower


def create_backbone(
    name: str, pretrained: bool, size: tuple[int, int] | None, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """A headless timm model for inputs of `size`, or of its own size, and the description that rebuilds it offline."""
    if Path(name).expanduser().is_dir():
        name = f"local-dir:{Path(name).expanduser()}"
    elif "/" in name and ":" not in name:
        name = name.removeprefix("timm/") if name.startswith("timm/") else f"hf-hub:{name}"
    try:
        options = {key: value for key, value in (_stored_options(name) | options).items() if key != "num_classes"}
        try:
            sized = options | ({"img_size": list(size)} if size else {})
            backbone, options = timm.create_model(name, pretrained, num_classes=0, **sized), sized
        except TypeError:  # convolutional models take any size, and no `img_size`
            backbone = timm.create_model(name, pretrained, num_classes=0, **options)
    except Exception as error:  # timm and the hub client raise a dozen unrelated types
        raise UserError(f"cannot build the image model '{name}': {error}") from error
    source = backbone.pretrained_cfg
    size = size or getattr(getattr(backbone, "patch_embed", None), "img_size", None) or source["input_size"][1:]
    description = {"architecture": source["architecture"], "options": options, "size": list(size)}
    return backbone, description | {"mean": list(source["mean"]), "std": list(source["std"])}


def _stored_options(name: str) -> dict[str, Any]:
    source, _, place = name.partition(":")
    match source:
        case "local-dir":
            return timm.models._hub.load_model_config_from_path(place)[2]
        case "hf-hub":
            return timm.models.load_model_config_from_hf(place)[2]
    return {}


class ImageTower(Tower):
    """Takes pixels [B, 3, H, W] from 0 to 255, or clips [B, 3 * F, H, W], whose frames are encoded separately."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any, description: dict[str, Any], dim: int = 0) -> None:
        super().__init__()
        self.backbone, self.description = backbone, description
        self.map_width = backbone.num_features
        self.width = self._pooled_width()
        if dim:  # fine-tuning has no use for one
            self.projection = Projection(self.width, dim)
        self.patch_drop = 0.0
        self._add_motion()
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(description[name], device="cpu").view(3, 1, 1), False)
        self.is_plain_vit = (
            type(backbone) in (VisionTransformer, VisionTransformerDistilled)
            and type(backbone.patch_embed) is PatchEmbed
            and not backbone.dynamic_img_size
            and all(type(block) is Block and type(block.attn) is Attention for block in backbone.blocks)
            and getattr(backbone.blocks[-1].attn, "gate", None) is None
        )

    def _pooled_width(self) -> int:
        return getattr(self.backbone, "head_hidden_size", self.map_width)

    @classmethod
    def from_config(cls, config: ImageConfig, dim: int) -> Self:
        size = (config.size, config.size)
        return cls(*create_backbone(config.model, config.pretrained, size, config.options), dim)

    @classmethod
    def from_description(cls, description: dict[str, Any], dim: int = 0) -> Self:
        backbone = timm.create_model(description["architecture"], num_classes=0, **description["options"])
        return cls(backbone, description, dim)

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.description["size"]
        return height, width

    @property
    def frames(self) -> int:
        return self.description.get("frames", 1)

    def set_frames(self, frames: int) -> None:
        """Adds parameters, so it must come before the optimiser is made."""
        if frames != self.frames:
            self.description = self.description | {"frames": frames}
            self._add_motion()

    def _add_motion(self) -> None:
        self.motion: Any = nn.Linear(self.width, self.width, bias=False) if self.frames > 1 else None

    @property
    def stride(self) -> int:
        """Pixels for each cell of `feature_map`."""
        if self.is_plain_vit:
            return self.backbone.patch_embed.patch_size[0]
        if not hasattr(self.backbone, "forward_intermediates"):
            raise UserError(f"{self.description['architecture']} gives no feature map: it can only classify")
        return self.backbone.feature_info[-1]["reduction"]

    def resize(self, size: tuple[int, int]) -> None:
        """Resamples the position embeddings, so it must come before the optimiser is made."""
        if size != self.size and hasattr(self.backbone, "set_input_size"):
            self.backbone.set_input_size(img_size=size)
            self.description = self.description | {"options": self.description["options"] | {"img_size": list(size)}}
        elif size != self.size and self.backbone.pretrained_cfg.get("fixed_input_size"):
            raise UserError(f"{self.description['architecture']} takes only inputs of {self.size}")
        self.description = self.description | {"size": list(size)}

    def feature_map(self, pixels: Tensor) -> Tensor:
        """[B, map_width, H / stride, W / stride]."""
        vit = self.backbone
        if not self.is_plain_vit:
            return vit.forward_intermediates(self.normalise(pixels), 1, norm=True, intermediates_only=True)[0]
        return self.patches(pixels)[:, 0].unflatten(1, vit.patch_embed.grid_size).permute(0, 3, 1, 2)

    def patches(self, pixels: Tensor) -> Tensor:
        """[B, F, N, map_width]."""
        vit, stills = self.backbone, _stills(pixels)
        if self.is_plain_vit:
            tokens = self._embed(stills)
            for block in vit.blocks:
                tokens = self.run_block(_vit_block, block, tokens)
            tokens = vit.norm(tokens[:, vit.num_prefix_tokens :])
        else:
            tokens = self.feature_map(stills).flatten(2).mT
        return tokens.unflatten(0, (-1, pixels.shape[1] // 3))

    def patch_tokens(self, pixels: Tensor) -> Tensor:
        """[B, F * N, map_width], for a pooler. In a clip, each patch also carries the trend at its place."""
        patches = self.patches(pixels)
        return (patches if self.frames == 1 else patches + self.trend(patches)[:, None]).flatten(1, 2)

    def layers(self) -> list[list[nn.Parameter]]:
        groups = group_parameters(self.backbone, self.backbone.group_matcher(coarse=False), return_values=True)
        layers = [list(groups[index]) for index in sorted(groups)]
        if self.is_plain_vit:  # timm lists the final norm as a layer of its own
            depth = len(self.backbone.blocks)
            layers[depth:] = [[parameter for layer in layers[depth:] for parameter in layer]]
        return layers

    def normalise(self, pixels: Tensor) -> Tensor:
        return pixels.to(self.mean.dtype, copy=True).sub_(self.mean).div_(self.std)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projection(self.pooled(pixels))

    def pooled(self, pixels: Tensor) -> Tensor:
        frames = pixels.shape[1] // 3
        if frames == 1:
            return self.run_blocks(pixels)
        each = self.run_blocks(_stills(pixels)).unflatten(0, (-1, frames)).float()
        return each.mean(1) if self.frames == 1 else each.mean(1) + self.trend(each)

    def trend(self, frames: Tensor) -> Tensor:
        """A learned map of how features [B, F, ...] change over time, without which left would look like right."""
        return self.motion((frames.movedim(1, -1) * torch.linspace(-1, 1, self.frames, device=frames.device)).sum(-1))

    def blocks(self, pixels: Tensor) -> Tensor:
        if not self.is_plain_vit:
            return self.run_block(self.backbone, self.normalise(pixels))
        vit = self.backbone
        tokens = self._embed(pixels)
        for depth, block in enumerate(vit.blocks, 1):  # the last block is needed only for the tokens that are pooled
            only_prefix = depth == len(vit.blocks) and vit.global_pool == "token"
            tokens = self.run_block(_vit_block, block, tokens, vit.num_prefix_tokens if only_prefix else None)
        return vit.forward_head(vit.norm(tokens), pre_logits=True)

    def _embed(self, pixels: Tensor) -> Tensor:
        """[B, prefix + N, width]. The patch convolution is done as the matmul that it is, which is faster."""
        vit, embed = self.backbone, self.backbone.patch_embed
        (high, wide), (rows, columns) = embed.patch_size, embed.grid_size
        grid = self.normalise(pixels[..., : rows * high, : columns * wide]).view(-1, 3, rows, high, columns, wide)
        patches = grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        tokens = vit._pos_embed(embed.norm(functional.linear(patches, embed.proj.weight.flatten(1), embed.proj.bias)))
        if self.patch_drop and vit.training:
            prefix = vit.num_prefix_tokens
            order = torch.rand(tokens.shape[:2], device=tokens.device)
            order[:, :prefix] = torch.arange(-prefix, 0, device=tokens.device)
            kept = order.argsort(1)[:, : prefix + max(1, round(rows * columns * (1 - self.patch_drop)))]
            tokens = tokens.gather(1, kept[..., None].expand(-1, -1, tokens.shape[2]))
        return vit.norm_pre(vit.patch_drop(tokens))


def _stills(pixels: Tensor) -> Tensor:
    return pixels.unflatten(1, (-1, 3)).flatten(0, 1)


def _vit_block(block: Any, tokens: Tensor, keep: int | None = None) -> Tensor:
    """A timm block's output for the first `keep` tokens."""
    attention = block.attn
    query, key, value = attention.qkv(block.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    if keep:
        query, tokens = query[:, :keep], tokens[:, :keep]
    dropout = attention.attn_drop.p if attention.training else 0.0
    mixed = attend(attention.q_norm(query), attention.k_norm(key), value, dropout=dropout)
    tokens = tokens + block.drop_path1(block.ls1(attention.proj_drop(attention.proj(attention.norm(mixed)))))
    return tokens + block.drop_path2(block.ls2(block.mlp(block.norm2(tokens))))
