"""The sigmoid loss of SigLIP (Zhai and others, 2023): each image and text is a yes-or-no question of its own."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.objectives.pair_loss import PairLoss, not_negatives

STARTING_BIAS = -5.0


class SigmoidLoss(PairLoss):
    """A plain sum over the batch's pairs, with no denominator for a queue to enlarge."""

    def __init__(self, temperature: float = 0.1, learn_temperature: bool = False) -> None:
        super().__init__(temperature, learn_temperature)
        self.bias = nn.Parameter(torch.tensor(STARTING_BIAS))

    def forward(self, image: Tensor, text: Tensor, ids: Tensor) -> Tensor:
        logits = self.scale * image @ text.T + self.bias
        partners = functional.softplus(-logits.diagonal())
        negatives = functional.softplus(logits).masked_fill(not_negatives(ids, self.both_images), 0)
        self.figures = {"bias": self.bias}
        return (partners + negatives.sum(1)).mean()
