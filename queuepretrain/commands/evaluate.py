"""Score a model with the metrics that fit it and the data."""

import os
from collections.abc import Sequence
from typing import Any

from queuepretrain.commands.load import load
from queuepretrain.config.data import ReadConfig, as_source
from queuepretrain.config.loader import validate
from queuepretrain.config.schema import Precision


def evaluate(
    run: str | os.PathLike[str],
    data: object,
    templates: Sequence[str] | None = None,
    device: str = "auto",
    precision: Precision = "fp32",
    beams: int | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Retrieval recall in %; zero-shot accuracy and a fine-tuned model's scores from 0 to 1."""
    config = validate(ReadConfig, reading)
    from queuepretrain.inference.embedder import Embedder
    from queuepretrain.inference.evaluation import evaluate_embedder

    model = load(run, device, precision)
    if isinstance(model, Embedder):
        return evaluate_embedder(model, as_source(data), config, templates, beams)
    from queuepretrain.inference.predictor import Predictor

    assert isinstance(model, Predictor)
    return model.evaluate(as_source(data), config)
