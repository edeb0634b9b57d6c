"""Which format a name or a folder means."""

from pathlib import Path

from queuepretrain.config.finetuning import EncoderConfig
from queuepretrain.errors import UserError
from queuepretrain.formats.format import Format
from queuepretrain.formats.names import FORMAT_NAMES, FormatName
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.random_start import start_vit
from queuepretrain.models.towers.timm_backbone import create_backbone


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
        case "open_clip":
            from queuepretrain.formats.open_clip import OpenClipFormat

            return OpenClipFormat()
        case "onnx":
            from queuepretrain.formats.onnx import OnnxFormat

            return OnnxFormat()


def starting_encoder(init: str, config: EncoderConfig) -> ImageTower:
    """The image tower that `init` names, at its own input size and without a projection.

    `init` is `random`, a folder in any format, or the name of a timm model.
    """
    if init == "random":
        tower = ImageTower(*create_backbone(config.model, False, None, config.options))
        start_vit(tower)
        return tower
    folder = Path(init).expanduser()
    for candidate in map(format_named, FORMAT_NAMES):
        if candidate.recognises(folder):
            return candidate.read(folder, config.options)
    if folder.is_absolute() or folder.is_dir():
        raise UserError(f"init={init} is not a run, a model folder, or a timm, transformers or open_clip export")
    try:
        return ImageTower(*create_backbone(init, True, None, config.options))
    except UserError as error:
        raise UserError(f"init={init} is no folder, and {error}") from None
