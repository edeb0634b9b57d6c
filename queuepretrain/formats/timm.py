"""The image encoder as a timm folder. A linear classifier keeps its head."""

import copy
import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from queuepretrain.config.schema import Options
from queuepretrain.formats.format import FinetunedParts, Format, ModelParts
from queuepretrain.formats.pieces.probes import as_pixels, compare, probe_images
from queuepretrain.formats.pieces.processor_files import write_image_processor
from queuepretrain.formats.placing import OPEN_CLIP_CONFIG
from queuepretrain.models.description import ImageDescription
from queuepretrain.models.folder import save_weights
from queuepretrain.models.heads.classifier import Classifier
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.timm_backbone import create_backbone

CONFIG = "config.json"
USAGE = """
```python
import timm

model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
```
"""


class TimmFormat(Format):
    library = "timm"

    def recognises(self, folder: Path) -> bool:
        """transformers' config has the same name, and `architectures` in place of `architecture`."""
        is_timm = (folder / CONFIG).is_file() and b'"architecture"' in (folder / CONFIG).read_bytes()
        return is_timm and not (folder / OPEN_CLIP_CONFIG).is_file()

    def read(self, folder: Path, options: Options) -> ImageTower:
        return ImageTower(*create_backbone(str(folder), True, None, options))

    def usage(self, model: ModelParts) -> str:
        return USAGE

    def write(self, model: ModelParts, folder: Path) -> float:
        if isinstance(model, FinetunedParts) and isinstance(model.network, Classifier) and _is_linear(model.network):
            write_backbone(model.image, folder, model.network.linear, model.description.classes)
            ours: Callable[[Tensor], Tensor] = model.network
        else:
            write_backbone(model.image, folder)
            ours = partial(backbone_features, model.image)
        reloaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reloaded))
        images, pixels = probe_images(model.image)
        inputs = torch.stack([transform(image) for image in images])
        return compare("timm model", reloaded(inputs), ours(as_pixels(model.image, inputs, pixels)))


def write_backbone(tower: ImageTower, folder: Path, head: nn.Linear | None = None, classes: Sequence[str] = ()) -> None:
    described, backbone = tower.description, tower.backbone
    if head:
        backbone = copy.deepcopy(backbone)
        backbone.reset_classifier(len(classes))
        layers = backbone.get_classifier()
        for layer in layers if isinstance(layers, tuple) else [layers]:  # distilled DeiT averages two
            layer.weight.copy_(head.weight.view_as(layer.weight))
            layer.bias.copy_(head.bias)
    inherited = {key: backbone.pretrained_cfg.get(key) for key in ("first_conv", "classifier", "fixed_input_size")}
    preprocessing = {
        "input_size": [3, *described.size],
        "mean": described.mean,
        "std": described.std,
        "interpolation": described.preprocessing.filter,
        "crop_pct": _crop_share(described),
        "crop_mode": "center" if described.preprocessing.keeps_aspect else "squash",
        "num_classes": len(classes),
    }
    config = {
        "architecture": described.architecture,
        "num_classes": len(classes),
        "pretrained_cfg": inherited | preprocessing,
        "model_args": described.options,
    }
    if classes:
        config["label_names"] = classes
    folder.mkdir(exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
    save_weights(backbone.state_dict(), folder / "model.safetensors")


def write_wrapped_backbone(tower: ImageTower, folder: Path) -> None:
    """For transformers, which opens a timm folder as it is, and prefers an image processor of its own to timm's."""
    write_backbone(tower, folder)
    if tower.preprocessing.resizer == "transformers":
        write_image_processor(tower.description, folder, "Bit")


def _crop_share(described: ImageDescription) -> float:
    """timm divides the input size by it and rounds down."""
    side = described.size[0]
    resized = round(side * described.preprocessing.zoom)
    return side / resized if math.floor(side / (side / resized)) == resized else side / (resized + 0.5)


def backbone_features(tower: ImageTower, pixels: Tensor) -> Tensor:
    """As the backbone itself pools them, which a CoCa's tower does not."""
    return ImageTower(tower.backbone, tower.description).eval().pooled(pixels)


def _is_linear(classifier: Classifier) -> bool:
    return classifier.pooler is None and classifier.image.frames == 1
