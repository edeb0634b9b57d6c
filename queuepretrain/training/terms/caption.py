"""CoCa's next-token loss."""

import math

import numpy as np
from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.models.coca.model import CoCa
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.objectives.captioning import caption_loss
from queuepretrain.objectives.pair_loss import Figures
from queuepretrain.training.optim.optimizer import Group, parameter_groups
from queuepretrain.training.ranks import from_all_ranks, ranks_mean
from queuepretrain.training.terms.term import Features, Term


class CaptionTerm(Term):
    def __init__(self, config: PretrainConfig) -> None:
        super().__init__()
        self.config = config
        self._validated = np.zeros(2)  # summed loss, tokens

    def encoder_groups(self, encoder: DualEncoder) -> list[Group]:
        assert isinstance(encoder, CoCa)
        config, loop = self.config, self.config.train
        muon, decay = loop.optimizer == "muon", loop.weight_decay
        return [
            *parameter_groups(encoder, encoder.decoder.layers.parameters(), config.text.lr or loop.lr, decay, muon),
            *parameter_groups(encoder, encoder.decoder.cross.parameters(), config.caption.lr, decay),
            *parameter_groups(encoder, encoder.head.parameters(), config.caption.lr, decay),
        ]

    def forward(self, encoder: DualEncoder, features: Features, batch: Batch) -> tuple[dict[str, Tensor], Figures]:
        assert features.next_tokens
        total, tokens = _summed_loss(encoder, *features.next_tokens)
        loss = total / ranks_mean(tokens).clamp(min=1)  # every token of every rank weighs the same
        return {"caption": self.config.caption.weight * loss}, {"caption_loss": loss}

    def validate(self, encoder: DualEncoder, batch: Batch) -> None:
        if batch.get("side") == "both" and batch["indices"]:
            output = encoder(*batch["inputs"])
            self._validated += [float(part) for part in _summed_loss(encoder, output.states, output.targets)]

    def scores(self) -> dict[str, float]:
        total, tokens = map(float, np.sum(from_all_ranks(self._validated), 0))
        self._validated = np.zeros(2)
        return {"caption_loss": total / tokens, "caption_likelihood": math.exp(-total / tokens)} if tokens else {}


def _summed_loss(encoder: DualEncoder, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """And the count of tokens."""
    assert isinstance(encoder, CoCa)
    return caption_loss(states, encoder.head.weight, encoder.head.bias, targets), (targets >= 0).sum()
