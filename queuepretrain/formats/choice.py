"""Which format a name or a folder means."""

import re
from pathlib import Path

import timm

from queuepretrain.config.finetuning import EncoderConfig
from queuepretrain.errors import UserError
from queuepretrain.formats.format import Format
from queuepretrain.formats.names import FORMAT_NAMES, FormatName
from queuepretrain.models.folder import DESCRIPTION
from queuepretrain.models.published.choice import read_image_encoder
from queuepretrain.models.published.hub import hub_file, hub_folder, hub_name
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.random_start import start_vit
from queuepretrain.models.towers.timm_backbone import create_backbone, published_backbone


def format_named(name: FormatName) -> Format:
    match name:
        case "model":
            from queuepretrain.formats.native import NativeFormat

            return NativeFormat()
        case "timm":
            from queuepretrain.formats.timm import TimmFormat

            return TimmFormat()
        case "transformers":
            from queuepretrain.formats.transformers import TransformersFormat

            return TransformersFormat()
        case "sentence_transformers":
            from queuepretrain.formats.sentence_transformers import SentenceTransformersFormat

            return SentenceTransformersFormat()
        case "open_clip":
            from queuepretrain.formats.open_clip import OpenClipFormat

            return OpenClipFormat()
        case "onnx":
            from queuepretrain.formats.onnx import OnnxFormat

            return OnnxFormat()


def starting_encoder(init: str, config: EncoderConfig) -> ImageTower:
    """The image tower that `init` names, at its own input size and without a projection.

    `init` is `random`, a folder in any format, a hub name, or the name of a timm model.
    """
    if init == "random":
        tower = ImageTower(*create_backbone(config.model, False, None, config.options))
        start_vit(tower)
        return tower
    folder = Path(init).expanduser()
    for candidate in map(format_named, FORMAT_NAMES):
        if candidate.recognises(folder):
            return candidate.read(folder, config.options)
    # timm's own copy of a CLIP may lack its activation, so the open_clip files beside it come first.
    is_plain_timm = timm.is_model(init.removeprefix("timm/")) and not re.search("clip|siglip", init)
    published = None if is_plain_timm else read_image_encoder(init)
    if published:
        return ImageTower(*published_backbone(init, published, True, None, config.options))
    repository = None if is_plain_timm else hub_name(init)
    if repository and hub_file(repository, DESCRIPTION):
        return format_named("model").read(hub_folder(repository), config.options)
    if folder.is_absolute() or folder.is_dir() or ("/" in init and ":" not in init and not hub_name(init)):
        raise UserError(f"init={init} is not a run, a model folder, or a timm, transformers or open_clip model")
    try:
        return ImageTower(*create_backbone(init, True, None, config.options))
    except UserError as error:
        raise UserError(f"init={init} is no folder, and {error}") from None
