"""Building a fine-tuning model: the encoder that `init` names, and a task's head on it."""

import json
from pathlib import Path

from safetensors.torch import load_file

from queuepretrain.config.finetuning import EncoderConfig
from queuepretrain.errors import UserError
from queuepretrain.models.folder import DESCRIPTION, ModelFolder
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.random_start import start_vit
from queuepretrain.models.towers.timm_backbone import create_backbone


def starting_encoder(init: str, config: EncoderConfig) -> ImageTower:
    """At its own input size, and without a projection."""
    path = Path(init)
    if init == "random":
        tower = ImageTower(*create_backbone(config.model, False, None, config.options))
        start_vit(tower)
        return tower
    if (path / DESCRIPTION).is_file() or (path / "run.json").is_file():
        folder = ModelFolder(path)
        tower = ImageTower.from_description(folder.description.image.changed(frames=1, queries=0))
        tower.backbone.load_state_dict(folder.weights("image.backbone."))
        return tower
    if (path / "open_clip_config.json").is_file():
        return _from_open_clip(path)
    path = path / "image" if (path / "image/config.json").is_file() else path
    if path.is_absolute() and not (path / "config.json").is_file():
        raise UserError(f"init={init} is not a run, a model folder, or a timm, transformers or open_clip export")
    try:
        return ImageTower(*create_backbone(str(path), True, None, config.options))
    except UserError as error:
        raise error if path.is_absolute() else UserError(f"init={init} is no folder, and {error}") from None


def _from_open_clip(folder: Path) -> ImageTower:
    try:
        config = json.loads((folder / "open_clip_config.json").read_text(encoding="utf-8"))
        vision, weights = config["model_cfg"]["vision_cfg"], load_file(folder / "open_clip_model.safetensors")
        side = vision["image_size"]
        backbone, description = create_backbone(vision["timm_model_name"], False, None, vision["timm_model_kwargs"])
        preprocessing = config["preprocess_cfg"]
        description = description.changed(mean=preprocessing["mean"], std=preprocessing["std"], size=(side, side))
    except (KeyError, OSError) as error:
        raise UserError(f"{folder} is not an open_clip folder that `export` wrote: {error!r}") from None
    backbone.load_state_dict({k.removeprefix("visual.trunk."): v for k, v in weights.items() if "visual.trunk." in k})
    return ImageTower(backbone, description)
