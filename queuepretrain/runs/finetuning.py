"""A fine-tuning run, from checked settings and data to a model folder."""

import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.data.annotations.sets import Annotated
from queuepretrain.data.annotations.splits import AnnotatedSplits
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.models.folder import ModelFolder, model_card, save_model
from queuepretrain.models.heads.building import answerer_from, starting_encoder, with_head
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.tower import Tower
from queuepretrain.training.finetuning import AnnotatedDataModule, FinetuneModule
from queuepretrain.training.loop import train
from queuepretrain.training.run import Run

log = logging.getLogger(__name__)

SHORTEST_LONG_SIDE, LONGEST_LONG_SIDE = 256, 512


def run_finetuning(
    run: Run, config: FinetuneConfig, splits: AnnotatedSplits, head_start: tuple[Tensor, Tensor] | None
) -> None:
    """`head_start`: a classifier's first weight and bias."""
    torch.manual_seed(config.train.seed)
    space, network, tokenizer = splits.train.space, None, None
    fields = {"task": config.task, "pooler": config.head.pooler, **space._asdict()}
    if config.task == "vqa":
        network, language = answerer_from(config.init, space.classes or [])
        fields |= language
        tokenizer = Tokenizer.from_folder(ModelFolder(config.init).path, language["text"].max_tokens)
    tower = network.image if network else starting_encoder(config.init, config.image)
    tower.resize(input_size(config, tower, splits.train))
    tower.set_frames(config.image.frames or 1)
    tower.freeze(config.image.freeze)
    description = FinetunedDescription(image=tower.description, **fields)
    network = (network or with_head(tower, description)).train()
    for part in network.children():
        if isinstance(part, Tower):
            part.checkpoint_activations = config.train.checkpoint_activations
    if head_start:
        network.get_submodule("linear").load_state_dict(dict(zip(("weight", "bias"), head_start, strict=True)))
    module = FinetuneModule(config, network, space.classes or [])
    height, width = tower.size
    log.info("%d classes, at %dx%d px", len(module.classes), width, height)

    def save(folder: Path) -> None:
        facts = {
            "Encoder": f"{tower.description.architecture} at {width}x{height} px",
            "Classes": str(len(module.classes)),
            "Training": f"{module.global_step} steps of {config.train.total_batch} on {len(splits.train)} images",
        }
        card = model_card(f"Image {config.task} model", facts, module.scores)
        save_model(folder, network, description, {**card, **(tokenizer.files() if tokenizer else {})})

    train(run, module, AnnotatedDataModule(config, splits, tower, tokenizer), save, "images")


def input_size(config: FinetuneConfig, tower: ImageTower, data: Annotated) -> tuple[int, int]:
    """Height and width, rounded so that patches, and the pyramid's coarsest cells, cover the whole image."""
    image = config.image
    wanted = np.array([image.height or image.size or tower.size[0], image.width or image.size or tower.size[1]])
    if config.task in ("classification", "vqa"):
        step = tower.stride if tower.patch_size and (image.size or image.height) else 1
    else:
        step = tower.stride * (2 if config.task == "detection" else 1)
        if not (image.size or image.height):
            typical = np.median([target.geometry.size[::-1] for target in data.targets], axis=0)
            wanted = typical * np.clip(typical.max(), SHORTEST_LONG_SIDE, LONGEST_LONG_SIDE) / typical.max()
    height, width = (max(1, int(side / step + 0.5)) * step for side in wanted)
    return height, width
