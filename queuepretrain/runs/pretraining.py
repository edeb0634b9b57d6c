"""A pretraining run, from checked settings and data to a model folder."""

import logging
from pathlib import Path

import torch

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.splits import Splits
from queuepretrain.models.description import CoCaDescription
from queuepretrain.models.folder import model_card, save_model
from queuepretrain.objectives.pair_loss import AnyPairLoss
from queuepretrain.training.loop import train
from queuepretrain.training.observers import Observers
from queuepretrain.training.pairs.augment import Augment
from queuepretrain.training.pairs.data import PairDataModule
from queuepretrain.training.pairs.encoders import starting_encoder, tokenizer_of
from queuepretrain.training.pairs.module import PretrainModule
from queuepretrain.training.run import Run

log = logging.getLogger(__name__)


def run_pretraining(
    run: Run,
    config: PretrainConfig,
    splits: Splits,
    loss: AnyPairLoss | None,
    augment: Augment | None,
    observers: Observers,
) -> None:
    module: PretrainModule
    torch.manual_seed(config.train.seed)
    encoder = starting_encoder(config, splits)
    if config.objective == "adapt":
        from queuepretrain.runs.adapting.run import adapting_parts

        module, data = adapting_parts(config, encoder, splits, loss, augment)
    else:
        data = PairDataModule(config, encoder, splits)
        splits.report(data.tokenizer)
        module = PretrainModule(data.config, encoder, loss, augment)
    if splits.parts or splits.links:
        log.info("loss: %s", _loss_of(config))
    train(run, module, data, lambda folder: save_pretrained(folder, module, data), "pairs", observers)


def save_pretrained(folder: str | Path, module: PretrainModule, data: PairDataModule | None = None) -> None:
    """Write the folder that `load` opens. Leave out `data` if the module trained on a DataLoader of your own."""
    config, encoder = module.config, module.encoder
    described = module.description
    image, text = described.image, described.text
    facts = {
        "Image tower": f"{image.base or image.architecture} at {image.size[0]} px",
        "Text tower": f"{text.base or text.config['model_type']}, {len(encoder.text.layers()) - 1} layers",
        "Longest text": f"{text.max_tokens} tokens",
        "Embedding": f"{described.embed_dim} numbers",
        "Loss": _loss_of(config),
        "Training": f"{module.global_step} steps",
        **module.facts,
    }
    files: dict[str, str | bytes] = {**(data.tokenizer if data else tokenizer_of(config, text.max_tokens)).files()}
    if data:
        alone = len(data.splits.uncaptioned or ())
        counts = {"pairs": data.splits.samples - alone, "images with no caption": alone}
        trained_on = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        facts["Training"] += f" of {config.train.total_batch} on {trained_on}"
        if not data.splits.parts:
            facts["Use"] = "Comparing images, and starting `finetune`. It saw no text, so it cannot search by words"
        if alone and not data.splits.parts:
            facts["Loss"] = "the teacher's"
        described = described.changed(images_only=not data.splits.parts)
        files |= data.splits.model_files()
    title = "CoCa" if isinstance(described, CoCaDescription) else "Image-text dual encoder"
    save_model(Path(folder), encoder, described, {**files, **model_card(title, facts, module.scores)})


def _loss_of(config: PretrainConfig) -> str:
    if config.uses_queue:
        return f"InfoNCE with a queue of {config.queue.size}, {config.queue.method}"
    return config.own.loss or config.loss.kind
