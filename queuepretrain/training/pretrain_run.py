"""A pretraining run, from checked settings and data to a model folder."""

from pathlib import Path

import torch

from queuepretrain.config.schema import PretrainConfig
from queuepretrain.data.sources import Splits
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.folder import model_card, save_model
from queuepretrain.training.loop import train
from queuepretrain.training.pair_data import PairDataModule
from queuepretrain.training.pretraining import PretrainModule
from queuepretrain.training.run_folder import Run


def run_pretraining(run: Run, config: PretrainConfig, splits: Splits) -> None:
    torch.manual_seed(config.train.seed)
    encoder = DualEncoder.from_config(config)
    data = PairDataModule(config, encoder, splits)
    module = PretrainModule(data.config, encoder)
    train(run, module, data, lambda folder: save_pretrained(folder, module, data), "pairs")


def save_pretrained(folder: str | Path, module: PretrainModule, data: PairDataModule) -> None:
    """Write the folder that `load` opens."""
    config, encoder = module.config, module.encoder
    facts = {
        "Image tower": f"{encoder.image.description['architecture']} at {config.image.size} px",
        "Text tower": f"{encoder.text.backbone.config.model_type}, {len(encoder.text.layers()) - 1} layers",
        "Training": f"{module.global_step} steps of {config.train.batch_size} on {len(data.train.pairs)} pairs",
        "Queue": f"{config.queue.size}, {config.queue.method}",
    }
    card = model_card("Image-text dual encoder", facts, module.scores)
    description = encoder.description | {"temperature": 1 / module.objective.scale.item()}
    save_model(Path(folder), encoder, description, data.tokenizer.files() | card)
