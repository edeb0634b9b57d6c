"""The image encoder as a timm folder. A linear classifier keeps its head."""

import copy
import json
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save_file

from queuepretrain.formats.source import Source, compare
from queuepretrain.models.heads.base import Classifier


def write_timm_folder(source: Source, folder: Path, with_head: bool) -> Any:
    """Returns the timm model that was written."""
    described, model, network = source.image.description.model_dump(), source.image.backbone, source.network
    classes = []
    if with_head and isinstance(network, Classifier) and not network.pooler and source.image.frames == 1:
        model, classes = copy.deepcopy(model), source.description.classes
        model.reset_classifier(len(classes))
        heads = model.get_classifier()
        for head in heads if isinstance(heads, tuple) else [heads]:  # distilled DeiT averages two
            head.weight.copy_(network.linear.weight.view_as(head.weight))
            head.bias.copy_(network.linear.bias)
    preprocessing = {key: model.pretrained_cfg.get(key) for key in ("first_conv", "classifier", "fixed_input_size")} | {
        "input_size": [3, *described["size"]],
        "mean": described["mean"],
        "std": described["std"],
        "interpolation": "bicubic",
        "crop_pct": 1.0,
        "crop_mode": "squash",
        "num_classes": len(classes),
    }
    config = {"architecture": described["architecture"], "num_classes": len(classes), "pretrained_cfg": preprocessing}
    config |= {"model_args": described["options"]} | ({"label_names": classes} if classes else {})
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    return model


def export_timm(source: Source, folder: Path) -> float:
    written = write_timm_folder(source, folder, with_head=True)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images, pixels = source.probe_images()
    ours = source.network(pixels) if source.network and written.num_classes else source.image.pooled(pixels)
    return compare("timm model", model(torch.stack([transform(image) for image in images])), ours)
