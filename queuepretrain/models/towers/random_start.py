"""Starting weights for random towers, which the libraries size for runs of millions of pairs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.models.towers.image import ImageTower

POSITION_STD = 0.2
PATCH_STD = 0.5
MATRIX_GAIN = 0.8
QUERY_GAIN = 0.3


@torch.no_grad()
def rescale_matrices(backbone: nn.Module) -> None:
    """To suit the width. With the usual 0.02, narrow blocks start near zero and all inputs embed alike."""
    for layer in backbone.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.normal_(std=MATRIX_GAIN * min(layer.weight.shape) ** -0.5)


@torch.no_grad()
def start_vit(tower: ImageTower) -> None:
    """Trained ViTs attend softly to near and like patches, and subtract what they read (Trockman and Kolter, 2023).

    Other architectures keep their library's start.
    """
    if not tower.patch_size:
        return
    vit = tower.backbone
    rescale_matrices(vit)
    for attention in (block.attn for block in vit.blocks):
        query, key, value = attention.qkv.weight.chunk(3)
        key.mul_(0.6).add_(query, alpha=0.8)
        query.mul_(QUERY_GAIN)
        attention.proj.weight.sub_(value.T).mul_(0.7)
    if vit.pos_embed is not None:
        grid = vit.patch_embed.grid_size
        rows, columns = (_smoother(length) for length in grid)
        field = rows @ torch.randn(vit.pos_embed.shape[2], *grid) @ columns.T
        vit.pos_embed[0, -vit.patch_embed.num_patches :] = POSITION_STD * field.flatten(1).T


def _smoother(length: int) -> Tensor:
    """Turns white noise into noise that is correlated over a quarter of `length`."""
    places = torch.arange(length) * 4 / length
    return torch.linalg.cholesky((-(places[:, None] - places).square() / 2).exp() + 1e-3 * torch.eye(length))


@torch.no_grad()
def fit_patch_embedding(tower: ImageTower, pixels: Tensor) -> None:
    """A ViT's first layer starts as the main components of real patches, half whitened and randomly mixed."""
    vit = tower.backbone
    layer = vit.patch_embed.proj
    pixels = tower.normalise(pixels[:, :3])
    patches = functional.unfold(pixels, layer.kernel_size, stride=layer.stride).mT.flatten(0, 1).cpu()
    variances, axes = torch.linalg.eigh(torch.cov(patches.T, correction=0))
    if layer.bias is None or not variances.mean() > 0:
        return
    components = (axes * (variances + 0.1 * variances.mean()) ** -0.25).T[-len(layer.weight) :]
    weight = nn.init.orthogonal_(torch.empty(len(layer.weight), len(components))) @ components
    weight *= PATCH_STD / ((patches - patches.mean(0)) @ weight.T).std()
    layer.weight.copy_(weight.view_as(layer.weight))
    layer.bias.copy_(-weight @ patches.mean(0))
