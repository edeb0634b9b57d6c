"""A dual encoder as an open_clip `local-dir:` folder."""

import json
import math
from pathlib import Path

import torch

from queuepretrain.config.schema import Options
from queuepretrain.errors import UserError
from queuepretrain.extras import require
from queuepretrain.formats.format import EmbeddingParts, FinetunedParts, Format, ModelParts, refuse_options
from queuepretrain.formats.pieces import open_clip_towers
from queuepretrain.formats.pieces.folding import FAMILIES
from queuepretrain.formats.pieces.probes import as_pixels, compare, probe_images, probe_texts
from queuepretrain.formats.pieces.tokenizer_files import write_tokenizer
from queuepretrain.formats.placing import OPEN_CLIP_CONFIG
from queuepretrain.models.description import CoCaDescription, ImageDescription
from queuepretrain.models.folder import save_weights
from queuepretrain.models.published.open_clip import WEIGHTS
from queuepretrain.models.published.source import Json
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.timm_backbone import create_backbone

USAGE = """
```python
import open_clip

model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
```
"""
WRAPPED_USAGE = """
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
    library = "open_clip"

    def recognises(self, folder: Path) -> bool:
        return (folder / OPEN_CLIP_CONFIG).is_file()

    def read(self, folder: Path, options: Options) -> ImageTower:
        refuse_options(folder, options)
        return ImageTower(*create_backbone(str(folder), True, None, options))

    def usage(self, model: ModelParts) -> str:
        return USAGE if model.description.text and model.description.text.model_type in FAMILIES else WRAPPED_USAGE

    def write(self, model: ModelParts, folder: Path) -> float:
        if isinstance(model, FinetunedParts):
            raise UserError("open_clip takes two towers: export a pretraining run, or this model to timm or onnx")
        if isinstance(model.description, CoCaDescription):
            raise UserError("open_clip's CoCa has another architecture: export this one to timm, transformers or onnx")
        described = model.description
        if described.image.preprocessing.zoom > 1:
            raise UserError("open_clip cannot crop inside both edges, as this image tower does: export it elsewhere")
        image, text = open_clip_towers.image_tower(model), open_clip_towers.text_tower(model)
        config = {"embed_dim": described.embed_dim, "vision_cfg": image.config, "text_cfg": text.config}
        config |= {"custom_text": True, "quick_gelu": open_clip_towers.uses_quick_gelu(model)}
        scoring = {"logit_scale": torch.tensor(-math.log(described.temperature))}
        if described.bias is not None:
            config["init_logit_bias"], scoring["logit_bias"] = described.bias, torch.tensor(described.bias)
        save_weights(image.weights | text.weights | scoring, folder / WEIGHTS)
        if "hf_model_name" in text.config:
            model.text.backbone.config.save_pretrained(folder)
        write_tokenizer(model.tokenizer, folder)
        stored = {"model_cfg": config, "preprocess_cfg": _preprocessing(described.image)}
        (folder / OPEN_CLIP_CONFIG).write_text(json.dumps(stored, indent=2), encoding="utf-8")
        return _check(model, folder, text.config)


def _preprocessing(image: ImageDescription) -> Json:
    mode = "shortest" if image.preprocessing.keeps_aspect else "squash"
    return {"mean": image.mean, "std": image.std, "interpolation": image.preprocessing.filter, "resize_mode": mode}


def _check(model: EmbeddingParts, folder: Path, text_config: Json) -> float:
    open_clip = require("open_clip", "open_clip")
    offline = {"text_cfg": text_config | {"hf_model_name": str(folder)}} if "hf_model_name" in text_config else {}
    reloaded, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}", **offline)
    reloaded.eval()
    images, pixels = probe_images(model.image)
    texts = probe_texts(model.tokenizer.max_tokens)
    inputs = torch.stack([transform(image) for image in images])
    image_vectors = reloaded.encode_image(inputs, normalize=True)
    text_vectors = reloaded.encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(texts), normalize=True)
    return max(
        compare("image tower", image_vectors, model.image(as_pixels(model.image, inputs, pixels))),
        compare("text tower", text_vectors, model.text(*model.tokenizer(texts))),
    )
