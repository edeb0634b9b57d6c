"""A shorter path through timm's plain ViTs."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.nn import functional

from queuepretrain.models.fast.attention import attend

RunBlock = Callable[..., Tensor]  # calls its first argument on the rest, perhaps with checkpointing


def supports(backbone: Any) -> bool:
    from timm.layers import Attention, PatchEmbed
    from timm.models.deit import VisionTransformerDistilled
    from timm.models.vision_transformer import Block, VisionTransformer

    return (
        type(backbone) in (VisionTransformer, VisionTransformerDistilled)
        and type(backbone.patch_embed) is PatchEmbed
        and not backbone.dynamic_img_size
        and all(type(block) is Block and type(block.attn) is Attention for block in backbone.blocks)
        and getattr(backbone.blocks[-1].attn, "gate", None) is None
    )


def embed(vit: Any, normalised: Tensor) -> Tensor:
    """[B, prefix + N, width]. The patch convolution is done as the matmul that it is."""
    layer = vit.patch_embed
    (high, wide), (rows, columns) = layer.patch_size, layer.grid_size
    grid = normalised[..., : rows * high, : columns * wide].reshape(-1, 3, rows, high, columns, wide)
    patches = grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
    tokens = functional.linear(patches, layer.proj.weight.flatten(1), layer.proj.bias)
    return vit.norm_pre(vit.patch_drop(vit._pos_embed(layer.norm(tokens))))


def states(vit: Any, normalised: Tensor, blocks: int, run: RunBlock) -> Tensor:
    """[B, prefix + N, width], after the first `blocks` blocks."""
    tokens = embed(vit, normalised)
    for layer in list(vit.blocks)[:blocks]:
        tokens = run(block, layer, tokens)
    return tokens


def pooled_from(vit: Any, tokens: Tensor, blocks: int, run: RunBlock) -> Tensor:
    """[B, width], from the states after `blocks` blocks. The last block runs only for the tokens that are pooled."""
    pooled_tokens = vit.num_prefix_tokens if vit.global_pool == "token" else None
    upper = list(vit.blocks)[blocks:]
    for layer in upper:
        tokens = run(block, layer, tokens, pooled_tokens if layer is upper[-1] else None)
    return vit.forward_head(vit.norm(tokens), pre_logits=True)


def pooled(vit: Any, normalised: Tensor, run: RunBlock) -> Tensor:
    return pooled_from(vit, embed(vit, normalised), 0, run)


def patches(vit: Any, normalised: Tensor, run: RunBlock) -> Tensor:
    """[B, N, width]."""
    return vit.norm(states(vit, normalised, len(vit.blocks), run)[:, vit.num_prefix_tokens :])


def patches_after(vit: Any, normalised: Tensor, blocks: Collection[int], run: RunBlock) -> list[Tensor]:
    """[B, N, width] for each of the `blocks`, which count from 0. No norm is applied."""
    tokens, found = embed(vit, normalised), []
    for number, layer in enumerate(vit.blocks):
        tokens = run(block, layer, tokens)
        if number in blocks:
            found.append(tokens[:, vit.num_prefix_tokens :])
    return found


def block(layer: Any, tokens: Tensor, keep: int | None = None) -> Tensor:
    """A timm block's output for the first `keep` tokens."""
    attention = layer.attn
    query, key, value = attention.qkv(layer.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    if keep:
        query, tokens = query[:, :keep], tokens[:, :keep]
    dropout = attention.attn_drop.p if attention.training else 0.0
    mixed = attend(attention.q_norm(query), attention.k_norm(key), value, dropout=dropout)
    tokens = tokens + layer.drop_path1(layer.ls1(attention.proj_drop(attention.proj(attention.norm(mixed)))))
    return tokens + layer.drop_path2(layer.ls2(layer.mlp(layer.norm2(tokens))))
