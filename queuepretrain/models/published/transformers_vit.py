"""A transformers folder of ViT, DeiT or DINOv2, with or without a classifier. All pool their class token."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from queuepretrain.models.description import ImageDescription
from queuepretrain.models.published import names, vit
from queuepretrain.models.published.image_processor import read_image_processor
from queuepretrain.models.published.source import ImageEncoder, Json, Tensors, UnsupportedError, read_json

FAMILIES = ("vit", "deit", "dinov2", "dinov2_with_registers")
DEFAULTS: Json = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
DEFAULTS |= {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "patch_size": 16, "qkv_bias": True}

ATTENTION = {
    "attn.qkv": "attention.attention.query attention.attention.key attention.attention.value",
    "attn.proj": "attention.output.dense",
}
VIT_BLOCK = {"norm1": "layernorm_before", "norm2": "layernorm_after"}
VIT_BLOCK |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
DINO_BLOCK = {name: name for name in ("norm1", "norm2", "mlp.fc1", "mlp.fc2")}


def read_transformers_vit(folder: Path, base: str | None) -> ImageEncoder:
    config = DEFAULTS | read_json(folder / "config.json")
    family = config["model_type"]
    if family not in FAMILIES:
        raise UnsupportedError(f"it is transformers' {family}, and not one of {', '.join(FAMILIES)}")
    if config.get("use_swiglu_ffn") or not config["qkv_bias"]:
        raise UnsupportedError("its blocks have a SwiGLU, or no query bias")
    prepared = read_image_processor(folder)
    config["image_size"] = prepared["size"][0]  # DINOv2 stores positions for a larger input than it is given
    if family.startswith("dinov2"):
        config["intermediate_size"] = int(config["hidden_size"] * config["mlp_ratio"])
    options = vit.VitShape.of_transformers(config).options(vit.PLAIN)
    if family.startswith("dinov2"):
        options["init_values"] = 1.0
    # To timm, DeiT's distillation token is a register: a prefix token that is not pooled.
    registers = {"deit": 1, "dinov2_with_registers": config.get("num_register_tokens", 4)}.get(family)
    if registers:
        options["reg_tokens"] = registers
    described = ImageDescription(architecture=vit.PLAIN, options=options, base=base, **prepared)
    return ImageEncoder(described, lambda: _weights(Tensors(folder / "model.safetensors"), family, options))


def _weights(tensors: Tensors, family: str, options: Json) -> dict[str, Tensor]:
    block = names.layers(ATTENTION | (DINO_BLOCK if family.startswith("dinov2") else VIT_BLOCK))
    if family.startswith("dinov2"):
        block += names.tensor("ls1.gamma", "layer_scale1.lambda1") + names.tensor("ls2.gamma", "layer_scale2.lambda1")
    links = names.blocks("blocks", "encoder.layer", options["depth"], block)
    links += names.layers({"patch_embed.proj": "embeddings.patch_embeddings.projection", "norm": "layernorm"})
    links += names.tensor("cls_token", "embeddings.cls_token")
    links += names.tensor("pos_embed", "embeddings.position_embeddings")
    if "reg_tokens" in options:
        extra = "distillation_token" if family == "deit" else "register_tokens"
        links += names.tensor("reg_token", f"embeddings.{extra}")
    links = names.under("", "" if "embeddings.cls_token" in tensors.names else f"{family}.", links)
    tensors.check(links)
    weights = tensors.linked(links)
    return weights | {"pos_embed": _positions(weights["pos_embed"], family, options)}


def _positions(stored: Tensor, family: str, options: Json) -> Tensor:
    """[1, prefix + N, width], resampled as transformers does it on every call."""
    prefix, grid = stored.tensor_split([2 if family == "deit" else 1], dim=1)
    has_registers = family == "dinov2_with_registers"
    if has_registers:  # they get no position
        prefix = functional.pad(prefix, (0, 0, 0, options.get("reg_tokens", 0)))
    side, wanted = round(grid.shape[1] ** 0.5), options["img_size"][0] // options["patch_size"]
    if side != wanted:
        square = grid.mT.unflatten(2, (side, side))
        grid = functional.interpolate(square, wanted, mode="bicubic", antialias=has_registers).flatten(2).mT
    return torch.cat([prefix, grid], dim=1)
