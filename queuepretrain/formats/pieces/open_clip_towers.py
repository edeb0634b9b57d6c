"""Each of our towers as one of open_clip's: its part of the config, and its weights."""

from typing import NamedTuple

from torch import Tensor

from queuepretrain.errors import UserError
from queuepretrain.formats.format import EmbeddingParts
from queuepretrain.formats.pieces.folding import FAMILIES, IMAGE, family_of, folded_image, folded_text, vit_shape
from queuepretrain.models.published import names
from queuepretrain.models.published.open_clip import text_links, vit_links
from queuepretrain.models.published.source import Json
from queuepretrain.models.published.vit import mlp_ratio

TRUNK = "visual.trunk."

# open_clip reads a text tower's config from `hf_model_name` and never from the model's own folder. The family's hub
# config, with every value overridden, lets the folder move.
FAMILY_CONFIGS = {
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "bert": "google-bert/bert-base-uncased",
}
POOLERS = {"mean": "mean_pooler", "first": "cls_last_hidden_state_pooler", "max": "max_pooler"}


class OpenClipTower(NamedTuple):
    config: Json
    weights: dict[str, Tensor]


def uses_quick_gelu(model: EmbeddingParts) -> bool:
    """open_clip has one switch for both of its own towers."""
    return model.description.text.config.get("hidden_act") == "quick_gelu"


def image_tower(model: EmbeddingParts) -> OpenClipTower:
    tower, described, family = model.image, model.description.image, family_of(model)
    if family == "clip" and (vit_shape(tower).activation == "quick_gelu") == uses_quick_gelu(model):
        shape = vit_shape(tower)
        config: Json = {"image_size": shape.size, "patch_size": shape.patch, "head_width": shape.width // shape.heads}
        config |= _blocks(shape.width, shape.depth, shape.hidden, shape.activation, shape.eps)
        return OpenClipTower(config, names.exported(vit_links(shape.depth), folded_image(tower, family)))
    config = {
        "timm_model_name": described.architecture,
        "timm_model_kwargs": {key: value for key, value in described.options.items() if key != "global_pool"},
        "timm_pool": described.options.get("global_pool", ""),
        "image_size": described.size[0],
    }
    if family == "siglip":
        weights = {TRUNK + name.removeprefix(IMAGE): value for name, value in folded_image(tower, family).items()}
        return OpenClipTower(config | {"timm_pool": "map", "timm_proj": "none"}, weights)
    weights = {TRUNK + name: value for name, value in tower.backbone.state_dict().items()}
    weights["visual.head.proj.weight"] = tower.projection.weight
    weights["visual.head.proj.bias"] = -tower.projection.weight @ tower.projection.center
    config |= {"timm_model_kwargs": described.options, "timm_proj": "linear", "timm_proj_bias": True}
    return OpenClipTower(config, weights)


def text_tower(model: EmbeddingParts) -> OpenClipTower:
    return _own_text_tower(model) if model.description.text.model_type in FAMILIES else _wrapped_text_tower(model)


def _blocks(width: int, depth: int, hidden: int, activation: str, eps: float) -> Json:
    config: Json = {"width": width, "layers": depth, "mlp_ratio": mlp_ratio(width, hidden), "norm_kwargs": {"eps": eps}}
    if activation not in ("gelu", "quick_gelu"):
        config["act_kwargs"] = {"approximate": "tanh"}
    return config


def _own_text_tower(model: EmbeddingParts) -> OpenClipTower:
    described, ours = model.description.text, model.text.backbone.config
    config = _blocks(
        ours.hidden_size, ours.num_hidden_layers, ours.intermediate_size, ours.hidden_act, ours.layer_norm_eps
    )
    config |= {
        "heads": ours.num_attention_heads,
        "vocab_size": ours.vocab_size,
        "context_length": model.text.max_tokens,
        "hf_tokenizer_name": described.base or "this folder",  # for a `local-dir:`, any name makes it read its own
        "pad_id": model.tokenizer.pad_id,
    }
    if FAMILIES[described.model_type] == "siglip":
        config |= {"no_causal_mask": True, "pool_type": "last", "proj_bias": True}
    elif model.tokenizer.frame()[1] != ours.vocab_size - 1:  # by default it pools the highest id
        config |= {"pool_type": "eos", "eos_id": model.tokenizer.frame()[1]}
    return OpenClipTower(config, names.exported(text_links(described, "text."), folded_text(model)))


def _wrapped_text_tower(model: EmbeddingParts) -> OpenClipTower:
    text, described = model.text, model.description.text
    if described.model_type not in FAMILY_CONFIGS:
        known = ", ".join([*FAMILY_CONFIGS, "CLIP", "SigLIP"])
        raise UserError(f"the open_clip export takes a text tower of {known}, not {described.model_type}")
    if described.pooling not in POOLERS:
        raise UserError(f"open_clip cannot pool the {described.pooling} token of a {described.model_type} model")
    derived = ("architectures", "transformers_version", "dtype", "id2label", "label2id")
    config = {
        "hf_model_name": FAMILY_CONFIGS[described.model_type],
        "hf_tokenizer_name": FAMILY_CONFIGS[described.model_type],
        "hf_model_config": {key: value for key, value in described.config.items() if key not in derived},
        "hf_model_pretrained": False,  # the weights are in this folder's own file
        "hf_pooler_type": POOLERS[described.pooling],
        "hf_proj_type": "linear",
        "context_length": described.max_tokens,
    }
    weights = {f"text.transformer.{name}": value for name, value in text.backbone.state_dict().items()}
    # Its text projection has no bias, so our centre moves into the last layer norm, just ahead of the pooling.
    last = f"text.transformer.encoder.layer.{text.backbone.config.num_hidden_layers - 1}.output.LayerNorm.bias"
    weights[last] = weights[last] - text.projection.center
    return OpenClipTower(config, weights | {"text.proj.weight": text.projection.weight})
