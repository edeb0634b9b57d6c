"""Score a model with the metrics that fit it and the data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from queuepretrain.commands.load import load
from queuepretrain.config.loader import validate
from queuepretrain.config.schema import Precision, ReadConfig


def evaluate(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str],
    templates: Sequence[str] | None = None,
    device: str = "auto",
    precision: Precision = "fp32",
    **reading: Any,
) -> dict[str, Any]:
    """Retrieval recall in % on captioned images; zero-shot accuracy from 0 to 1 on labelled ones."""
    config = validate(ReadConfig, reading)
    from queuepretrain.inference.evaluation import evaluate_embedder

    return evaluate_embedder(load(run, device, precision), Path(data), config, templates)
