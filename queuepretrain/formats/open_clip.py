"""A dual encoder as an open_clip `local-dir:` folder."""

import json
import math
from pathlib import Path

import torch
from torch import Tensor

from queuepretrain.config.schema import Options
from queuepretrain.errors import UserError
from queuepretrain.extras import require
from queuepretrain.formats.format import EmbeddingParts, FinetunedParts, Format, ModelParts, refuse_options
from queuepretrain.formats.placing import OPEN_CLIP_CONFIG
from queuepretrain.formats.probes import compare, probe_images, probe_texts
from queuepretrain.formats.tokenizer_files import write_tokenizer
from queuepretrain.models.description import CoCaDescription, DualEncoderDescription
from queuepretrain.models.folder import save_weights
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.timm_backbone import create_backbone

WEIGHTS, TRUNK = "open_clip_model.safetensors", "visual.trunk."

# open_clip reads a text tower's config from `hf_model_name` and never from the model's own folder. The family's hub
# config, with every value overridden, lets the folder move.
FAMILY_CONFIGS = {
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "bert": "google-bert/bert-base-uncased",
}

README = """\
# An image-text model for open_clip

This folder has all the weights, the tokenizer and the architecture. open_clip still looks up the text tower's
`config.json` under `hf_model_name` in `open_clip_config.json`. If that is a hub name, `local-dir:` alone needs the hub
or its cache. If it is a path, the folder must still be there. This call needs neither, wherever the folder is:

```python
import json, pathlib, open_clip

text = json.loads(pathlib.Path(folder, "open_clip_config.json").read_bytes())["model_cfg"]["text_cfg"]
text["hf_model_name"] = str(folder)
model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}", text_cfg=text)
tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
```
"""


class OpenClipFormat(Format):
    def recognises(self, folder: Path) -> bool:
        return (folder / OPEN_CLIP_CONFIG).is_file()

    def read(self, folder: Path, options: Options) -> ImageTower:
        refuse_options(folder, options)
        return ImageTower(*create_backbone(str(folder), True, None, options))

    def write(self, model: ModelParts, folder: Path) -> float:
        if isinstance(model, FinetunedParts):
            raise UserError("open_clip takes two towers: export a pretraining run, or this model to timm or onnx")
        if isinstance(model.description, CoCaDescription):
            raise UserError("open_clip's CoCa has another architecture: export this one to timm, transformers or onnx")
        family = model.text.backbone.config.model_type
        if family not in FAMILY_CONFIGS:
            raise UserError(f"the open_clip export takes a text tower of {', '.join(FAMILY_CONFIGS)}, not {family}")
        save_weights(_weights(model), folder / WEIGHTS)
        model.text.backbone.config.save_pretrained(folder)
        write_tokenizer(model.tokenizer, folder)
        config = _config(model.description, FAMILY_CONFIGS[family])
        (folder / OPEN_CLIP_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        (folder / "README.md").write_text(README, encoding="utf-8")
        return _check(model, folder)


def _check(model: EmbeddingParts, folder: Path) -> float:
    open_clip = require("open_clip", "open_clip")
    text = json.loads((folder / OPEN_CLIP_CONFIG).read_bytes())["model_cfg"]["text_cfg"]
    text["hf_model_name"] = str(folder)
    reloaded, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}", text_cfg=text)
    reloaded.eval()
    images, pixels = probe_images(model.image.size)
    texts = probe_texts(model.tokenizer.max_tokens)
    image_vectors = reloaded.encode_image(torch.stack([transform(image) for image in images]), normalize=True)
    text_vectors = reloaded.encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(texts), normalize=True)
    return max(
        compare("image tower", image_vectors, model.image(pixels)),
        compare("text tower", text_vectors, model.text(*model.tokenizer(texts))),
    )


def _weights(model: EmbeddingParts) -> dict[str, Tensor]:
    image, text = model.image, model.text
    weights = {TRUNK + name: value for name, value in image.backbone.state_dict().items()}
    weights |= {f"text.transformer.{name}": value for name, value in text.backbone.state_dict().items()}
    # Its text projection has no bias, so our centre moves into the last layer norm, just ahead of the mean.
    last = f"text.transformer.encoder.layer.{text.backbone.config.num_hidden_layers - 1}.output.LayerNorm.bias"
    return weights | {
        last: weights[last] - text.projection.center,
        "text.proj.weight": text.projection.weight,
        "visual.head.proj.weight": image.projection.weight,
        "visual.head.proj.bias": -image.projection.weight @ image.projection.center,
        "logit_scale": torch.tensor(-math.log(model.description.temperature)),
    }


def _config(described: DualEncoderDescription, text_model: str) -> dict[str, object]:
    image = described.image
    vision = {
        "timm_model_name": image.architecture,
        "timm_model_kwargs": image.options,
        "timm_pool": "",
        "timm_proj": "linear",
        "timm_proj_bias": True,
        "image_size": image.size[0],
    }
    text = _text_config(described, text_model)
    return {
        "model_cfg": {"embed_dim": described.embed_dim, "vision_cfg": vision, "text_cfg": text, "custom_text": True},
        "preprocess_cfg": {"mean": image.mean, "std": image.std, "interpolation": "bicubic", "resize_mode": "squash"},
    }


def _text_config(described: DualEncoderDescription, text_model: str) -> dict[str, object]:
    derived = ("architectures", "transformers_version", "dtype", "id2label", "label2id")
    return {
        "hf_model_name": text_model,
        "hf_tokenizer_name": text_model,  # for a `local-dir:`, any name makes it read the folder's own
        "hf_model_config": {key: value for key, value in described.text.config.items() if key not in derived},
        "hf_model_pretrained": False,  # the weights are in this folder's own file
        "hf_pooler_type": "mean_pooler",
        "hf_proj_type": "linear",
        "context_length": described.text.max_tokens,
    }
