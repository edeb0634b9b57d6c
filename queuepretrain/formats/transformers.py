"""`image/` and `text/` folders for `AutoModel`, and the projections beside them."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from queuepretrain.config.schema import Options
from queuepretrain.formats.format import EmbeddingParts, FinetunedParts, Format, ModelParts
from queuepretrain.formats.probes import compare, probe_images, probe_texts
from queuepretrain.formats.timm import TimmFormat, backbone_features, write_backbone
from queuepretrain.formats.tokenizer_files import write_tokenizer
from queuepretrain.models.description import CoCaDescription
from queuepretrain.models.folder import save_weights
from queuepretrain.models.towers.image import ImageTower

PROJECTIONS = "projections.safetensors"


class TransformersFormat(Format):
    """`image/` is a timm folder, which transformers opens as it is."""

    def recognises(self, folder: Path) -> bool:
        return TimmFormat().recognises(folder / "image")

    def read(self, folder: Path, options: Options) -> ImageTower:
        return TimmFormat().read(folder / "image", options)

    def write(self, model: ModelParts, folder: Path) -> float:
        from transformers import AutoImageProcessor, AutoModel

        write_backbone(model.image, folder / "image")
        images, pixels = probe_images(model.image.size)
        inputs = AutoImageProcessor.from_pretrained(folder / "image")(images, return_tensors="pt")
        image_features = AutoModel.from_pretrained(folder / "image")(**inputs).pooler_output
        # transformers has no model with CoCa's poolers and causal text tower.
        if isinstance(model, FinetunedParts) or isinstance(model.description, CoCaDescription):
            return compare("image model", image_features, backbone_features(model.image, pixels))

        model.text.backbone.save_pretrained(folder / "text")
        write_tokenizer(model.tokenizer, folder / "text")
        save_weights(_projections(model), folder / PROJECTIONS)
        texts = probe_texts(model.tokenizer.max_tokens)
        text_features = _text_features(folder / "text", texts)
        return max(
            compare("image model", _embedded(folder, "image", image_features), model.image(pixels)),
            compare("text model", _embedded(folder, "text", text_features), model.text(*model.tokenizer(texts))),
        )


def _projections(model: EmbeddingParts) -> dict[str, Tensor]:
    weights = {}
    for side, projection in (("image", model.image.projection), ("text", model.text.projection)):
        weights[f"{side}.weight"] = projection.weight.data
        weights[f"{side}.bias"] = -projection.weight @ projection.center
    return weights


def _text_features(folder: Path, texts: list[str]) -> Tensor:
    from transformers import AutoModel, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, truncation=True, return_tensors="pt")
    hidden = AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    mask = inputs["attention_mask"][..., None]
    return (hidden * mask).sum(1) / mask.sum(1)


def _embedded(folder: Path, side: str, features: Tensor) -> Tensor:
    saved = load_file(folder / PROJECTIONS)
    return functional.normalize(functional.linear(features, saved[f"{side}.weight"], saved[f"{side}.bias"]))
