"""Open a trained model."""

import os
from typing import Any

from queuepretrain.config.schema import Precision


def load(run: str | os.PathLike[str], device: str = "auto", precision: Precision = "fp32") -> Any:
    """The model of a run folder or a model folder. It needs no network and runs no pickled code."""
    from queuepretrain.inference.embedder import Embedder
    from queuepretrain.models.folder import ModelFolder

    return Embedder(ModelFolder(run), device, precision)
