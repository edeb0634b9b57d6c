"""Image-text pretraining with two feature queues. Names load on first use, so that importing this is instant."""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "pretrain": "commands.pretrain",
    "pretrain_config": "commands.pretrain",
    "finetune": "commands.finetune",
    "finetune_config": "commands.finetune",
    "export": "commands.export",
    "load": "commands.load",
    "embed": "commands.embed",
    "evaluate": "commands.evaluate",
    "predict": "commands.predict",
    "demo": "commands.demo",
    "sweep": "commands.sweep",
    "check_data": "commands.data.check",
    "pack_data": "commands.data.pack",
    "count_clicks": "commands.data.clicks",
    "search": "commands.search",
    "open_index": "commands.search",
    "submit": "commands.submit",
    "serve": "server.serve",
    "FeatureQueue": "objectives.queue",
    "QueueInfoNCE": "objectives.infonce",
    "caption_loss": "objectives.captioning",
    "click_distance": "objectives.clicks",
    "DualEncoder": "models.dual_encoder",
    "PairDataModule": "training.pair_data",
    "PretrainModule": "training.pretraining",
    "CoCaModule": "training.captioning",
    "ClickModule": "training.clicks",
    "FinetuneModule": "training.finetuning",
    "save_pretrained": "runs.pretraining",
    "Run": "training.run",
    "UserError": "errors",
    "TrainingDivergedError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
