"""Any timm model as the image tower."""

from typing import Any, NamedTuple, Self

import torch
from timm.models import group_parameters
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.config.preprocessing import WHOLE_PICTURE, Preprocessing
from queuepretrain.config.pretraining import ImageConfig
from queuepretrain.errors import UserError
from queuepretrain.models.description import ImageDescription
from queuepretrain.models.fast import switch, vit
from queuepretrain.models.towers.rebuilding import check_rebuilds
from queuepretrain.models.towers.timm_backbone import create_backbone, described_backbone, resized_backbone
from queuepretrain.models.towers.tower import Projection, Tower

TAPPED_BLOCKS, TAPPED_STAGES = 4, 3  # of a plain ViT, and of any other encoder, in `feature_maps`


class MapShape(NamedTuple):
    width: int
    stride: int  # px for each cell


class ImageTower(Tower):
    """Takes pixels [B, 3, H, W] from 0 to 255, or clips [B, 3 * F, H, W], whose frames are encoded separately."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any, description: ImageDescription, dim: int = 0) -> None:
        super().__init__()
        self.backbone, self.description = backbone, description
        self.map_width = backbone.num_features
        self.width = self._pooled_width()
        if dim:  # fine-tuning has no use for one
            self.projection = Projection(self.width, dim)
        self._add_motion()
        for name in ("mean", "std"):
            self.register_buffer(
                name, 255 * torch.tensor(getattr(description, name), device="cpu").view(3, 1, 1), False
            )
        # None for all but a plain ViT, whose tokens are a fixed grid of patches.
        self.patch_size: int | None = backbone.patch_embed.patch_size[0] if vit.supports(backbone) else None
        self.takes_shortcut = switch.shortens_vit(backbone)

    def _pooled_width(self) -> int:
        return getattr(self.backbone, "head_hidden_size", self.map_width)

    @classmethod
    def from_config(cls, config: ImageConfig, dim: int) -> Self:
        size = (config.size, config.size)
        return cls(*create_backbone(config.model, config.pretrained, size, config.options), dim)

    @classmethod
    def from_description(cls, description: ImageDescription, dim: int = 0) -> Self:
        return cls(described_backbone(description), description, dim)

    @property
    def size(self) -> tuple[int, int]:
        return self.description.size

    @property
    def preprocessing(self) -> Preprocessing:
        return self.description.preprocessing

    @property
    def can_split(self) -> bool:
        return self.patch_size is not None and self.frames == 1

    @property
    def frames(self) -> int:
        return self.description.frames

    def set_frames(self, frames: int) -> None:
        """Adds parameters, so it must come before the optimiser is made."""
        if frames != self.frames:
            self.description = self.description.changed(frames=frames)
            self._add_motion()

    def _add_motion(self) -> None:
        self.motion = nn.Linear(self.width, self.width, bias=False) if self.frames > 1 else None

    @property
    def stride(self) -> int:
        """Pixels for each cell of `feature_map`."""
        return self.map_shapes[-1].stride

    @property
    def map_shapes(self) -> list[MapShape]:
        """Of `feature_maps`."""
        if self.patch_size:
            return [MapShape(self.map_width * len(self._tapped_blocks), self.patch_size)]
        if not hasattr(self.backbone, "forward_intermediates"):
            raise UserError(f"{self.description.architecture} gives no feature map: it can only classify")
        return [MapShape(stage["num_chs"], stage["reduction"]) for stage in self.backbone.feature_info[-TAPPED_STAGES:]]

    @property
    def _tapped_blocks(self) -> list[int]:
        """Evenly spaced, up to the last."""
        depth = len(self.backbone.blocks)
        return sorted({depth - 1 - depth * tap // TAPPED_BLOCKS for tap in range(TAPPED_BLOCKS)})

    def resize(self, size: tuple[int, int]) -> None:
        """Every run starts with this. It resamples the position embeddings, so it comes before the optimiser."""
        self.description = resized_backbone(self.backbone, self.description, size)
        # A plain ViT's shapes say all. Elsewhere a window or a rotary table may differ while they agree.
        noise = torch.Generator().manual_seed(0)
        probe = None if self.patch_size else torch.randn(1, 3, *size, generator=noise).to(self.device)
        name = f"{self.description.architecture} at {size[1]}x{size[0]} px"
        check_rebuilds(name, self.backbone, self.description, described_backbone, probe)

    def keep_whole_picture(self) -> None:
        """For fine-tuning, where a centre crop would cut off what is labelled."""
        self.description = self.description.changed(preprocessing=WHOLE_PICTURE)

    def drop_patches(self, share: float) -> None:
        """In training, leave out this share of each image's patches."""
        if not share:
            return
        if not self.patch_size:
            raise UserError(f"image.patch_drop needs a plain ViT, and {self.description.architecture} is not one")
        self.backbone.patch_drop = _PatchDrop(share, self.backbone.num_prefix_tokens)

    def feature_map(self, pixels: Tensor) -> Tensor:
        """[B, map_width, H / stride, W / stride]."""
        if self.patch_size:
            return self.patches(pixels)[:, 0].unflatten(1, self.backbone.patch_embed.grid_size).permute(0, 3, 1, 2)
        return self.backbone.forward_intermediates(self.normalise(pixels), 1, norm=True, intermediates_only=True)[0]

    def feature_maps(self, normalised: Tensor) -> list[Tensor]:
        """The last stages' maps. A plain ViT has one map, with the features of several depths side by side."""
        backbone = self.backbone
        if not self.patch_size:
            return backbone.forward_intermediates(normalised, len(self.map_shapes), norm=True, intermediates_only=True)
        if self.takes_shortcut:
            *lower, top = vit.patches_after(backbone, normalised, self._tapped_blocks, self.run_block)
        else:
            options = {"output_fmt": "NLC", "intermediates_only": True}
            *lower, top = backbone.forward_intermediates(normalised, self._tapped_blocks, **options)
        tokens = torch.cat([*(functional.layer_norm(one, one.shape[2:]) for one in lower), backbone.norm(top)], 2)
        return [tokens.unflatten(1, backbone.patch_embed.grid_size).permute(0, 3, 1, 2)]

    def patches(self, pixels: Tensor) -> Tensor:
        """[B, F, N, map_width]."""
        stills = _stills(pixels)
        if self.takes_shortcut:
            tokens = vit.patches(self.backbone, self.normalise(stills), self.run_block)
        elif self.patch_size:
            tokens = self.backbone.forward_features(self.normalise(stills))[:, self.backbone.num_prefix_tokens :]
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
        if self.patch_size:  # timm lists the final norm as a layer of its own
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

    def states_below(self, blocks: int, pixels: Tensor) -> Tensor:
        return vit.states(self.backbone, self.normalise(pixels), blocks, self.run_block)

    def pooled_from(self, blocks: int, states: Tensor, mask: Tensor | None = None) -> Tensor:
        return vit.pooled_from(self.backbone, states.float(), blocks, self.run_block)

    def trend(self, frames: Tensor) -> Tensor:
        """A learned map of how features [B, F, ...] change over time, without which left would look like right."""
        assert self.motion is not None
        time = torch.linspace(-1, 1, self.frames, device=frames.device)
        return self.motion((frames.movedim(1, -1) * time).sum(-1))

    def blocks(self, pixels: Tensor) -> Tensor:
        if self.takes_shortcut:
            return vit.pooled(self.backbone, self.normalise(pixels), self.run_block)
        return self.run_block(self.backbone, self.normalise(pixels))


def _stills(pixels: Tensor) -> Tensor:
    return pixels.unflatten(1, (-1, 3)).flatten(0, 1)


class _PatchDrop(nn.Module):
    """Keeps every prefix token, where timm's own keeps only one of distilled DeiT's two."""

    def __init__(self, share: float, prefix: int) -> None:
        super().__init__()
        self.share, self.prefix = share, prefix

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.training:
            return tokens
        count = self.prefix + max(1, round((tokens.shape[1] - self.prefix) * (1 - self.share)))
        order = torch.rand(tokens.shape[:2], device=tokens.device)
        order[:, : self.prefix] = torch.arange(-self.prefix, 0, device=tokens.device)
        kept = order.argsort(1)[:, :count]
        return tokens.gather(1, kept[..., None].expand(-1, -1, tokens.shape[2]))
