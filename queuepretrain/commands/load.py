"""Open a trained model."""

import os
from typing import Any

from queuepretrain.config.schema import Precision
from queuepretrain.errors import UserError


def load(run: str | os.PathLike[str], device: str = "auto", precision: Precision = "fp32") -> Any:
    """An Embedder, a Captioner for CoCa, or a Predictor if fine-tuned. It needs no network and unpickles nothing."""
    from queuepretrain.models.folder import ModelFolder

    folder = ModelFolder(run)
    if folder.description["task"] != "retrieval":
        from queuepretrain.inference.predictor import Predictor

        return Predictor(folder, device, precision)
    if "caption" in folder.description:
        from queuepretrain.inference.captioner import Captioner

        return Captioner(folder, device, precision)
    from queuepretrain.inference.embedder import Embedder

    return Embedder(folder, device, precision)


def load_embedder(run: str | os.PathLike[str], device: str, precision: Precision) -> Any:
    model = load(run, device, precision)
    if model.task != "retrieval":
        raise UserError(f"{os.fspath(run)} is a {model.task} model: this needs a pretraining run")
    return model
