"""The temperature, and a sigmoid model's bias, that make an adapted model's chances fit held-back pairs."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from queuepretrain.objectives.pair_loss import MAX_SCALE

SCALES = torch.logspace(0, math.log10(MAX_SCALE), 41).tolist()
MOST_PAIRS = 1000
HALVINGS = 30


def calibrated(images: Tensor, texts: Tensor, rows: Tensor, has_bias: bool) -> tuple[float, float | None]:
    """From unit vectors and the rows [n, 2] that pair them."""
    used, text_of = rows[:MOST_PAIRS, 1].unique(return_inverse=True)
    queries, image_of = rows[:MOST_PAIRS, 0].unique(return_inverse=True)
    similarity = images[queries] @ texts[used].T
    matches = torch.zeros_like(similarity).index_put_((image_of, text_of), torch.tensor(1.0))

    def surprise(scale: float) -> float:
        return float(functional.cross_entropy(similarity * scale, matches / matches.sum(1, keepdim=True)))

    scale = min(SCALES, key=surprise)
    return 1 / scale, _bias(similarity * scale, float(matches.sum())) if has_bias else None


def _bias(logits: Tensor, matches: float) -> float:
    """The likeliest one is that at which the chances add up to the number of matches."""
    low, high = -2 * MAX_SCALE, 2 * MAX_SCALE
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if (logits + middle).sigmoid().sum() > matches else (middle, high)
    return low
