"""A plain CLIPModel or SiglipModel; or `image/` and `text/` folders for `AutoModel` and their projections."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from queuepretrain.config.schema import Options
from queuepretrain.errors import UserError
from queuepretrain.formats.format import EmbeddingParts, FinetunedParts, Format, ModelParts
from queuepretrain.formats.pieces.clip_model import CLASS_STEMS, check_clip_model, write_clip_model
from queuepretrain.formats.pieces.folding import FAMILIES, family_of
from queuepretrain.formats.pieces.probes import as_pixels, compare, probe_images, probe_texts
from queuepretrain.formats.pieces.tokenizer_files import write_tokenizer
from queuepretrain.formats.placing import OPEN_CLIP_CONFIG
from queuepretrain.formats.timm import TimmFormat, backbone_features, write_wrapped_backbone
from queuepretrain.models.description import CoCaDescription, Pooling
from queuepretrain.models.folder import save_weights
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.text import pool
from queuepretrain.models.towers.timm_backbone import create_backbone

PROJECTIONS = "projections.safetensors"
WHOLE_USAGE = """
```python
from transformers import AutoProcessor, {stem}Model

model, processor = {stem}Model.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
inputs = processor(images=images, text=texts, padding="max_length", truncation=True, return_tensors="pt")
outputs = model(**inputs)  # image_embeds, text_embeds, logits_per_image
```
"""
IMAGE_USAGE = "`AutoModel` and `AutoImageProcessor` open `image/`. Its features are the model's `pooler_output`."
TEXT_USAGE = """
`AutoModel` and `AutoTokenizer` open `text/`. Its features are the {pooling} of `last_hidden_state` over the real
tokens. For an embedding, apply that side's weight and bias from `projections.safetensors`, and normalise.
"""


class TransformersFormat(Format):
    """`image/` is a timm folder, which transformers opens as it is."""

    library = "transformers"

    def recognises(self, folder: Path) -> bool:
        if any((folder / other).is_file() for other in ("modules.json", OPEN_CLIP_CONFIG)):
            return False
        is_whole = (folder / "config.json").is_file() and not TimmFormat().recognises(folder)
        return is_whole or TimmFormat().recognises(folder / "image")

    def read(self, folder: Path, options: Options) -> ImageTower:
        if TimmFormat().recognises(folder / "image"):
            folder = folder / "image"
        return ImageTower(*create_backbone(str(folder), True, None, options))

    def usage(self, model: ModelParts) -> str:
        family = family_of(model) if isinstance(model, EmbeddingParts) else None
        if family:
            return WHOLE_USAGE.format(stem=CLASS_STEMS[family])
        both = _with_text(model)
        return IMAGE_USAGE + (TEXT_USAGE.format(pooling=both.text.pooling) if both else "")

    def write(self, model: ModelParts, folder: Path) -> float:
        from transformers import AutoImageProcessor, AutoModel

        if isinstance(model, EmbeddingParts) and model.description.text.model_type in FAMILIES:
            family = family_of(model)
            if family is None:
                raise UserError(
                    "neither CLIPModel nor SiglipModel has this image tower: export it to open_clip or onnx"
                )
            write_clip_model(model, family, folder)
            return check_clip_model(model, folder)

        write_wrapped_backbone(model.image, folder / "image")
        images, pixels = probe_images(model.image)
        inputs = AutoImageProcessor.from_pretrained(folder / "image")(images, return_tensors="pt")
        pixels = as_pixels(model.image, inputs["pixel_values"], pixels)
        image_features = AutoModel.from_pretrained(folder / "image")(**inputs).pooler_output
        both = _with_text(model)
        if both is None:
            return compare("image model", image_features, backbone_features(model.image, pixels))

        model = both
        model.text.backbone.save_pretrained(folder / "text")
        write_tokenizer(model.tokenizer, folder / "text")
        save_weights(_projections(model), folder / PROJECTIONS)
        texts = probe_texts(model.tokenizer.max_tokens)
        text_features = _text_features(folder / "text", texts, model.text.pooling)
        return max(
            compare("image model", _embedded(folder, "image", image_features), model.image(pixels)),
            compare("text model", _embedded(folder, "text", text_features), model.text(*model.tokenizer(texts))),
        )


def _with_text(model: ModelParts) -> EmbeddingParts | None:
    """transformers has no model with CoCa's poolers and causal text tower."""
    return None if isinstance(model, FinetunedParts) or isinstance(model.description, CoCaDescription) else model


def _projections(model: EmbeddingParts) -> dict[str, Tensor]:
    weights = {}
    for side, projection in (("image", model.image.projection), ("text", model.text.projection)):
        weights[f"{side}.weight"] = projection.weight.data
        weights[f"{side}.bias"] = -projection.weight @ projection.center
    return weights


def _text_features(folder: Path, texts: list[str], pooling: Pooling) -> Tensor:
    from transformers import AutoModel, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, truncation=True, return_tensors="pt")
    hidden = AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    return pool(hidden, inputs["attention_mask"], pooling)


def _embedded(folder: Path, side: str, features: Tensor) -> Tensor:
    saved = load_file(folder / PROJECTIONS)
    return functional.normalize(functional.linear(features, saved[f"{side}.weight"], saved[f"{side}.bias"]))
