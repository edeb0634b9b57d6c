"""CoCa's two losses as a Lightning module."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.data.splits import Splits
from queuepretrain.models.coca.model import CoCa, CoCaOutput
from queuepretrain.objectives.captioning import caption_loss
from queuepretrain.training.optim.optimizer import parameter_groups
from queuepretrain.training.pair_data import tokenizer_of
from queuepretrain.training.pretraining import PretrainModule
from queuepretrain.training.ranks import from_all_ranks, ranks_mean

TEXTS_AT_ONCE = 2**14


def build_coca(config: PretrainConfig, splits: Splits) -> CoCa:
    tokenizer, texts = tokenizer_of(config, config.text.max_tokens), splits.train.texts
    tokenizer.frame()
    size = tokenizer.backend.get_vocab_size()
    counts = np.full(size, int(config.caption.vocabulary == "all" or bool(splits.stream)))  # a stream is not read ahead
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        encoded = tokenizer.encode(texts[start : start + TEXTS_AT_ONCE])
        counts += np.bincount(np.concatenate([ids[1:] for ids in encoded]), minlength=size)
    return CoCa.for_captions(config, torch.from_numpy(counts))


class CoCaModule(PretrainModule):
    encoder: CoCa

    def __init__(self, config: PretrainConfig, encoder: CoCa) -> None:
        super().__init__(config, encoder)
        if not config.caption.contrastive_weight:
            self.monitor = "caption_likelihood"
        self._validated = np.zeros(2)  # summed loss, tokens

    def parameter_groups(self) -> list[dict[str, Any]]:
        config, loop, model = self.config, self.loop, self.encoder
        muon, decay = loop.optimizer == "muon", loop.weight_decay
        return [
            *super().parameter_groups(),
            *parameter_groups(model, model.decoder.layers.parameters(), config.text.lr or loop.lr, decay, muon),
            *parameter_groups(model, model.decoder.cross.parameters(), config.caption.lr, decay),
            *parameter_groups(model, model.head.parameters(), config.caption.lr, decay),
        ]

    def _caption_loss(self, output: CoCaOutput) -> tuple[Tensor, Tensor]:
        head = self.encoder.head
        return caption_loss(output.states, head.weight, head.bias, output.targets), (output.targets >= 0).sum()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        output, weights = self.encoder(self.augmented(batch["pixels"]), *batch["texts"][0]), self.config.caption
        total, tokens = self._caption_loss(output)
        captioning = total / ranks_mean(tokens).clamp(min=1)  # every token of every rank weighs the same
        loss = weights.weight * captioning
        if weights.contrastive_weight:
            loss = loss + weights.contrastive_weight * self.contrast(output.image, output.text, batch["ids"])
        self.record(loss=loss, caption_loss=captioning)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if batch["side"] != "both":
            super().validation_step(batch, batch_idx)
        elif batch["indices"]:
            self._validated += [float(part) for part in self._caption_loss(self.encoder(*batch["inputs"]))]

    def validation_scores(self) -> dict[str, float]:
        (total, tokens), self._validated = np.sum(from_all_ranks(self._validated), 0), np.zeros(2)
        captions = {"caption_loss": total / tokens, "caption_likelihood": math.exp(-total / tokens)} if tokens else {}
        return super().validation_scores() | {name: float(score) for name, score in captions.items()}
