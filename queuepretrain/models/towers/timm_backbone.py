"""A timm model from its name, a hub repository or a folder, which may also be transformers' or open_clip's."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import timm

from queuepretrain.errors import UserError
from queuepretrain.models.description import ImageDescription
from queuepretrain.models.folder import SkipRandomFills
from queuepretrain.models.published.choice import read_image_encoder
from queuepretrain.models.published.source import ImageEncoder, reading


def create_backbone(
    name: str, pretrained: bool, size: tuple[int, int] | None, options: dict[str, Any]
) -> tuple[Any, ImageDescription]:
    """A headless timm model for inputs of `size`, or of its own size, and the description that rebuilds it offline."""
    published = None if timm.is_model(name.removeprefix("timm/")) else read_image_encoder(name)
    if published:
        return published_backbone(name, published, pretrained, size, options)
    base = name if pretrained else None
    if Path(name).expanduser().is_dir():
        base = None  # a path means nothing on another machine
        name = f"local-dir:{Path(name).expanduser()}"
    elif "/" in name and ":" not in name:
        name = name.removeprefix("timm/") if name.startswith("timm/") else f"hf-hub:{name}"
    name = _as_trained(name) if pretrained else name
    try:
        options = {key: value for key, value in (_stored_options(name) | options).items() if key != "num_classes"}
        try:
            sized = options | ({"img_size": list(size)} if size else {})
            backbone, options = timm.create_model(name, pretrained, num_classes=0, **sized), sized
        except TypeError:  # convolutional models take any size, and no `img_size`
            backbone = timm.create_model(name, pretrained, num_classes=0, **options)
    except Exception as error:  # timm and the hub client raise a dozen unrelated types
        raise UserError(f"cannot build the image model '{name}': {error}") from error
    source = backbone.pretrained_cfg
    size = size or getattr(getattr(backbone, "patch_embed", None), "img_size", None) or source["input_size"][1:]
    preprocessing = {"size": size, "mean": source["mean"], "std": source["std"]}
    return backbone, ImageDescription(architecture=source["architecture"], options=options, base=base, **preprocessing)


def published_backbone(
    name: str, encoder: ImageEncoder, pretrained: bool, size: tuple[int, int] | None, options: dict[str, Any]
) -> tuple[Any, ImageDescription]:
    """As `create_backbone`, for what `read_image_encoder(name)` found."""
    described = encoder.description.changed(options=encoder.description.options | options)
    try:
        with SkipRandomFills() if pretrained else nullcontext():
            backbone = described_backbone(described)
        if pretrained:
            with reading(name):
                backbone.load_state_dict(encoder.weights(), assign=True)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UserError(f"cannot build the image model '{name}': {error!s:.400}") from error
    if size:
        described = resized_backbone(backbone, described, size)
    return backbone, described if pretrained else described.changed(base=None)


def described_backbone(described: ImageDescription) -> Any:
    """With no weights yet."""
    return timm.create_model(described.architecture, num_classes=0, **described.options)


def resized_backbone(backbone: Any, described: ImageDescription, size: tuple[int, int]) -> ImageDescription:
    """Resamples the position embeddings in place, and returns the new description."""
    if size != described.size and hasattr(backbone, "set_input_size"):
        before = timm.models.get_model_args(backbone)
        backbone.set_input_size(img_size=size)
        after = timm.models.get_model_args(backbone)
        resized = {key: value for key, value in after.items() if value != before.get(key)}  # Swin's windows too
        options = described.options | json.loads(json.dumps(resized)) | {"img_size": list(size)}
        described = described.changed(options=options)
    elif size != described.size and backbone.pretrained_cfg.get("fixed_input_size"):
        raise UserError(f"{described.architecture} takes only inputs of {described.size}")
    return described.changed(size=size)


def _as_trained(name: str) -> str:
    """timm builds some CLIPs with GELU, though they were trained with QuickGELU. That network has a second name."""
    twin = name.replace("_clip_", "_clip_quickgelu_")
    return twin if twin != name and twin in timm.list_pretrained() else name


def _stored_options(name: str) -> dict[str, Any]:
    source, _, place = name.partition(":")
    match source:
        case "local-dir":
            return json.loads(Path(place, "config.json").read_bytes()).get("model_args", {})
        case "hf-hub":
            return timm.models.load_model_config_from_hf(place)[2]
    return {}
