"""Open a trained model."""

import os
from typing import TYPE_CHECKING

from queuepretrain.config.schema import InferencePrecision
from queuepretrain.errors import UserError

if TYPE_CHECKING:
    from queuepretrain.inference.embedder import Embedder
    from queuepretrain.inference.loaded import LoadedModel


def load(run: str | os.PathLike[str], device: str = "auto", precision: InferencePrecision = "fp32") -> "LoadedModel":
    """An Embedder, a Captioner for CoCa, or a Predictor if fine-tuned. It unpickles nothing."""
    from queuepretrain.models.description import CoCaDescription, DualEncoderDescription
    from queuepretrain.models.folder import ModelFolder

    folder = ModelFolder(run)
    match folder.description:
        case CoCaDescription():
            from queuepretrain.inference.captioner import Captioner

            return Captioner(folder, device, precision)
        case DualEncoderDescription():
            from queuepretrain.inference.embedder import Embedder

            return Embedder(folder, device, precision)
    from queuepretrain.inference.predictor import Predictor

    return Predictor(folder, device, precision)


def load_embedder(
    run: str | os.PathLike[str], device: str = "auto", precision: InferencePrecision = "fp32"
) -> "Embedder":
    from queuepretrain.inference.embedder import Embedder

    model = load(run, device, precision)
    if not isinstance(model, Embedder):
        raise UserError(f"{os.fspath(run)} is a {model.task} model: this needs a pretraining run")
    return model
