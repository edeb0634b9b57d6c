"""Small random CLIPs and SigLIPs, saved by their own libraries, and those libraries' vectors."""

import json

import numpy as np
import open_clip
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

SIZE = 32
TEXTS = ["a red square", "Men\u2019s BLUE t-shirt &amp; jeans, 1/2", "x", "green circle " * 30]
BLOCKS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = BLOCKS | {"image_size": SIZE, "patch_size": 8}


def write_photos(folder):
    """JPEGs large enough for reduced decoding. At 32 px, their crops' margins round in each possible way."""
    paths = []
    for seed, shape in enumerate([(268, 200), (200, 282), (256, 192)]):
        noise = np.random.default_rng(seed).integers(256, size=(20, 20, 3), dtype=np.uint8)
        paths.append(folder / f"{seed}.jpg")
        Image.fromarray(noise).resize(shape).save(paths[-1])
    return paths


def scrambled(model):
    """The libraries start norms at 1 and biases at 0, which would hide a tensor under the wrong name."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


def clip_tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer({token: place for place, token in enumerate(tokens)}, [], model_max_length=40)


def siglip_tokenizer():
    """It keeps capitals, as SigLIP 2's does."""
    letters = [(chr(code), -1.0) for code in (*range(33, 127), ord("▁"))]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([("<pad>", 0), ("</s>", 0), ("<unk>", 0), *letters], 2))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=40, model_input_names=["input_ids"], **special
    )


def write_transformers_clip(folder):
    text = BLOCKS | {"vocab_size": 514, "max_position_embeddings": 40, "bos_token_id": 512, "eos_token_id": 513}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=16)
    scrambled(transformers.CLIPModel(config)).save_pretrained(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": SIZE}, crop_size=SIZE)
    transformers.CLIPProcessor(images, clip_tokenizer()).save_pretrained(folder)


def write_transformers_siglip(folder):
    text = BLOCKS | {"vocab_size": 98, "max_position_embeddings": 40, "bos_token_id": None, "eos_token_id": 1}
    model = scrambled(transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=VISION)))
    model.save_pretrained(folder, max_shard_size="100KB")
    images = transformers.SiglipImageProcessor(size={"height": SIZE, "width": SIZE}, resample=2)
    transformers.SiglipProcessor(images, siglip_tokenizer()).save_pretrained(folder)


def write_open_clip(folder, model_class, config, preprocessing):
    folder.mkdir()
    model = scrambled(model_class(**{key: value for key, value in config.items() if key != "custom_text"}))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing}))


def write_open_clip_clip(folder):
    vision = {"image_size": SIZE, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2}
    text = {"context_length": 40, "vocab_size": 514, "width": 32, "heads": 2, "layers": 2}
    text |= {"hf_tokenizer_name": "own", "tokenizer_kwargs": {"clean": "lower"}}
    config = {"embed_dim": 16, "quick_gelu": True, "vision_cfg": vision, "text_cfg": text}
    write_open_clip(folder, open_clip.CLIP, config, {})
    clip_tokenizer().save_pretrained(folder)


def write_open_clip_siglip(folder):
    vision = {"image_size": SIZE, "timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map"}
    vision |= {
        "timm_proj": "none",
        "timm_model_kwargs": {"img_size": SIZE, "embed_dim": 32, "depth": 2, "num_heads": 2},
    }
    text = {"context_length": 40, "vocab_size": 98, "width": 32, "heads": 2, "layers": 2, "hf_tokenizer_name": "own"}
    text |= {"no_causal_mask": True, "proj_bias": True, "pool_type": "last", "norm_kwargs": {"eps": 1e-6}}
    text |= {"tokenizer_kwargs": {"clean": "canonicalize"}}
    config = {"embed_dim": 32, "init_logit_bias": -10, "custom_text": True, "vision_cfg": vision, "text_cfg": text}
    write_open_clip(
        folder, open_clip.CustomTextCLIP, config, {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    )
    siglip_tokenizer().save_pretrained(folder)


WRITERS = {
    "transformers_clip": write_transformers_clip,
    "transformers_siglip": write_transformers_siglip,
    "open_clip_clip": write_open_clip_clip,
    "open_clip_siglip": write_open_clip_siglip,
}


@torch.no_grad()
def library_outputs(folder, photos, texts):
    """Image vectors, text vectors and logits, by each library's documented calls."""
    images = [Image.open(path) for path in photos]
    if (folder / "open_clip_config.json").is_file():
        model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
        pixels = torch.stack([transform(image) for image in images])
        tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(texts)
        model.eval()
        return model.encode_image(pixels, True), model.encode_text(tokens, True), model.get_logits(pixels, tokens)[0]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(images=images, text=texts, padding="max_length", truncation=True, return_tensors="pt")
    outputs = transformers.AutoModel.from_pretrained(folder)(**inputs)
    return outputs.image_embeds, outputs.text_embeds, outputs.logits_per_image
