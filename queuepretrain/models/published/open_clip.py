"""An open_clip folder: `open_clip_config.json` and `open_clip_model.safetensors`."""

import json
from functools import partial
from pathlib import Path

from queuepretrain.config.preprocessing import Preprocessing
from queuepretrain.extras import require
from queuepretrain.models.description import (
    CLIP_TEXT,
    SIGLIP_TEXT,
    DualEncoderDescription,
    ImageDescription,
    TextDescription,
)
from queuepretrain.models.published import names, tokenizing, vit
from queuepretrain.models.published.hub import tokenizer_folder
from queuepretrain.models.published.names import Link
from queuepretrain.models.published.source import ImageEncoder, Json, Published, Tensors, UnsupportedError, read_json

CONFIG, WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
OPENAI_MEAN, OPENAI_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]

# The settings that are understood, with open_clip's defaults. Any other must be off.
VISION: Json = {"layers": 12, "width": 768, "head_width": 64, "mlp_ratio": 4.0, "patch_size": 16, "image_size": 224}
VISION |= {"pool_type": "tok", "pos_embed_type": "learnable", "act_kwargs": None, "norm_kwargs": None}
TIMM_VISION: Json = {"timm_model_name": None, "timm_model_kwargs": None, "timm_pool": "avg", "timm_proj": "linear"}
TIMM_VISION |= {"timm_proj_bias": False, "image_size": 224}
TEXT: Json = {"context_length": 77, "vocab_size": 49408, "width": 512, "heads": 8, "layers": 12, "mlp_ratio": 4.0}
TEXT |= {"no_causal_mask": False, "pool_type": "argmax", "proj_bias": False, "proj_type": "linear"}
TEXT |= {"act_kwargs": None, "norm_kwargs": None, "hf_tokenizer_name": None, "tokenizer_kwargs": None}
WITHOUT_EFFECT = {"patch_dropout", "timm_drop", "timm_drop_path", "timm_model_pretrained", "final_ln_after_pool"}
WITHOUT_EFFECT |= {"pad_id", "bos_id", "eos_id", "attn_pooler_queries", "attn_pooler_heads"}

CLEANING = {
    "whitespace": tokenizing.SINGLE_SPACES,
    "lower": [*tokenizing.SINGLE_SPACES, tokenizing.LOWER_CASE],
    "canonicalize": [
        tokenizing.replacing("_", " "),
        tokenizing.NO_PUNCTUATION,
        tokenizing.LOWER_CASE,
        *tokenizing.SINGLE_SPACES,
    ],
}
VISION_BLOCK = {"norm1": "ln_1", "attn.qkv": "attn.in_proj_", "attn.proj": "attn.out_proj", "norm2": "ln_2"}
TEXT_BLOCK = {"layer_norm1": "ln_1", "self_attn.out_proj": "attn.out_proj", "layer_norm2": "ln_2"}
TEXT_BLOCK["self_attn.q_proj self_attn.k_proj self_attn.v_proj"] = "attn.in_proj_"
MLP = {"mlp.fc1": "mlp.c_fc", "mlp.fc2": "mlp.c_proj"}


def read_open_clip(folder: Path, base: str | None) -> Published:
    config = read_json(folder / CONFIG)
    model = config.get("model_cfg", config)
    if "multimodal_cfg" in model:
        raise UnsupportedError("it is open_clip's CoCa")
    if model["text_cfg"].get("hf_model_name"):
        raise UnsupportedError(f"its text tower is transformers' {model['text_cfg']['hf_model_name']} inside open_clip")
    tensors = Tensors(folder / WEIGHTS)
    image, image_links = _image(config, tensors, base)
    settings = _understood(model["text_cfg"], TEXT, "text")
    text = TextDescription(
        config=_text_config(model, settings), max_tokens=settings["context_length"], pooling="last", base=base
    )
    prefix = "text." if "text.positional_embedding" in tensors.names else ""
    links = image_links + text_links(text, prefix)
    described = DualEncoderDescription(embed_dim=model["embed_dim"], image=image, text=text, **tensors.scoring())
    return Published(described, tensors, links, partial(_tokenizer_files, folder, settings))


def read_image_encoder(folder: Path, base: str | None) -> ImageEncoder:
    """Whatever its text tower is."""
    tensors = Tensors(folder / WEIGHTS)
    described, links = _image(read_json(folder / CONFIG), tensors, base)
    return ImageEncoder.linked(described, tensors, links)


def _image(config: Json, tensors: Tensors, base: str | None) -> tuple[ImageDescription, list[Link]]:
    model, wanted = config.get("model_cfg", config), config.get("preprocess_cfg", {})
    if model["vision_cfg"].get("timm_model_name"):
        vision = _understood(model["vision_cfg"], TIMM_VISION, "image")
        architecture, options = _timm_model(vision)
        links = names.unchanged("image.backbone.", "visual.trunk.", tensors.names)
        links += names.unchanged("image.projection.", "visual.head.proj.", tensors.names)
    else:
        vision = _understood(model["vision_cfg"], VISION, "image")
        architecture, options = vit.CLIP, _vit_shape(model, vision).options(vit.CLIP)
        links = vit_links(vision["layers"])
    mode = wanted.get("resize_mode", "shortest")
    if mode not in ("shortest", "squash"):
        raise UnsupportedError(f"it has resize_mode={mode}")
    preprocessing = Preprocessing(
        keeps_aspect=mode == "shortest",
        filter="bilinear" if wanted.get("interpolation") == "bilinear" else "bicubic",
        reduced_jpeg="hf_model_config" in model["text_cfg"],  # our export of a model that was trained so
    )
    side = _side(vision)
    described = ImageDescription(
        architecture=architecture,
        options=options,
        size=(side, side),
        mean=wanted.get("mean") or OPENAI_MEAN,
        std=wanted.get("std") or OPENAI_STD,
        preprocessing=preprocessing,
        base=base,
    )
    return described, links


def vit_links(depth: int) -> list[Link]:
    links = names.tensor("cls_token", "class_embedding", 2) + names.tensor("pos_embed", "positional_embedding", 1)
    links += names.tensor("patch_embed.proj.weight", "conv1.weight")
    links += names.layers({"norm_pre": "ln_pre", "norm": "ln_post"})
    links += names.blocks("blocks", "transformer.resblocks", depth, names.layers(VISION_BLOCK | MLP))
    projection = names.tensor("image.projection.weight", "visual.proj", is_transposed=True)
    return names.under("image.backbone.", "visual.", links) + projection


def text_links(text: TextDescription, prefix: str) -> list[Link]:
    links = names.tensor("embeddings.token_embedding.weight", "token_embedding.weight")
    links += names.tensor("embeddings.position_embedding.weight", "positional_embedding")
    links += names.layers({"final_layer_norm": "ln_final"})
    depth = text.config["num_hidden_layers"]
    links += names.blocks("encoder.layers", "transformer.resblocks", depth, names.layers(TEXT_BLOCK | MLP))
    if text.model_type == SIGLIP_TEXT:
        return names.under("text.backbone.", prefix, links + names.layers({"head": "text_projection"}))
    projection = names.tensor("text.projection.weight", prefix + "text_projection", is_transposed=True)
    return names.under("text.backbone.", prefix, links) + projection


def _understood(given: Json, defaults: Json, side: str) -> Json:
    for key, value in given.items():
        if value and key not in defaults and key not in WITHOUT_EFFECT:
            raise UnsupportedError(f"its {side} tower has {key}={value}")
    return defaults | given


def _side(vision: Json) -> int:
    size = vision["image_size"]
    sides = set(size) if isinstance(size, list) else {size}
    if len(sides) > 1:
        raise UnsupportedError(f"its input of {size} px is not square")
    return sides.pop()


def _timm_model(vision: Json) -> tuple[str, Json]:
    name, pool, projection = vision["timm_model_name"], vision["timm_pool"], vision["timm_proj"]
    if "naflex" in name:
        raise UnsupportedError("its image tower is a NaFlex model")
    if ":" in name or "/" in name or projection not in ("linear", "none") or pool in ("abs_attn", "rot_attn"):
        raise UnsupportedError(f"its image tower is {name} with timm_pool={pool} and timm_proj={projection}")
    options = dict(vision["timm_model_kwargs"] or {})
    if options.keys() & {"pretrained", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"}:
        raise UnsupportedError("its timm_model_kwargs name other weights")
    if pool or projection == "none":
        options["global_pool"] = pool
    return name, options


def _vit_shape(model: Json, vision: Json) -> vit.VitShape:
    if not isinstance(vision["layers"], int):
        raise UnsupportedError("its image tower is a ResNet")
    for key in ("pool_type", "pos_embed_type"):
        if vision[key] != VISION[key]:
            raise UnsupportedError(f"its image tower has {key}={vision[key]}")
    width = vision["width"]
    sizes = (_side(vision), vision["patch_size"], width, vision["layers"], width // vision["head_width"])
    return vit.VitShape(*sizes, int(width * vision["mlp_ratio"]), _activation(model, vision), _eps(vision))


def _activation(model: Json, tower: Json) -> str:
    if model.get("quick_gelu"):
        return "quick_gelu"
    return "gelu_pytorch_tanh" if (tower["act_kwargs"] or {}).get("approximate") == "tanh" else "gelu"


def _eps(tower: Json) -> float:
    return (tower["norm_kwargs"] or {}).get("eps", vit.CLIP_EPS)


def _text_config(model: Json, text: Json) -> Json:
    """transformers' config of the same network."""
    config = {
        "vocab_size": text["vocab_size"],
        "hidden_size": text["width"],
        "intermediate_size": int(text["width"] * text["mlp_ratio"]),
        "num_hidden_layers": text["layers"],
        "num_attention_heads": text["heads"],
        "max_position_embeddings": text["context_length"],
        "hidden_act": _activation(model, text),
        "layer_norm_eps": _eps(text),
        "bos_token_id": None,
        "eos_token_id": 2,  # transformers' sign for "pool the highest id", as open_clip does
    }
    kind = {key: text[key] for key in ("no_causal_mask", "pool_type", "proj_bias", "proj_type")}
    match tuple(kind.values()):
        case False, "argmax" | "eos", False, "linear":
            return config | {"model_type": CLIP_TEXT, "projection_dim": model["embed_dim"]}
        case True, "last", True, "linear":
            return config | {"model_type": SIGLIP_TEXT, "projection_size": model["embed_dim"]}
    raise UnsupportedError(f"its text tower is neither CLIP's nor SigLIP's: {kind}")


def _tokenizer_files(folder: Path, text: Json) -> dict[str, str]:
    options = dict(text["tokenizer_kwargs"] or {})
    clean = options.pop("clean", "whitespace" if text["hf_tokenizer_name"] else "lower")
    if clean not in CLEANING or any(options.values()):
        raise UnsupportedError(f"its tokenizer has {text['tokenizer_kwargs']}")
    if tokenizing.has_vocabulary(folder):
        definition, special = tokenizing.stored_tokenizer(folder)
    elif text["hf_tokenizer_name"]:
        definition, special = tokenizing.stored_tokenizer(tokenizer_folder(text["hf_tokenizer_name"]))
    else:
        definition, special = _bundled_tokenizer()
    pad_to = text["context_length"] if text["no_causal_mask"] else None
    return tokenizing.tokenizer_files(definition, special, CLEANING[clean], pad_to, repairs=True)


def _bundled_tokenizer() -> tuple[Json, dict[str, str]]:
    """OpenAI's vocabulary, which open_clip carries inside its own package."""
    from transformers import CLIPTokenizer

    simple = require("open_clip", "open_clip").SimpleTokenizer()
    renamed = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {renamed.get(token, token): number for token, number in simple.encoder.items()}
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=list(simple.bpe_ranks))
    return json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.special_tokens_map
