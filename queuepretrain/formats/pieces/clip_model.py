"""A plain CLIPModel or SiglipModel with its processor."""

import math
from pathlib import Path

import torch

from queuepretrain.formats.format import EmbeddingParts
from queuepretrain.formats.pieces.folding import Family, folded_image, folded_text, vit_shape
from queuepretrain.formats.pieces.probes import as_pixels, compare, probe_images, probe_texts
from queuepretrain.formats.pieces.processor_files import write_image_processor
from queuepretrain.formats.pieces.tokenizer_files import write_tokenizer
from queuepretrain.models.folder import save_weights
from queuepretrain.models.published import names
from queuepretrain.models.published.transformers_clip import TEXT, WEIGHTS, links_of
from queuepretrain.models.published.vit import TRANSFORMERS_KEYS

CLASS_STEMS = {"clip": "CLIP", "siglip": "Siglip"}


def write_clip_model(model: EmbeddingParts, family: Family, folder: Path) -> None:
    import transformers

    described, stem, shape = model.description, CLASS_STEMS[family], vit_shape(model.image)
    text = {key: getattr(model.text.backbone.config, key) for key in TEXT[family]}
    text |= {"max_position_embeddings": model.text.max_tokens, "pad_token_id": model.tokenizer.pad_id}
    vision = dict(zip(TRANSFORMERS_KEYS, shape, strict=True))
    scale = torch.tensor(-math.log(described.temperature))
    if family == "clip":
        start, end = model.tokenizer.frame()
        dim = {"projection_dim": described.embed_dim}
        text |= dim | {"bos_token_id": start, "eos_token_id": end}
        config = transformers.CLIPConfig(text_config=text, vision_config=vision | dim, **dim)
        scoring = {"logit_scale": scale}
    else:
        text |= {"projection_size": described.embed_dim, "bos_token_id": None, "eos_token_id": None}
        config = transformers.SiglipConfig(text_config=text, vision_config=vision)
        scoring = {"logit_scale": scale[None], "logit_bias": torch.tensor([described.bias or 0.0])}
    config.architectures, config.dtype = [f"{stem}Model"], torch.float32
    config.save_pretrained(folder)
    links = links_of(family, shape.depth, text["num_hidden_layers"])
    weights = names.exported(links, folded_image(model.image, family) | folded_text(model))
    save_weights(weights | scoring, folder / WEIGHTS)
    write_image_processor(model.image.description, folder, stem, f"{stem}Processor")
    write_tokenizer(model.tokenizer, folder)


def check_clip_model(model: EmbeddingParts, folder: Path) -> float:
    from transformers import AutoModel, AutoProcessor

    images, pixels = probe_images(model.image)
    texts = probe_texts(model.tokenizer.max_tokens)
    processor = AutoProcessor.from_pretrained(folder)
    inputs = processor(images=images, text=texts, padding="max_length", truncation=True, return_tensors="pt")
    outputs = AutoModel.from_pretrained(folder)(**inputs)
    pixels = as_pixels(model.image, inputs["pixel_values"], pixels)
    return max(
        compare("image model", outputs.image_embeds, model.image(pixels)),
        compare("text model", outputs.text_embeds, model.text(*model.tokenizer(texts))),
    )
