"""Open a trained model."""

import os
from typing import Any

from queuepretrain.config.schema import Precision


def load(run: str | os.PathLike[str], device: str = "auto", precision: Precision = "fp32") -> Any:
    """A run's or a model folder's Embedder, or Predictor if fine-tuned. It needs no network and unpickles nothing."""
    from queuepretrain.models.folder import ModelFolder

    folder = ModelFolder(run)
    if folder.description["task"] == "retrieval":
        from queuepretrain.inference.embedder import Embedder

        return Embedder(folder, device, precision)
    from queuepretrain.inference.predictor import Predictor

    return Predictor(folder, device, precision)
