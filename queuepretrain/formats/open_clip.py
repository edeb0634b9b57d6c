"""A dual encoder as an open_clip `local-dir:` folder."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from queuepretrain.errors import UserError
from queuepretrain.extras import require
from queuepretrain.formats.source import PROBE_TEXTS, Source, compare

log = logging.getLogger(__name__)

# open_clip reads a text tower's config from `hf_model_name` and never from the model's own folder. The family's hub
# config, with every value overridden, lets the folder move.
FAMILY_CONFIGS = {
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "bert": "google-bert/bert-base-uncased",
}


def export_open_clip(source: Source, folder: Path, final_folder: Path) -> float:
    image, text, tokenizer = source.image, source.text, source.tokenizer
    if text is None or tokenizer is None:
        raise UserError("open_clip takes two towers: export a pretraining run, or this model to timm or onnx")
    family = text.backbone.config.model_type
    if family not in FAMILY_CONFIGS:
        raise UserError(f"the open_clip export takes a text tower of {', '.join(FAMILY_CONFIGS)}, not {family}")
    open_clip = require("open_clip", "open_clip")
    save_file(_weights(source), folder / "open_clip_model.safetensors")
    text.backbone.config.save_pretrained(folder)
    source.save_tokenizer(folder)

    def write_config(text_model: str) -> None:
        (folder / "open_clip_config.json").write_text(json.dumps(_config(source, text_model), indent=2), "utf-8")

    try:
        AutoConfig.from_pretrained(FAMILY_CONFIGS[family])
        reachable = True
    except OSError:
        reachable = False
        log.warning("the hub is out of reach, so open_clip_config.json names this folder: edit it if you move it")
    write_config(FAMILY_CONFIGS[family] if reachable else str(folder))
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    images, pixels = source.probe_images()
    theirs = model.eval().encode_image(torch.stack([transform(one) for one in images]), normalize=True)
    tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(PROBE_TEXTS)
    if not reachable:
        write_config(str(final_folder))
    return max(
        compare("image tower", theirs, image(pixels)),
        compare("text tower", model.encode_text(tokens, normalize=True), text(*tokenizer(PROBE_TEXTS))),
    )


def _weights(source: Source) -> dict[str, torch.Tensor]:
    image, text = source.image, source.text
    assert text
    weights = {f"visual.trunk.{name}": value for name, value in image.backbone.state_dict().items()}
    weights |= {f"text.transformer.{name}": value for name, value in text.backbone.state_dict().items()}
    # Its text projection has no bias, so our centre moves into the last layer norm, just ahead of the mean.
    last = f"text.transformer.encoder.layer.{text.backbone.config.num_hidden_layers - 1}.output.LayerNorm.bias"
    return weights | {
        last: weights[last] - text.projection.center,
        "text.proj.weight": text.projection.weight,
        "visual.head.proj.weight": image.projection.weight,
        "visual.head.proj.bias": -image.projection.weight @ image.projection.center,
        "logit_scale": torch.tensor(-math.log(source.description.temperature)),
    }


def _config(source: Source, text_model: str) -> dict[str, Any]:
    image, text = source.description.image.model_dump(), source.description.text.model_dump()
    derived = ("architectures", "transformers_version", "dtype", "id2label", "label2id")
    vision_config = {
        "timm_model_name": image["architecture"],
        "timm_model_kwargs": image["options"],
        "timm_pool": "",
        "timm_proj": "linear",
        "timm_proj_bias": True,
        "image_size": image["size"][0],
    }
    text_config = {
        "hf_model_name": text_model,
        "hf_tokenizer_name": text_model,
        "hf_model_config": {key: value for key, value in text["config"].items() if key not in derived},
        "hf_pooler_type": "mean_pooler",
        "hf_proj_type": "linear",
        "context_length": text["max_tokens"],
    }
    model = {"embed_dim": source.description.embed_dim, "vision_cfg": vision_config, "text_cfg": text_config}
    preprocessing = {"mean": image["mean"], "std": image["std"], "interpolation": "bicubic", "resize_mode": "squash"}
    return {"model_cfg": model | {"custom_text": True}, "preprocess_cfg": preprocessing}
