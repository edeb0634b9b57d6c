"""A transformers folder of CLIPModel or SiglipModel. SigLIP 2 at a fixed resolution is a SiglipModel too."""

from functools import partial
from pathlib import Path

from queuepretrain.errors import UserError
from queuepretrain.models.description import (
    CLIP_TEXT,
    SIGLIP_TEXT,
    DualEncoderDescription,
    ImageDescription,
    TextDescription,
)
from queuepretrain.models.published import names, tokenizing, vit
from queuepretrain.models.published.image_processor import read_image_processor
from queuepretrain.models.published.names import Link
from queuepretrain.models.published.source import Json, Published, Tensors, UnsupportedError, read_json

CONFIG, WEIGHTS = "config.json", "model.safetensors"

# A config file leaves out what equals its class's default. They are here so that images need no import of transformers.
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_CLIP = _BASE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_SIGLIP = _BASE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_CLIP_TEXT = _CLIP | {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
VISION: dict[str, Json] = {
    "clip": _CLIP | {"image_size": 224, "patch_size": 32},
    "siglip": _SIGLIP | {"image_size": 224, "patch_size": 16},
}
TEXT: dict[str, Json] = {
    "clip": _CLIP_TEXT | {"vocab_size": 49408, "max_position_embeddings": 77, "eos_token_id": 49407},
    "siglip": _SIGLIP | {"vocab_size": 32000, "max_position_embeddings": 64},
}
CLIP_DIM = 512

MLP = {"mlp.fc1": "mlp.fc1", "mlp.fc2": "mlp.fc2"}
VISION_BLOCK = MLP | {"norm1": "layer_norm1", "attn.proj": "self_attn.out_proj", "norm2": "layer_norm2"}
VISION_BLOCK["attn.qkv"] = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
POOLING_HEAD = MLP | {"q kv": "attention.in_proj_", "proj": "attention.out_proj", "norm": "layernorm"}
TEXT_BLOCK = {name: name for names_of_layer in VISION_BLOCK.values() for name in names_of_layer.split()}


def read_transformers_clip(folder: Path, base: str | None) -> Published:
    config = read_json(folder / CONFIG)
    family = config.get("model_type")
    if family == "siglip2":
        raise UnsupportedError("it is a NaFlex model, which takes images of any shape")
    if family not in VISION:
        kind = family or config.get("architecture", "another kind of")
        raise UserError(
            f"cannot load {base or folder}: it is a {kind} model, and not a CLIP or a SigLIP. "
            "A model of images alone or of texts alone can be a run's image.model or text.model"
        )
    tensors = Tensors(folder / WEIGHTS)
    image = _image(folder, family, _section(config, "vision", VISION[family]), base)
    settings: Json = _section(config, "text", TEXT[family]) | {"bos_token_id": None}
    if family == "clip":
        dim = config.get("projection_dim", CLIP_DIM)
        settings |= {"model_type": CLIP_TEXT, "projection_dim": dim}
    else:
        dim = image.options["embed_dim"]
        settings |= {"model_type": SIGLIP_TEXT, "projection_size": dim, "eos_token_id": None}
    text = TextDescription(config=settings, max_tokens=settings["max_position_embeddings"], pooling="last", base=base)
    described = DualEncoderDescription(embed_dim=dim, image=image, text=text, **tensors.scoring())
    links = links_of(family, image.options["depth"], settings["num_hidden_layers"])
    return Published(described, tensors, links, partial(_tokenizer_files, folder, text))


def links_of(family: str, image_depth: int, text_depth: int) -> list[Link]:
    image = names.tensor("pos_embed", "embeddings.position_embedding.weight", 1)
    image += names.layers({"norm": "post_layernorm"})
    image += names.blocks("blocks", "encoder.layers", image_depth, names.layers(VISION_BLOCK))
    tables = [f"embeddings.{table}_embedding.weight" for table in ("token", "position")]
    text = names.unchanged("", "", tables) + names.layers({"final_layer_norm": "final_layer_norm"})
    text += names.blocks("encoder.layers", "encoder.layers", text_depth, names.layers(TEXT_BLOCK))
    patches = {"patch_embed.proj": "embeddings.patch_embedding"}
    if family == "clip":
        image += names.tensor("cls_token", "embeddings.class_embedding", 2) + names.layers(patches, ["weight"])
        image += names.layers({"norm_pre": "pre_layrnorm"})
        top = names.layers({"image.projection": "visual_projection", "text.projection": "text_projection"}, ["weight"])
    else:
        image += names.layers(patches)
        image += names.under("attn_pool.", "head.", names.tensor("latent", "probe") + names.layers(POOLING_HEAD))
        text += names.layers({"head": "head"})
        top = []
    image = names.under("image.backbone.", "vision_model.", image)
    return image + names.under("text.backbone.", "text_model.", text) + top


def _section(config: Json, side: str, defaults: Json) -> Json:
    """In early files, `text_config_dict` overrules `text_config`."""
    given = config.get(f"{side}_config_dict") or config.get(f"{side}_config") or {}
    return {key: given.get(key, default) for key, default in defaults.items()}


def _image(folder: Path, family: str, vision: Json, base: str | None) -> ImageDescription:
    architecture = vit.CLIP if family == "clip" else vit.SIGLIP
    options = vit.VitShape.of_transformers(vision).options(architecture)
    described = ImageDescription(architecture=architecture, options=options, base=base, **read_image_processor(folder))
    if described.size[0] != vision["image_size"]:
        raise UnsupportedError(f"its processor gives {described.size[0]} px to a model of {vision['image_size']} px")
    return described


def _tokenizer_files(folder: Path, text: TextDescription) -> dict[str, str]:
    definition, special = tokenizing.stored_tokenizer(folder)
    if text.model_type == CLIP_TEXT:
        return tokenizing.tokenizer_files(definition, special, [], None)
    # Both SigLIPs learned from lower case, which SigLIP 2's tokenizer does not know.
    cleaning, settings = [tokenizing.LOWER_CASE], folder / "tokenizer_config.json"
    if settings.is_file() and read_json(settings).get("tokenizer_class") == "SiglipTokenizer":
        cleaning += [tokenizing.NO_PUNCTUATION, *tokenizing.SINGLE_SPACES]  # its tokenizer.json keeps / < and >
    return tokenizing.tokenizer_files(definition, special, cleaning, text.max_tokens)
