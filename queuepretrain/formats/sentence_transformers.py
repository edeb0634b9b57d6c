"""A dual encoder as a folder that `SentenceTransformer(path)` opens, made of that library's own modules."""

import json
from pathlib import Path
from typing import Any

from queuepretrain.config.schema import Options
from queuepretrain.errors import UserError
from queuepretrain.extras import require
from queuepretrain.formats.format import EmbeddingParts, FinetunedParts, Format, ModelParts
from queuepretrain.formats.pieces.clip_model import write_clip_model
from queuepretrain.formats.pieces.folding import family_of
from queuepretrain.formats.pieces.probes import as_pixels, compare, probe_images, probe_texts
from queuepretrain.formats.pieces.tokenizer_files import write_tokenizer
from queuepretrain.formats.timm import TimmFormat, write_wrapped_backbone
from queuepretrain.models.description import SIGLIP_TEXT, CoCaDescription
from queuepretrain.models.published.sentence_model import POOLINGS
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.timm_backbone import create_backbone
from queuepretrain.models.towers.tower import Projection

MODULES, IMAGE_ROUTE = "modules.json", "image_0_Transformer"
POOLED = {"method": "forward", "method_output_name": "pooler_output"}

USAGE = """
```python
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(folder)
similarities = model.similarity(model.encode(texts), model.encode(images))
```
"""


class SentenceTransformersFormat(Format):
    library = "sentence-transformers"

    def recognises(self, folder: Path) -> bool:
        return (folder / MODULES).is_file()

    def read(self, folder: Path, options: Options) -> ImageTower:
        if TimmFormat().recognises(folder / IMAGE_ROUTE):
            return TimmFormat().read(folder / IMAGE_ROUTE, options)
        return ImageTower(*create_backbone(str(folder), True, None, options))

    def usage(self, model: ModelParts) -> str:
        return USAGE

    def write(self, model: ModelParts, folder: Path) -> float:
        if isinstance(model, FinetunedParts) or isinstance(model.description, CoCaDescription):
            raise UserError("sentence-transformers takes a dual encoder: export this model to onnx or timm")
        library = require("sentence_transformers", "sentence_transformers")
        family, preprocessing = family_of(model), model.image.preprocessing
        # transformers' processors may place a crop a pixel away from where open_clip does. timm's do not.
        if family and not (preprocessing.crops and preprocessing.resizer == "pillow"):
            write_clip_model(model, family, folder)
            modules = _whole_model(model, folder)
        else:
            modules = _routes(model, folder)
        listed = [
            {"idx": place, "name": str(place), "path": path, "type": f"{kind.__module__}.{kind.__name__}"}
            for place, (path, kind) in enumerate(modules)
        ]
        _write_json(folder / MODULES, listed)
        settings = {"model_type": "SentenceTransformer", "similarity_fn_name": "cosine", "prompts": {}}
        settings["__version__"] = {"sentence_transformers": library.__version__}
        _write_json(folder / "config_sentence_transformers.json", settings)
        return _check(model, library.SentenceTransformer(str(folder), device="cpu"))


Placed = list[tuple[str, type]]  # each module's folder and class


def _whole_model(model: EmbeddingParts, folder: Path) -> Placed:
    from sentence_transformers.base.modules import Normalize, Transformer

    features = {side: POOLED | {"method": f"get_{side}_features"} for side in ("text", "image")}
    padding = {"text": {"padding": "max_length"}} if model.tokenizer.pad_to else {}
    _write_reader(folder, features, "sentence_embedding", processing_kwargs=padding)
    return [("", Transformer), _saved(Normalize(), folder, "1_Normalize")]


def _routes(model: EmbeddingParts, folder: Path) -> Placed:
    """A Router sends images and texts each through their own tower and projection."""
    from sentence_transformers.base.modules import Normalize, Router

    routes = {} if model.description.images_only else {"text": _text_route(model, folder)}
    routes["image"] = _image_route(model.image, folder)
    config = {
        "types": {path: f"{kind.__module__}.{kind.__name__}" for route in routes.values() for path, kind in route},
        "structure": {side: [path for path, _ in route] for side, route in routes.items()},
        # Without these, `encode_query` and `encode_document` would look for routes of those names.
        "parameters": {"route_mappings": {str((None, side)): side for side in routes}},
    }
    _write_json(folder / Router.config_file_name, config)
    return [("", Router), _saved(Normalize(), folder, "1_Normalize")]


def _image_route(tower: ImageTower, folder: Path) -> Placed:
    from sentence_transformers.base.modules import Transformer

    write_wrapped_backbone(tower, folder / IMAGE_ROUTE)
    _write_reader(folder / IMAGE_ROUTE, {"image": POOLED}, "sentence_embedding")
    return [(IMAGE_ROUTE, Transformer), _saved(_dense(tower.projection), folder, "image_1_Dense")]


def _text_route(model: EmbeddingParts, folder: Path) -> Placed:
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    tower, place = model.text, "text_0_Transformer"
    if model.description.text.model_type == SIGLIP_TEXT:
        raise UserError("transformers opens SigLIP's text tower only beside SigLIP's image tower: export to onnx")
    tower.backbone.save_pretrained(folder / place)
    write_tokenizer(model.tokenizer, folder / place)
    states = POOLED | {"method_output_name": "last_hidden_state"}
    # Otherwise every load would warn that a pooler, which is never read, has no weights.
    unpooled = {"add_pooling_layer": False} if getattr(tower.backbone, "pooler", True) is None else {}
    _write_reader(folder / place, {"text": states}, "token_embeddings", model_kwargs=unpooled)
    mode = next(theirs for theirs, ours in POOLINGS.items() if ours == tower.pooling)
    pooling = _saved(Pooling(tower.width, mode), folder, "text_1_Pooling")
    return [(place, Transformer), pooling, _saved(_dense(tower.projection), folder, "text_2_Dense")]


def _dense(projection: Projection) -> Any:
    from sentence_transformers.base.modules import Dense

    weight = projection.weight.data
    dim, width = weight.shape
    return Dense(width, dim, activation_function=None, init_weight=weight, init_bias=-weight @ projection.center)


def _saved(module: Any, folder: Path, place: str) -> tuple[str, type]:
    (folder / place).mkdir()
    module.save(str(folder / place))
    return place, type(module)


def _write_reader(folder: Path, methods: dict[str, dict[str, str]], output: str, **more: object) -> None:
    """The settings of a Transformer module: which method of the model serves each kind of input."""
    settings = {"transformer_task": "feature-extraction", "modality_config": methods, "module_output_name": output}
    _write_json(folder / "sentence_bert_config.json", settings | more)


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def _check(model: EmbeddingParts, reloaded: Any) -> float:
    images, pixels = probe_images(model.image)
    pixels = as_pixels(model.image, reloaded.preprocess(images)["pixel_values"], pixels)
    difference = compare("image tower", reloaded.encode(images, show_progress_bar=False), model.image(pixels))
    if model.description.images_only:
        return difference
    texts = probe_texts(model.tokenizer.max_tokens)
    ours = model.text(*model.tokenizer(texts))
    return max(difference, compare("text tower", reloaded.encode(texts, show_progress_bar=False), ours))
