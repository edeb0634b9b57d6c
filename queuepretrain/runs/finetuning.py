"""A fine-tuning run, from checked settings and data to a model folder."""

import json
import logging
import shutil
from pathlib import Path

import torch
from torch import Tensor

from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.files import atomic
from queuepretrain.formats.choice import starting_encoder
from queuepretrain.models.description import ImageDescription
from queuepretrain.models.folder import ModelFolder, model_card, save_model
from queuepretrain.models.towers.tower import Tower
from queuepretrain.tasks.splits import AnnotatedSplits
from queuepretrain.training.checkpoints import BEST
from queuepretrain.training.finetuning import AnnotatedDataModule, FinetuneModule
from queuepretrain.training.loop import train
from queuepretrain.training.observers import Observers
from queuepretrain.training.run import VALIDATION, Run

log = logging.getLogger(__name__)


def run_finetuning(
    run: Run,
    config: FinetuneConfig,
    splits: AnnotatedSplits,
    head_start: tuple[Tensor, Tensor] | None,
    observers: Observers,
) -> None:
    """`head_start`: a classifier's first weight and bias."""
    torch.manual_seed(config.train.seed)
    network, description = splits.task.start(config, splits.train, lambda: starting_encoder(config.init, config.image))
    tower, tokenizer = network.train().image, None
    if description.text:
        tokenizer = Tokenizer.from_folder(ModelFolder(config.init).path, description.text.max_tokens)
    for part in network.children():
        if isinstance(part, Tower):
            part.checkpoint_activations = config.train.checkpoint_activations
    if head_start:
        network.get_submodule("linear").load_state_dict(dict(zip(("weight", "bias"), head_start, strict=True)))
    module = FinetuneModule(config, network, description.classes)
    height, width = tower.size
    images = splits.train.image_count
    tiles = f", on tiles of {description.tile} px" if description.tile else ""
    encoder = f"{tower.description.architecture} at {width}x{height} px{tiles}"
    log.info("training %s", encoder)

    def save(folder: Path) -> None:
        if folder == run.model and config.train.keep == "best" and _keep_a_better_step(run, module):
            return
        facts = {
            "Encoder": encoder,
            "Started from": _origin(config.init, tower.description),
            "Classes": str(len(module.classes)),
            "Training": f"{module.global_step} steps of {config.train.total_batch} on {images} images",
        }
        card = model_card(f"Image {config.task} model", facts, module.scores)
        files: dict[str, str | bytes] = {**card, **splits.model_files(), **(tokenizer.files() if tokenizer else {})}
        if module.scores:
            files[VALIDATION] = json.dumps({"step": module.global_step, "scores": module.scores})
        save_model(folder, network, description.changed(min_score=module.scores.get("min_score")), files)

    train(run, module, AnnotatedDataModule(config, splits, description, tokenizer), save, "images", observers)


def _keep_a_better_step(run: Run, module: FinetuneModule) -> bool:
    """Its folder says how it scored, since it may be newer than the checkpoint that this run resumed from."""
    record = run.checkpoints / BEST / VALIDATION
    if not (module.scores and record.is_file()):
        return False
    best = json.loads(record.read_bytes())
    if best["scores"][module.monitor] <= module.scores[module.monitor]:
        return False
    with atomic(run.model) as fresh:
        shutil.copytree(record.parent, fresh)
    log.info("the finished model is that of step %d; train.keep=last would keep the last", best["step"])
    return True


def _origin(init: str, image: ImageDescription) -> str:
    """Without a path, since cards are shared."""
    if init == "random":
        return "random weights"
    if Path(init).is_absolute():
        return f"a model that began as {image.base}" if image.base else "an earlier model"
    return init
