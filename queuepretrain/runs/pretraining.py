"""A pretraining run, from checked settings and data to a model folder."""

from pathlib import Path

import torch

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.splits import Splits
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.folder import model_card, save_model
from queuepretrain.training.captioning import CoCaModule, build_coca
from queuepretrain.training.clicks import ClickModule
from queuepretrain.training.loop import train
from queuepretrain.training.pair_data import PairDataModule
from queuepretrain.training.pretraining import PretrainModule
from queuepretrain.training.run import Run

MODULES: dict[str, type[PretrainModule]] = {"contrastive": PretrainModule, "coca": CoCaModule, "clicks": ClickModule}


def run_pretraining(run: Run, config: PretrainConfig, splits: Splits) -> None:
    torch.manual_seed(config.train.seed)
    encoder = build_coca(config, splits) if config.objective == "coca" else DualEncoder.from_config(config)
    data = PairDataModule(config, encoder, splits)
    splits.report(data.tokenizer)
    module = MODULES[config.objective](data.config, encoder)
    train(run, module, data, lambda folder: save_pretrained(folder, module, data), "pairs")


def save_pretrained(folder: str | Path, module: PretrainModule, data: PairDataModule) -> None:
    """Write the folder that `load` opens."""
    config, encoder = module.config, module.encoder
    facts = {
        "Image tower": f"{encoder.image.description.architecture} at {config.image.size} px",
        "Text tower": f"{encoder.text.backbone.config.model_type}, {len(encoder.text.layers()) - 1} layers",
        "Training": f"{module.global_step} steps of {config.train.total_batch} on {data.splits.samples} pairs",
        "Queue": f"{config.queue.size}, {config.queue.method}",
    }
    card = model_card("CoCa" if config.objective == "coca" else "Image-text dual encoder", facts, module.scores)
    description = encoder.description.changed(
        temperature=1 / module.objective.scale.item(), images_only=not data.splits.parts
    )
    save_model(Path(folder), encoder, description, {**data.tokenizer.files(), **card, **data.splits.model_files()})
