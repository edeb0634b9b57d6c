"""What a loss between images and texts is."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from queuepretrain.objectives.queue import NO_ID, shares_id

MAX_SCALE = 100.0
EXCLUDED = -1e4  # a logit whose exponential is 0; -inf would give NaN gradients in a row with no negative

Figures = dict[str, Tensor]  # single numbers to log, by name
# Unit vectors [B, D] of images and of texts, and ids [B, 2], to the loss, with or without figures.
AnyPairLoss = Callable[[Tensor, Tensor, Tensor], Tensor | tuple[Tensor, Figures]]


class PairLoss(nn.Module):
    """A base for losses with a temperature. `forward(image, text, ids)` gives the loss, and may set `figures`."""

    def __init__(self, temperature: float = 0.1, learn_temperature: bool = False) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(-math.log(temperature)), requires_grad=learn_temperature)
        self.both_images = False  # set when the second side is images too, so that both columns of ids name images
        self.figures: Figures = {}

    @property
    def scale(self) -> Tensor:
        """1 / temperature."""
        return self.log_scale.exp().clamp(max=MAX_SCALE)


def not_negatives(ids: Tensor, both_images: bool = False) -> Tensor:
    """[B, B]: true for a pair itself, and for any other pair with its image or its text."""
    return shares_id(ids, ids, both_images).fill_diagonal_(True)


def unknown_ids(features: Tensor) -> Tensor:
    """[B, 2] ids that match nothing."""
    return torch.full((len(features), 2), NO_ID, device=features.device)


@torch.no_grad()
def batch_figures(image: Tensor, text: Tensor, excluded: Tensor) -> Figures:
    """Signs of collapse, whatever the loss. `excluded` is from `not_negatives`."""
    similarity = image @ text.T
    rivals = similarity.masked_fill(excluded, EXCLUDED)
    wins = similarity.diagonal() > torch.stack([rivals.amax(1), rivals.amax(0)])
    return {
        "batch_accuracy": wins.float().mean(),
        "spread": torch.minimum(_spread(image, excluded), _spread(text, excluded)),
    }


def _spread(features: Tensor, excluded: Tensor) -> Tensor:
    """Mean cosine distance between different items: 0 when the tower has collapsed to a point."""
    distance = (1 - features @ features.T).masked_fill_(excluded, 0).sum()
    pairs = (~excluded).sum()
    return torch.where(pairs > 0, distance / pairs, 1)
